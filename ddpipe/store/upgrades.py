"""Turns the JSON of a record that an earlier release stored into today's. It is the only module that knows their
fields and their defaults, and it reads and writes nothing.

Formats 1 and 2 both marked their records with version 1. `Store.load` upgrades such a record in memory, so a store
can be read without being changed. `runs/migration.py` rewrites them.
"""

from collections.abc import Mapping
from typing import Any

from ddpipe.recipe.ids import make_id

STORE_FORMAT = 3

Json = dict[str, Any]

OBSOLETE_FOLDERS = ("marks", "used")
"""They held only what is quick to find again."""

_SOURCE: Json = {
    "text_field": "text", "format": "auto", "separator": None, "where": {}, "group_by": None, "order_by": None,
    "weight": None,
}  # fmt: skip
_DEFAULTS: dict[str, Json] = {
    "data": {
        "tokenizer": "EleutherAI/pythia-70m", "eos": None, "bos": None, "holdout": 0.005, "max_bad_fraction": 0.001,
        "deduplicate": False, "decontaminate": [],
    },
    "layout": {
        "kind": "decompose", "min_length": 256, "max_length": 8192, "mask": None, "long_documents": "longest",
        "lead": "previous", "transform": None, "remainder": "drop",
    },
    "schedule": {
        "tokens_per_step": 2**19, "steps": None, "tokens": None, "mixture": "natural", "curriculum": "grow-p2",
        "cycles": None, "scale_odds": True, "max_repeats": 0, "keep_source_shares": False,
    },
    "model": {
        "preset": None, "from_pretrained": None, "architecture": "paper", "width": None, "layers": None, "heads": None,
        "kv_heads": None, "tied": False, "rope_base": None, "rope_scaling": None,
    },
    "train": {
        "optimizer": "adamw", "weights": "all", "betas": [0.9, 0.95], "lr": None, "lr_schedule": "cosine",
        "warmup": 0.05, "cooldown": 0.2, "weight_decay": None, "clip": 1.0, "z_loss": 1e-4, "precision": "bf16",
        "checkpoint_every": 1000, "keep_checkpoints": 2, "milestones": [], "branch": None,
        "parameter_groups": "uniform",
    },
}  # fmt: skip
_LR_AND_DECAY = {
    None: (3e-5, 0.1), "tiny": (1e-2, 0.033), "160m": (5e-3, 0.033), "410m": (4e-3, 0.066), "1b": (3e-3, 0.1),
    "3b": (2e-3, 0.1), "7b": (1e-3, 0.1),
}  # fmt: skip
"""By preset, and under None for a pretrained model."""


def upgrade(key: str, body: Json) -> tuple[str | None, Json]:
    """The key that the record has today, or None if it has no place any more, and its body."""
    folder, _, name = key.partition("/")
    match folder:
        case "snapshots":
            body = body | {"sources": {source: _shards(shards) for source, shards in body["sources"].items()}}
        case "receipts" if "records" in body:
            return f"joins/{name}", body | {"shards": _shards(body["shards"])}
        case "receipts":
            renamed = _renamed(body, places="last_record", doubts="warnings")
            body = renamed | {"shards": _shards(body["shards"]), "warnings": body.get("doubts") or {}}
        case "fingerprints" if any(isinstance(value, list) for value in body["known"].values()):
            return f"splits/{name}", body
        case "counts":
            return None, body
        case "layouts":
            groups = [
                _renamed(group, pool="source_set") | {"index": _index(group["index"])} for group in body["groups"]
            ]
            sources = {source: _with_excluded(counts) for source, counts in body["sources"].items()}
            body = _renamed(body, pools="source_sets") | {"groups": groups, "sources": sources}
        case "plans":
            sources = {source: _with_excluded(ledger) for source, ledger in body["sources"].items()}
            body = _renamed(body, pools="source_sets") | {"sources": sources}
        case "pins":
            body = _renamed(body, recipe="data_key")
        case "runs":
            body = _renamed(body, sought="decontaminated") | _resolved(body["recipe"])
    return key, body


def _renamed(body: Json, **names: str) -> Json:
    return {names.get(name, name): value for name, value in body.items()}


def _shards(shards: list[Json]) -> list[Json]:
    return [_renamed(shard, place_base="records_before") for shard in shards]


def _with_excluded(counts: Json) -> Json:
    """Each reason had a field of its own. An index has its counts by shard."""
    reasons = "duplicate", "held_out", "contaminated", "used"
    excluded = {name: counts[name] for name in reasons if counts.get(name)}
    return {name: value for name, value in counts.items() if name not in reasons} | {"excluded": excluded}


def _index(index: Json) -> Json:
    upgraded = _with_excluded(index)
    return upgraded | {"excluded": {name: tokens for name, tokens in upgraded["excluded"].items() if any(tokens)}}


def _resolved(recipe: Json) -> Json:
    """A run's record did not tell a default from a value that was given, so all that equal a default count as one."""
    recipe = recipe | {section: defaults | recipe[section] for section, defaults in _DEFAULTS.items()}
    recipe["data"]["sources"] = [_SOURCE | source for source in recipe["data"]["sources"]]
    sections = [(f"{name}.", recipe[name], defaults) for name, defaults in _DEFAULTS.items()]
    sections += [(f"data.sources.{source['name']}.", source, _SOURCE) for source in recipe["data"]["sources"]]
    left_out = [
        prefix + name
        for prefix, values, defaults in [("", recipe, {"name": "ddpipe", "seed": 0}), *sections]
        for name, default in defaults.items()
        if values[name] == default
    ]
    model, train = recipe["model"], recipe["train"]
    model["preset"] = None if model["from_pretrained"] else model["preset"] or "160m"
    lr, weight_decay = _LR_AND_DECAY[model["preset"]]
    train["lr"] = train["lr"] or lr
    if train["weight_decay"] is None:
        train["weight_decay"] = 0.0 if train["weights"] == "rotary" else weight_decay
    if train["precision"] == "bf16":  # it left the choice to the device, as `auto` does
        train["precision"] = "auto"
    return {"recipe": recipe, "defaults": sorted(left_out)}


def _without_defaults(values: Mapping[str, Any], defaults: Json, *ignored: str) -> Json:
    changed = {name: value for name, value in values.items() if name not in defaults or value != defaults[name]}
    return {name: value for name, value in changed.items() if name not in ignored}


def old_data_key(recipe: Json) -> str:
    """The hash by which formats 1 and 2 knew a recipe's batches, from the settings that it gives. Users keep it in the
    state of a `ddpipe.Dataset`, where no migration reaches."""
    data = _without_defaults(recipe["data"], _DEFAULTS["data"], "max_bad_fraction")
    sources = sorted(data["sources"], key=lambda source: source["name"])
    settings = {name: _without_defaults(recipe.get(name, {}), _DEFAULTS[name]) for name in ("layout", "schedule")}
    settings |= {"data": data | {"sources": [_without_defaults(source, _SOURCE) for source in sources]}}
    if branch := recipe.get("train", {}).get("branch"):
        settings["branch"] = {"step": None, "skip": 0} | branch
    return make_id({name: value for name, value in (settings | {"seed": recipe.get("seed")}).items() if value})


def old_run_id(run: Json, initial_weights: str) -> str:
    """The id that formats 1 and 2 gave a run which starts from a folder with this content. `run` is not upgraded."""
    model = _without_defaults(run["recipe"]["model"], _DEFAULTS["model"])
    operational = "checkpoint_every", "keep_checkpoints", "milestones"
    train = _without_defaults(run["recipe"]["train"], _DEFAULTS["train"], *operational)
    return make_id(run["plan"], make_id(model, train), initial_weights)[:12]
