import numpy as np
import pytest

from ddpipe.data.snapshot import Snapshot
from ddpipe.data.tokenizer import TokenizerSpec
from ddpipe.layout.index import Index
from ddpipe.layout.layout import Group, Layout, Tally
from ddpipe.recipe.ids import make_id
from ddpipe.schedule.planner import make_plan
from ddpipe.store.files import Store
from tests.helpers import recipe_for


@pytest.fixture
def plan_of(site):
    """Plan a table of counts: tokens by source and length. The planner needs nothing more."""

    def plan(supply, weights=None, **changes):
        lengths = sorted(next(iter(supply.values())))
        snapshot = Snapshot.of(TokenizerSpec(id="none", eos=0, bos=None, vocab_size=9), {})
        snapshot.save(Store.of(site))
        groups, tallies = [], {}
        for source_set, (name, tokens) in enumerate(supply.items()):
            sequences = [int(tokens[length]) // length for length in lengths]
            total = int(np.dot(sequences, lengths))
            index = Index(id="none", size=0, sequences=sequences, placed=[total])
            groups.append(Group(source_set=source_set, shards=[source_set], index=index))
            tallies[name] = Tally(read=total, placed=total)
        id = make_id([group.model_dump() for group in groups], lengths)
        layout = Layout(
            id=id,
            snapshot=snapshot.id,
            packed=False,
            lengths=lengths,
            source_sets=list(supply),
            groups=groups,
            sources=tallies,
        )
        changes |= {f"data__sources__{number}__weight": weight for number, weight in enumerate(weights or ())}
        changes = {
            "layout__min_length": lengths[0],
            "layout__max_length": lengths[-1],
            "schedule__tokens_per_step": lengths[-1],
        } | changes
        return make_plan(Store.of(site), recipe_for(*supply, **changes).plan_settings, layout)

    return plan
