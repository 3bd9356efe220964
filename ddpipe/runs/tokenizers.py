"""A run's tokenizer, and the copy of its tokenizer_config.json from which a new model's export gets a chat template."""

import json
from contextlib import suppress
from typing import Any

from ddpipe.data.snapshot import Snapshot
from ddpipe.data.tokenizer import TokenizerSpec, tokenizer_files
from ddpipe.recipe import Site
from ddpipe.runs.run import Run, find_run
from ddpipe.schedule.plan import Plan
from ddpipe.store.files import Store


def tokenizer_of(store: Store, run: Run) -> TokenizerSpec | None:
    """None if both records that name it are lost."""
    record = Plan.find(store, run.plan) or Snapshot.find(store, run.snapshot)
    return record.tokenizer if record else None


def _key(run: Run) -> str:
    return f"{run.key}/tokenizer_config.json"


def keep_settings(run: Run, site: Site) -> None:
    """The tokenizer's own files may be gone by the time of an export, or on another machine. If they are a checkpoint,
    its run has the settings."""
    name = run.recipe.data.tokenizer
    found = find_run(name, None, site)
    settings = (found and kept_settings(*found)) or tokenizer_files(name).settings
    if kept := {key: value for key, value in settings.items() if key == "chat_template" or key.endswith("_token")}:
        Store.of(site).write(_key(run), json.dumps(kept).encode())


def kept_settings(store: Store, run: Run) -> dict[str, Any]:
    with suppress(ValueError):
        if store.exists(_key(run)):
            return dict(json.loads(store.read(_key(run))))
    return {}
