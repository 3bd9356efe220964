"""What a saved model's folder holds. Needs no torch.

model.json                   this manifest. Written last, it marks the folder as whole
tokenizer.json               the original file
weights-RANK.safetensors     each rank's rows of every weight; joined in order, they are the model
optimizer-RANK.safetensors   the same for AdamW's moments, in a checkpoint that training can resume
"""

from pathlib import Path

from pydantic import BaseModel

from ddpipe.data.tokenizer import TokenizerSpec
from ddpipe.errors import UserError
from ddpipe.model.config import ModelConfig
from ddpipe.storage import DamagedError, Store

MANIFEST = "model.json"
TOKENIZER = "tokenizer.json"


class Manifest(BaseModel):
    config: ModelConfig
    tokenizer: TokenizerSpec
    files: dict[str, str]
    """The content id of each other file, by name."""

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


def file_id(path: Path) -> str | None:
    return Store(str(path.parent.resolve())).id_of(path.name)
