"""Models on disk, in safetensors and JSON only. `manifest.py` describes the folder."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ddpipe.data.tokenizer import TokenizerSpec
from ddpipe.errors import UserError
from ddpipe.model.manifest import TOKENIZER, file_id, read_manifest
from ddpipe.model.transformer import Transformer
from ddpipe.storage import FORMAT, replacing


def write_part(path: Path, tensors: dict[str, Tensor]) -> None:
    with replacing(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode  # safetensors would make the file private to its owner
        try:
            save_file(tensors, scratch, {"ddpipe_format": str(FORMAT)})
        except Exception as error:  # it reports a full disk as an error of its own
            raise OSError(str(error)) from error
        scratch.chmod(mode)


def read_parts(paths: Sequence[Path]) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors, one at a time, from the ranks' rows of them."""
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in paths]
        for name in files[0].keys():  # noqa: SIM118 (not a dict)
            yield name, torch.cat([file.get_tensor(name) for file in files])


def _checked(folder: Path, prefix: str) -> list[Path]:
    manifest = read_manifest(folder)
    for name in manifest.named(prefix):
        if file_id(folder / name) != manifest.files[name]:
            raise UserError(f"{folder / name} is missing or damaged. Use another checkpoint.")
    return [folder / name for name in manifest.named(prefix)]


def load_weights(folder: Path) -> dict[str, Tensor]:
    return dict(read_parts(_checked(folder, "weights")))


def load_model(folder: Path) -> tuple[Transformer, TokenizerSpec, bytes]:
    """A checkpoint's model, on the CPU in fp32, with its tokenizer's markers and original file."""
    manifest = read_manifest(folder)
    with torch.device("meta"):
        model = Transformer(manifest.config)
    model.load_state_dict(load_weights(folder), assign=True)
    return model.eval(), manifest.tokenizer, _checked(folder, TOKENIZER)[0].read_bytes()
