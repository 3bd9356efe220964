"""What the tests of the loader share."""

from ddpipe.train.loader import Loader

START = 999_999
LAYOUTS = {
    "decompose": {},
    "spread": {"layout__long_documents": "spread"},
    "drop": {"layout__remainder": "drop"},
    "drop-spread": {"layout__remainder": "drop", "layout__long_documents": "spread"},
    "concat": {"layout__kind": "concat"},
    "concat-masked": {"layout__kind": "concat", "layout__mask": True},
    "short-long": {
        "layout__kind": "concat",
        "layout__mask": True,
        "layout__short_stage": {"length": 16, "share": 0.75},
    },
    "best-fit": {"layout__kind": "best-fit"},
    "skyladder": {"layout__kind": "skyladder"},
    "cut": {"layout__transform": {"from_length": 64, "to_length": 16}},
    "join": {"layout__transform": {"from_length": 8, "to_length": 32}},
}


def served(plan, site, **ranks):
    with Loader(plan, site, **ranks) as loader:
        return list(loader.iterate())
