import numpy as np
import pytest

from ddpipe.data import shard
from ddpipe.layout import layout
from tests.helpers import counting_corpus, counting_tokenizer, recipe_for
from tests.train.batches import START


@pytest.fixture
def counted(tmp_path, monkeypatch):
    """Two sources in many shards and groups: their documents, and a maker of recipes."""
    monkeypatch.setattr(shard, "SHARD_BYTES", 20_000)
    monkeypatch.setattr(layout, "GROUP_SHARDS", 3)

    def make(seed=0):
        rng = np.random.default_rng(seed)
        short = counting_corpus(tmp_path / "short", 2 + rng.lognormal(3, 1, 300).astype(int))
        long = counting_corpus(tmp_path / "long", 2 + rng.lognormal(5, 1, 60).astype(int), start=500_000)
        settings = {"data__tokenizer": counting_tokenizer(tmp_path), "data__bos": START, "seed": seed}
        settings |= {"layout__min_length": 8, "layout__max_length": 64, "schedule__tokens_per_step": 256}
        return short + long, lambda **changes: recipe_for(tmp_path / "short", tmp_path / "long", **settings | changes)

    return make
