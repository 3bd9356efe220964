"""What a checkpoint's folder holds. Needs no torch.

model.json                   the manifest. Written last, it marks the folder as whole
tokenizer.json               the original file
weights-RANK.safetensors     each rank's rows of every weight; joined in order, they are the model
optimizer-RANK.safetensors   the same for the optimizer's state, in a checkpoint that training can resume
"""

from pathlib import Path

from pydantic import BaseModel

from ddpipe.data.tokenizer import TokenizerSpec
from ddpipe.errors import UserError
from ddpipe.model.config import ModelConfig
from ddpipe.store.files import DamagedError, Store

MANIFEST = "model.json"
TOKENIZER = "tokenizer.json"


class Manifest(BaseModel):
    config: ModelConfig
    tokenizer: TokenizerSpec
    files: dict[str, str]
    """The content id of each other file, by name."""
    updates: int | None = None
    """The steps that the optimizer state has seen, a branch's ancestors' included. None means the checkpoint's step."""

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
