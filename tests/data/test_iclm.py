import itertools
import random

import numpy as np

from ddpipe.jobs.pipeline import plan_recipe
from ddpipe.layout.neighbours import walk
from ddpipe.schedule.rows import trace_step
from tests.helpers import encoded, jsonl, recipe_for, write


def test_the_path_starts_at_the_fewest_edges_and_takes_the_most_alike():
    edges = [(0, 1, 0.5), (1, 2, 0.9), (2, 0, 0.4), (3, 1, 0.1), (4, 5, 0.3)]
    assert walk(7, *map(np.array, zip(*edges, strict=True))).tolist() == [6, 3, 1, 2, 0, 4, 5]


def test_neighbours_share_their_topic_and_only_near_duplicates_are_dropped(tmp_path, site):
    rng = random.Random(0)
    words = [["".join(rng.choices("abcdefghijklmnop", k=5)) for _ in range(30)] for _ in range(8)]
    texts = [" ".join(rng.choices(words[n % 8], k=40)) for n in range(160)]
    header = " ".join(rng.choices(words[0], k=800))  # longer than what is embedded
    texts += [f"{header} {' '.join(rng.choices(words[n], k=800))}" for n in (0, 1)] + [texts[3].rpartition(" ")[0]]
    path, shares = write(tmp_path / "a.jsonl", jsonl(texts)), {}
    for kind in ("concat", "iclm"):
        plan = plan_recipe(
            recipe_for(path, layout={"kind": kind, "max_length": 512}, schedule__tokens_per_step=512), site
        )
        rows = [[span.record - 1 for span in trace_step(plan, site, step)] for step in range(plan.steps)]
        shares[kind] = np.mean([a % 8 == b % 8 for row in rows for a, b in itertools.pairwise(row)])
    assert shares["iclm"] > 0.8 > 0.25 > shares["concat"]
    assert plan.ledger.excluded["duplicate"] == len(encoded(texts[-1:])[0])
    assert plan.ledger.unused < 512
    assert not plan.masked
