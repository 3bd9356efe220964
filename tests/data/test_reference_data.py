"""Real text and publishers' own files, against counts that were made independently."""

import json

import pytest

from tests.helpers import ddpipe, ddpipe_json, write

pytestmark = pytest.mark.slow

SEQUENCES = [11583, 11601, 11641, 11634, 11715, 11397, 11551, 11911, 11255, 5329, 2605, 1841, 1327, 998]
NATIVE = {"c4": 10, "dolma": 10, "fineweb": 10, "parquet_contents_column": 100, "hf_arrow": 3270, "wet": 1}


def test_the_corpus_has_its_known_counts_on_both_versions_of_tokenizers(shared, tmp_path, peers):
    recipe = write(tmp_path / "r.yaml", ddpipe("init", shared / "corpus").stdout)
    settings = [f"data.tokenizer={shared}/tokenizers/pythia-70m", "data.holdout=0", "layout.min_length=1"]
    settings += ["layout.max_length=8192", "layout.long_documents=longest", "data.deduplicate=false"]
    settings += ["schedule.tokens_per_step=8192", "schedule.mixture=natural"]
    flags = [part for setting in settings for part in ("--set", setting)]
    result = ddpipe_json("prepare", recipe, *flags, "--workspace", tmp_path / "new")
    assert (result["documents"], result["tokens"], result["rejected"]) == (23_133, 28_649_061, {"empty": 1})
    assert [bucket["sequences"] for bucket in result["buckets"].values()] == SEQUENCES
    old = ddpipe("prepare", recipe, *flags, "--workspace", tmp_path / "old", "--json", env=peers)
    assert json.loads(old.stdout)["snapshot"] == result["snapshot"]


@pytest.mark.parametrize("name", NATIVE)
def test_publishers_files_are_read_with_the_recipe_that_init_writes(name, shared, tmp_path):
    field = ["--text-field", "passage"] if name == "hf_arrow" else []  # it has questions too, so `init` asks
    recipe = write(tmp_path / "r.yaml", ddpipe("init", shared / "native" / name, *field).stdout)
    result = ddpipe_json("prepare", recipe, "--workspace", tmp_path / "w")
    assert (result["documents"], result["rejected"]) == (NATIVE[name], {})
    assert ddpipe_json("plan", recipe, "--workspace", tmp_path / "w")["steps"] > 0
