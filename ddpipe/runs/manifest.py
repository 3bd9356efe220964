"""What a checkpoint's folder holds. Needs no torch.

model.json                   the manifest. Written last, it marks the folder as whole
tokenizer.json               the original file
weights-RANK.safetensors     each rank's rows of every weight; joined in order, they are the model
optimizer-RANK.safetensors   the same for the optimizer's state, in a checkpoint that training can resume

A LoRA checkpoint has only the weights that were trained, and its manifest names the base model with the rest.
"""

from pathlib import Path

from pydantic import BaseModel

from ddpipe.data.tokenizer import TokenizerSpec
from ddpipe.errors import UserError
from ddpipe.model.config import ModelConfig
from ddpipe.store.files import DamagedError, Store

MANIFEST = "model.json"
TOKENIZER = "tokenizer.json"


class BaseWeights(BaseModel):
    name: str
    """An absolute path, or a hub name with its revision."""
    id: str
    """The id of its content."""


class Lora(BaseModel):
    base: BaseWeights
    rank: int
    alpha: float
    extends_context: bool
    """If so, the embeddings and norms were trained too."""
    transposed: list[str]
    """The layers whose weight is [inputs, outputs]."""


class Manifest(BaseModel):
    config: ModelConfig
    tokenizer: TokenizerSpec
    files: dict[str, str]
    """The content id of each other file, by name."""
    updates: int | None = None
    """The steps that the optimizer state has seen, a branch's ancestors' included. None means the checkpoint's step."""
    lora: Lora | None = None

    def named(self, prefix: str) -> list[str]:
        return sorted(name for name in self.files if name.startswith(prefix) and Path(name).name == name)


def read_manifest(folder: Path) -> Manifest:
    try:
        return Store(str(folder.resolve())).load(MANIFEST, Manifest)
    except DamagedError:
        raise UserError(
            f"{folder} is not a whole ddpipe checkpoint: its {MANIFEST} is missing or damaged. "
            "Give a folder under a run's checkpoints/."
        ) from None


def is_checkpoint(name: str) -> bool:
    """A folder whose manifest was never written counts too, so that it is refused as an incomplete checkpoint."""
    return (Path(name) / MANIFEST).is_file() or any(Path(name).glob("weights-*.safetensors"))
