"""Which changes to its sources a branch is refused."""

import itertools
import random
import re

from ddpipe.errors import UserError
from ddpipe.runs.branches import _check_read_alike
from ddpipe.runs.run import Run
from tests.helpers import recipe_for

PATHS = ["/c", "/c/a", "/c/ab", "/c/a/x.txt", "/c/*.txt", "/c/a?", "/d"]
READINGS = [{}, {}, {"text_field": "body"}, {"separator": "--"}, {"format": "lines"}, {"group_by": "folder"}]


def first_recut(branch, parent):
    """By a look at every pair of sources."""
    for ours, theirs in itertools.product(branch, parent):
        pairs = (ours, theirs), (theirs, ours)
        overlap = any(f"{a.path}/".startswith(re.split(r"[*?]", f"{b.path}/")[0]) for a, b in pairs)
        known = any((ours.path, ours.reading) == (source.path, source.reading) for source in parent)
        cuts = {(source.separator, source.format == "lines", source.group_by) for source in (ours, theirs)}
        if overlap and not known and len(cuts) > 1:
            return ours.name
    return None


def test_a_branch_is_refused_for_the_first_source_that_cuts_its_parents_files_anew():
    rng, outcomes = random.Random(0), set()

    def recipe():
        sources = [{"name": name, "path": rng.choice(PATHS), **rng.choice(READINGS)} for name in "ab"]
        return recipe_for("/c", data__sources=sources)

    for _ in range(400):
        branch, parent, refused = recipe(), recipe(), None
        try:
            _check_read_alike(branch, [Run.model_construct(id="parent", recipe=parent)])
        except UserError as error:
            refused = re.search(r"source '(\w)' cuts files", str(error))[1]
        assert refused == first_recut(branch.data.sources, parent.data.sources)
        outcomes.add(refused)
    assert outcomes == {None, "a", "b"}
