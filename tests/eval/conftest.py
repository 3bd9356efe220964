import pytest
import torch

from ddpipe.eval import loading
from tests.eval.helpers import SENTENCES, checkpoint_in, task_file


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return checkpoint_in(tmp_path_factory.mktemp("checkpoint"), max_length=512)


@pytest.fixture(scope="session")
def model(checkpoint):
    return loading.load(str(checkpoint), torch.device("cpu"))


@pytest.fixture
def quiz(tmp_path):
    """A user's task of 21 choices."""
    records = [
        {"query": SENTENCES[n], "choices": [s[:30] for s in SENTENCES[n + 1 : n + 4]], "gold": n % 3} for n in range(21)
    ]
    return task_file(tmp_path / "quiz.jsonl", records)
