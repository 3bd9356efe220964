"""`ddpipe init`: samples a corpus and writes a recipe for it."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
import yaml
from pydantic import ValidationError

from ddpipe.data.tokenizer import Tokenizer, find_tokenizer
from ddpipe.errors import UserError
from ddpipe.jobs.sampling import sample_corpus
from ddpipe.jobs.sizing import Documents, choose_extension, choose_settings
from ddpipe.ranks.launch import gpu_memory
from ddpipe.recipe import Site
from ddpipe.recipe.data import HUB_TOKENIZER, Data, Source, name_for
from ddpipe.recipe.values import absolute, explain
from ddpipe.runs.models import pretrained_config
from ddpipe.store.files import Store

log = logging.getLogger(__name__)

_BYTES_PER_TOKEN = 4.3


def suggest_recipe(
    path: str, site: Site, tokenizer: str | None, text_field: str | None, model: str | None = None
) -> str:
    """Returns a recipe as YAML. It trains a new model, or extends the context of the pretrained `model`."""
    model = model and (str(absolute(model)) if Path(model).exists() else model)
    config, tokenizer = model and pretrained_config(model), tokenizer or model
    try:
        samples = sample_corpus(path, Store.of(site).own_folders(site), text_field)
    except ValidationError as error:
        raise UserError(explain(error)) from None
    gpus, has_token_files = gpu_memory(), any(sample.token_bytes for sample in samples)
    if has_token_files and not tokenizer:
        log.warning("Token files do not name their tokenizer. Set data.tokenizer to the one that wrote them.")
    tokenizer = tokenizer or (HUB_TOKENIZER if gpus or has_token_files else "builtin-4k")
    documents = Documents.of(samples, _token_counter(tokenizer, samples[0].source, download=bool(model)))
    if not len(documents.lengths):
        raise UserError(f"{path} holds no text. Check the path, or give --text-field.")
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["quoted"] = lambda text: yaml.safe_dump(
        text, default_style='"', allow_unicode=True, width=math.inf
    ).strip()
    chosen: dict[str, Any] = choose_settings(documents, gpus)._asdict()
    if config:
        spec = find_tokenizer(Data(tokenizer=tokenizer, sources=[samples[0].source]))[0]
        chosen |= choose_extension(config, documents, gpus) | {
            "model": model,
            "has_bos": spec.start != spec.eos,
            "pretrained": config,
        }
    return environment.from_string(Path(__file__).with_name("init.yaml.jinja").read_text()).render(
        name=name_for(path if "://" in path else str(absolute(path))),
        sources=[sample.source for sample in samples],
        tokenizer=str(absolute(tokenizer)) if Path(tokenizer).exists() else tokenizer,
        has_token_files=has_token_files,
        machine=f"{len(gpus)} GPU{'s' * (len(gpus) > 1)}" if gpus else "a machine with no GPU",
        tokens=f"{float(f'{documents.tokens:.2g}'):,.0f}",
        **chosen,
    )


def _token_counter(tokenizer: str, source: Source, download: bool) -> Callable[[list[str]], float]:
    """Without `download`, a tokenizer on the hub is stood in for by an average."""
    if not (download or tokenizer == "builtin-4k" or Path(tokenizer).exists()):
        return lambda texts: sum(len(text.encode(errors="replace")) for text in texts) / _BYTES_PER_TOKEN
    encode = Tokenizer(find_tokenizer(Data(tokenizer=tokenizer, sources=[source]))[1]).encode
    return lambda texts: sum(map(len, encode([text.encode(errors="replace").decode() for text in texts])))
