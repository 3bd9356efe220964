"""The whole experiment, and its sections that are no part of a run's id."""

import re
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ddpipe.recipe.data import Data, Source
from ddpipe.recipe.ids import make_id
from ddpipe.recipe.schedule import LayoutSettings, Schedule
from ddpipe.recipe.training import DEFAULT_PRESET, ModelSettings, TrainSettings
from ddpipe.recipe.values import Count, Name, Settings


class EvalSettings(Settings):
    """Scoring. None of it is part of the run's id."""

    tasks: list[str] = Field([])
    """Tasks to score after training, beyond held-out loss: names, groups or JSON lines files."""
    before: bool = False
    """Also score the model that the run starts from, as it is and with the new RoPE settings untrained."""
    data: str | None = None
    """A folder to read task files from, instead of downloading them."""
    shots: int | None = Field(None, ge=0)
    """Solved examples before each question of a few-shot task. Default: the paper's count, or 0."""
    limit: Count | None = None
    """Score only this many examples of each task. Default: all."""
    every: Count | None = None
    """Steps between held-out scores. Default: a tenth of the run."""
    held_out_tokens: Count = 2**20
    """The most held-out tokens to score, and the most of each validation set."""
    validation: dict[Name, Source] = Field({})
    """Your own sets by name, scored whenever held-out loss is. Each is a path, or the settings of a source."""

    @field_validator("validation", mode="before")
    @classmethod
    def _as_sources(cls, sets: Any) -> Any:
        if not isinstance(sets, dict):
            return sets
        given = {name: {"path": own} if isinstance(own, str) else own for name, own in sets.items()}
        return {name: own | {"name": name} if isinstance(own, dict) else own for name, own in given.items()}


class Operations(Settings):
    """What `run` and `train` do when they run again. None of it is part of the run's id."""

    on_new_data: Literal["retrain", "continue"] = "retrain"
    """Train a new model on the whole corpus, or continue the last one on just the new documents."""
    min_new_tokens: Count | None = None
    """With fewer new tokens than this since the last model, there is nothing to do. Default: any change."""
    retries: int = Field(2, ge=0, le=100)
    """How often a crashed training is started again from its checkpoint, within one flow run."""


_PACKED = {"layout.transform": None}
BUILT_IN_ARMS: dict[str, dict[str, Any]] = {
    "decompose": {"layout.kind": "decompose", "layout.mask": None},
    "concat": {"layout.kind": "concat", "layout.mask": False, **_PACKED},
    "concat-masked": {"layout.kind": "concat", "layout.mask": True, **_PACKED},
    "best-fit": {"layout.kind": "best-fit", "layout.mask": True, **_PACKED},
    "skyladder": {"layout.kind": "skyladder", "layout.mask": True, **_PACKED},
    "iclm": {"layout.kind": "iclm", "layout.mask": False, **_PACKED},
}
DEFAULT_ARMS = [name for name in BUILT_IN_ARMS if name != "iclm"]  # which needs an extra
_MAY_DIFFER = r"(layout|schedule|model|train)\.\w.*|data\.sources\.\d+\.weight"


class CompareSettings(Settings):
    """Only `ddpipe compare` reads this. None of it is part of a run's id."""

    arms: dict[Name, dict[str, Any] | None] = Field({})
    """Named sets of `key.path: value` overrides; a built-in arm needs none. Default: those but `iclm`."""
    baseline: str | None = None
    """The arm that the others are held against. Default: `concat` if it takes part, else the first."""
    seeds: int = Field(3, ge=1, le=100)
    """How many seeds each arm is trained with."""
    match: Literal["tokens", "time"] = "tokens"
    """What the arms get equally much of. With `time`, the baseline keeps its budget, and a short pilot of each arm
    sets the others'."""
    same_mix: bool = False
    """Give sources with no `weight` their shares of the corpus as weights, so that no layout shifts the mix."""

    @field_validator("arms")
    @classmethod
    def _comparable(cls, arms: dict[str, dict[str, Any] | None]) -> dict[str, dict[str, Any] | None]:
        for name, changes in arms.items():
            for key in changes or ():
                if not re.fullmatch(_MAY_DIFFER, key):
                    raise ValueError(
                        f"{name} sets {key!r}. An arm may set keys of layout, schedule, model and train, written like "
                        "schedule.curriculum, and sources' weights. All arms share the rest, so that losses compare"
                    )
        return arms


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
        if self.train.branch:
            settings["branch"] = self.train.branch.model_dump()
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
        train = self.train.model_dump(include=set(self.train.identity()), exclude_defaults=True)
        if train.get("precision") == "bf16":  # like `auto`, it leaves the precision to the device and the model
            del train["precision"]
        return make_id(model, train)
