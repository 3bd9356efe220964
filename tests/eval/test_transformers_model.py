import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import ddpipe_json

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def found(tmp_path_factory, peers):
    command = [sys.executable, "-m", "tests.eval.peer_transformers", tmp_path_factory.mktemp("models")]
    done = subprocess.run(command, env=peers | {"HF_HUB_OFFLINE": "1"}, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "mamba"])
def test_models_of_transformers_agree_with_a_slow_version(name, found):
    """They have learnt positions, a sliding window with capped logits, and no keys and values at all."""
    assert found[name]["differing"] == 0 and found[name]["gap"] < 1e-4
    ours, slow = found[name]["lines"]
    assert ours == slow and any(ours)


def test_an_export_scores_as_its_checkpoint(found):
    np.testing.assert_allclose(*found["export"], atol=1e-4)


def test_a_prompt_gets_the_tokenizers_own_start_and_a_continuation_one_space(found):
    assert found["spaced"] == [[0], [6]]


def test_a_model_that_sees_the_answer_is_refused(found):
    assert "not a causal language model" in found["bert"]


@pytest.mark.slow
def test_gpt2_is_near_its_published_score_on_some_of_lambada(shared, peers, tmp_path):
    flags = ["--tasks", "lambada_openai", "--limit", 100, "--data", shared / "eval", "--workspace", tmp_path]
    result = ddpipe_json("eval", "openai-community/gpt2", *flags, env=peers)["tasks"]["lambada_openai"]
    assert result["examples"] == 100 and abs(result["score"] - 0.3256) < 2 * result["stderr"]


def test_their_many_shapes_never_meet_cudnn(found):
    shapes, open_to_cudnn = found["gpt2"]["shapes"]
    assert shapes > 5 and not open_to_cudnn
