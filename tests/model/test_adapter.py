import json
import subprocess
import sys

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.xdist_group("peft")


@pytest.fixture(scope="module")
def found(tmp_path_factory, peers, corpus):
    command = [sys.executable, "-m", "tests.model.peer_peft", tmp_path_factory.mktemp("adapters"), corpus]
    done = subprocess.run(command, env=peers | {"HF_HUB_OFFLINE": "1"}, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", ["llama", "tied", "qwen2", "qwen3", "gpt_neox"])
def test_the_adapter_in_peft_and_the_merged_export_in_transformers_have_our_logits(name, found):
    differences = dict(found[name])
    assert differences.pop("base") > 1 and max(differences.values()) < 1e-4, found[name]
