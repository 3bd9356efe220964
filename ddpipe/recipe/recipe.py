"""The whole experiment."""

from typing import Any, Self

from pydantic import Field, model_validator

from ddpipe.ids import make_id
from ddpipe.recipe.comparison import CompareSettings
from ddpipe.recipe.data import Data
from ddpipe.recipe.evaluation import EvalSettings
from ddpipe.recipe.layout import LayoutSettings
from ddpipe.recipe.operations import Operations
from ddpipe.recipe.schedule import Schedule
from ddpipe.recipe.training import DEFAULT_PRESET, ModelSettings, TrainSettings
from ddpipe.recipe.values import Name, Settings


class Recipe(Settings):
    """An experiment: its data, layout, schedule, model and scores."""

    name: Name = "ddpipe"
    """Names the runs, and their experiment in MLflow."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Decides the order of the data and the first weights."""
    data: Data
    layout: LayoutSettings = LayoutSettings()
    schedule: Schedule = Schedule()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    operations: Operations = Operations()
    compare: CompareSettings = CompareSettings()

    @model_validator(mode="before")
    @classmethod
    def _pretrained_tokenizer(cls, values: Any) -> Any:
        """A pretrained model brings its own tokenizer."""
        match values:
            case {"model": {"from_pretrained": str(name)}, "data": dict(data)} if "tokenizer" not in data:
                return values | {"data": data | {"tokenizer": name}}
        return values

    @model_validator(mode="after")
    def _schedule_fits_layout(self) -> Self:
        step, longest = self.schedule.tokens_per_step, self.layout.max_length
        if step % longest:
            raise ValueError(
                f"schedule.tokens_per_step ({step}) must be a multiple of layout.max_length ({longest}), "
                f"such as {-(-step // longest) * longest}"
            )
        shares = self.schedule.shares
        if shares and not self.layout.packed and not set(shares) <= set(self.layout.lengths):
            raise ValueError(
                f"schedule.mixture has lengths from {min(shares)} to {max(shares)}, but the layout's run "
                f"from {self.layout.min_length} to {longest}; set layout.min_length and layout.max_length"
            )
        return self

    @property
    def data_key(self) -> str:
        """Equal for recipes that give the same batches from the same corpus."""
        settings = self.model_dump(mode="json", include={"seed", "data", "layout", "schedule"}, exclude_defaults=True)
        settings["data"].pop("max_bad_fraction", None)
        settings["data"]["sources"].sort(key=lambda source: source["name"])
        return make_id(settings)

    @property
    def key(self) -> str:
        """Equal for recipes that describe the same experiment, whatever the corpus holds today."""
        return make_id(self.name, self.data_key, self.training_key)

    @property
    def training_key(self) -> str:
        """Equal for recipes that make the same weights of the same batches.

        Keys leave out what is at its default, so that a setting added later changes no stored run's id.
        """
        model = self.model.model_dump(exclude_defaults=True)
        if model.get("preset") == DEFAULT_PRESET:
            del model["preset"]
        return make_id(model, self.train.model_dump(include=set(self.train.identity()), exclude_defaults=True))
