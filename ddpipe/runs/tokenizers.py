"""A run's tokenizer, and the copy of its tokenizer_config.json from which a new model's export gets a chat template."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from ddpipe.data.chat_template import ChatTemplate
from ddpipe.data.snapshot import Snapshot
from ddpipe.data.tokenizer import TokenizerSpec, tokenizer_files
from ddpipe.model.hub import files_of
from ddpipe.recipe import Site
from ddpipe.runs.manifest import is_checkpoint, read_manifest
from ddpipe.runs.run import Run, find_run
from ddpipe.schedule.plan import Plan
from ddpipe.store.files import Store


def tokenizer_of(store: Store, run: Run) -> TokenizerSpec | None:
    """None if both records that name it are lost."""
    record = Plan.find(store, run.plan) or Snapshot.find(store, run.snapshot)
    return record.tokenizer if record else None


def _key(run: Run) -> str:
    return f"{run.key}/tokenizer_config.json"


def _settings_of(tokenizer: str, site: Site) -> dict[str, Any]:
    """If the tokenizer is a checkpoint's, its run has the settings, or else its base model's files do."""
    if (found := find_run(tokenizer, None, site)) and (kept := kept_settings(*found)):
        return kept
    if is_checkpoint(tokenizer) and (base := read_manifest(Path(tokenizer)).config.base):
        files = files_of(base)
        template = {"chat_template": files["chat_template.jinja"].decode()} if "chat_template.jinja" in files else {}
        return dict(json.loads(files.get("tokenizer_config.json", "{}"))) | template
    return tokenizer_files(tokenizer).settings


def chat_template_of(tokenizer: str, site: Site) -> ChatTemplate:
    return ChatTemplate.of(tokenizer, _settings_of(tokenizer, site))


def keep_settings(run: Run, site: Site) -> None:
    """The tokenizer's own files may be gone by the time of an export, or on another machine."""
    settings = _settings_of(run.recipe.data.tokenizer, site)
    if kept := {key: value for key, value in settings.items() if key == "chat_template" or key.endswith("_token")}:
        Store.of(site).write(_key(run), json.dumps(kept).encode())


def kept_settings(store: Store, run: Run) -> dict[str, Any]:
    with suppress(ValueError):
        if store.exists(_key(run)):
            return dict(json.loads(store.read(_key(run))))
    return {}
