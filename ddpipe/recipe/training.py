"""The model and its optimizer."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ddpipe.recipe.values import Amount, Count, Positive, Settings, form_fields

Preset = Literal["tiny", "160m", "410m", "1b", "3b", "7b"]
DEFAULT_PRESET = "160m"
_FACTORS = "factor", "low_freq_factor", "high_freq_factor", "attention_factor", "beta_fast", "beta_slow"
_SCALING = form_fields(
    {"rope_type": "string", **dict.fromkeys(_FACTORS, "number"), "original_max_position_embeddings": "integer"}
)


class ModelSettings(Settings):
    """The model to train."""

    preset: Preset | None = None
    """The size of the paper's model. Default: `160m`, unless `from_pretrained` is given."""
    from_pretrained: str | None = None
    """Continue this model: a hub name, with `@REVISION` if you like, a model's folder or a ddpipe checkpoint."""
    architecture: Literal["paper", "qwen3"] = "paper"
    """The preset's blocks: the paper's, or with RMSNorm and per-head QK-norm, which export as plain Qwen3."""
    width: Count | None = Field(None, le=2**20)
    """Another width for the preset: a multiple of the size of its heads, unless `heads` is given."""
    layers: Count | None = Field(None, le=10_000)
    """Another number of layers for the preset."""
    heads: Count | None = None
    """Another number of attention heads for the preset. It must divide the width into an even size."""
    kv_heads: Count | None = None
    """Heads of keys and values, each shared by a group of query heads. Default: one for each."""
    tied: bool = False
    """Use the embedding as the head too."""
    rope_base: float | None = Field(None, gt=1, le=1e30)
    """The base of the rotary positions. Default: 100,000, or the pretrained model's own."""
    rope_scaling: Annotated[dict[str, Any], _SCALING] | None = None
    """As in a Hugging Face config: linear, llama3 or yarn. Default: none, or the pretrained model's own."""

    @model_validator(mode="after")
    def _one_model(self) -> Self:
        if self.preset and self.from_pretrained:
            raise ValueError("give `preset` or `from_pretrained`, not both")
        if self.from_pretrained and (self.width or self.layers or self.heads or self.kv_heads or self.tied):
            raise ValueError("a pretrained model keeps its own `width` and `layers`, `heads`, `kv_heads` and `tied`")
        if self.from_pretrained and self.architecture != "paper":
            raise ValueError("a pretrained model keeps its own `architecture`")
        return self


class Branch(Settings):
    """Where in another run this one starts."""

    run: str = Field(min_length=1)
    """The parent: a name from `ddpipe runs`, or its recipe's name if that has only one run."""
    step: Count | None = None
    """The parent's steps before the branch. Default: its last checkpoint with optimizer state."""
    skip: int = Field(0, ge=0, lt=2**62)
    """Also count the parent's next so many steps as used, to go round them."""


Beta = Annotated[float, Field(ge=0, lt=1)]


class TrainSettings(Settings):
    """The optimizer and checkpoints."""

    optimizer: Literal["adamw", "muon"] = "adamw"
    """`muon` is for the blocks' matrices. AdamW keeps the rest, and both share the rate and the decay."""
    weights: Literal["all", "rotary"] = "all"
    """Those that change. `rotary` is only the rows of queries and keys that RoPE turns, for a brief extension."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """AdamW's."""
    lr: Positive | None = None
    """The peak learning rate. Default: the preset's, or 3e-5 for a pretrained model."""
    lr_schedule: Literal["cosine", "wsd"] = "cosine"
    """After the warm-up: one cosine; or hold the rate, and then cool down linearly."""
    warmup: Amount = 0.05
    """Below 1, a fraction of the run; otherwise a number of steps. A branch has none unless this is given."""
    cooldown: Amount = 0.2
    """With `wsd`. Given as `warmup` is, and rounded to whole cycles. 0 never cools down."""
    weight_decay: Amount | None = None
    """Decoupled weight decay. Default: the preset's, or 0.1 for a pretrained model. None with `weights: rotary`."""
    clip: Positive | None = 1.0
    """The largest gradient norm, or `null` for no clipping."""
    z_loss: Amount = 1e-4
    """The weight of the mean squared log-partition in the loss."""
    precision: Literal["auto", "fp32", "bf16", "fp8"] = "auto"
    """Of the matmuls. `auto` is bf16 if the device has it and the model tolerates it, and otherwise fp32. `bf16`
    accepts a larger error. `fp8` is for the blocks only, and needs torchao and an Ada, Hopper or later GPU."""
    checkpoint_every: Count = 1000
    """Steps between checkpoints. Not part of the run's id."""
    keep_checkpoints: Count = 2
    """How many of the newest checkpoints are kept. Not part of the run's id."""
    milestones: list[Count] = Field([])
    """Steps whose checkpoints stay, with optimizer state, to branch from. Not part of the run's id."""
    branch: Branch | None = None
    """Start from another run's weights and optimizer state, on tokens that it has not trained on."""

    @model_validator(mode="before")
    @classmethod
    def _a_branch_is_warm(cls, values: Any) -> Any:
        return {"warmup": 0} | values if isinstance(values, dict) and values.get("branch") else values

    @model_validator(mode="after")
    def _still_weights_do_not_decay(self) -> Self:
        if self.weights == "rotary" and self.weight_decay:
            raise ValueError("weight_decay would shrink the rows that `weights: rotary` keeps still. Remove one.")
        return self

    def keeps_state(self, step: int, steps: int) -> bool:
        """Whether this step's checkpoint has optimizer state. A model that has cooled down is done with it."""
        return step < steps or step in self.milestones or (self.lr_schedule == "wsd" and not self.cooldown)

    def identity(self) -> dict[str, object]:
        """The settings that decide the weights."""
        return self.model_dump(exclude={"checkpoint_every", "keep_checkpoints", "milestones"})
