"""These tests need transformers, and so the older tokenizers. `make test` runs them in a process of their own."""

import functools
from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("transformers") else ["*"]


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Returns the folder of a small random model of an architecture."""
    from tests.with_transformers.models import save

    return functools.cache(lambda kind: save(kind, tmp_path_factory.mktemp(kind)))
