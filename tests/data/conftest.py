import pytest

from ddpipe.jobs.pipeline import prepare
from tests.helpers import recipe_for, stored_documents


@pytest.fixture
def documents(site):
    """Prepare a path, and give the stored documents' ids."""

    def read(path, **changes):
        return stored_documents(site, prepare(recipe_for(path, **changes), site).tokenized.snapshot)

    return read
