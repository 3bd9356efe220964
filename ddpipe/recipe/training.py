"""The model and its optimizer."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from ddpipe.recipe.values import Amount, Count, Positive, Settings

Preset = Literal["tiny", "160m", "410m", "1b", "3b", "7b"]
DEFAULT_PRESET = "160m"


class ModelSettings(Settings):
    """The model to train."""

    preset: Preset | None = None
    """The size of the paper's model. Default: `160m`, unless `from_pretrained` is given."""
    from_pretrained: str | None = None
    """Continue this model: a hub name or folder in the Llama architecture, or a ddpipe checkpoint."""
    width: Count | None = Field(None, le=2**20)
    """Another width for the preset: a multiple of the size of its heads."""
    layers: Count | None = Field(None, le=10_000)
    """Another number of layers for the preset."""
    rope_base: float | None = Field(None, gt=1, le=1e30)
    """The base of the rotary positions. Default: 100,000, or the pretrained model's own."""
    rope_scaling: dict[str, Any] | None = None
    """As in a Hugging Face config: linear, llama3 or yarn. Default: none, or the pretrained model's own."""

    @model_validator(mode="after")
    def _one_model(self) -> Self:
        if self.preset and self.from_pretrained:
            raise ValueError("give `preset` or `from_pretrained`, not both")
        if self.from_pretrained and (self.width or self.layers):
            raise ValueError("a pretrained model keeps its own `width` and `layers`")
        return self


class TrainSettings(Settings):
    """The optimizer and checkpoints."""

    lr: Positive | None = None
    """The peak learning rate. Default: the preset's, or 3e-5 for a pretrained model."""
    warmup: Amount = 0.05
    """Below 1, a fraction of the run; otherwise a number of steps."""
    weight_decay: Amount | None = None
    """AdamW's weight decay. Default: the preset's, or 0.1 for a pretrained model."""
    clip: Positive | None = 1.0
    """The largest gradient norm, or `null` for no clipping."""
    z_loss: Amount = 1e-4
    """The weight of the mean squared log-partition in the loss."""
    precision: Literal["bf16", "fp8"] = "bf16"
    """Of the matmuls on a GPU. `fp8` is for the blocks' only, and needs torchao and an Ada, Hopper or later GPU."""
    checkpoint_every: Count = 1000
    """Steps between checkpoints. Not part of the run's id."""
    keep_checkpoints: Count = 2
    """How many of the newest checkpoints are kept. Not part of the run's id."""

    def identity(self) -> dict[str, object]:
        """The settings that decide the weights."""
        return self.model_dump(exclude={"checkpoint_every", "keep_checkpoints"})
