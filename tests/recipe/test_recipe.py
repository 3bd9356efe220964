import pytest

from ddpipe.errors import UserError
from ddpipe.recipe import Site, load_recipe
from ddpipe.recipe.defaults import identity
from ddpipe.recipe.ids import make_id
from tests.helpers import write

MINIMAL = "data:\n  sources:\n    - path: corpus/wikipedia\n"


def test_defaults_and_paths_relative_to_the_recipe(tmp_path):
    recipe = load_recipe(write(tmp_path / "r.yaml", MINIMAL))
    [source] = recipe.data.sources
    assert (source.name, source.path) == ("wikipedia", str(tmp_path / "corpus" / "wikipedia"))
    assert (recipe.schedule.tokens_per_step, recipe.layout.lengths[0], recipe.data.holdout) == (524_288, 256, 0.005)


@pytest.mark.parametrize(
    "text, count",
    [
        ("2^20", 1_048_576),
        ("500M", 500_000_000),
        ("8.6B", 8_600_000_000),
        ("1e9", 10**9),
        ("1_000_000", 10**6),
        ("3*2^20", 3_145_728),
    ],
)
def test_counts_may_be_written_in_several_ways(text, count, tmp_path):
    assert load_recipe(write(tmp_path / "r.yaml", f"{MINIMAL}schedule: {{tokens: {text}}}")).schedule.tokens == count


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_is_the_same_recipe(encoding, tmp_path):
    text = f"name: 2026-01-01\n{MINIMAL}train:\n  lr: 3e-4\neval:\n"
    saved = load_recipe(write(tmp_path / "w.yaml", text.replace("\n", "\r\n").encode(encoding)))
    assert saved == load_recipe(write(tmp_path / "r.yaml", text))
    assert (saved.name, saved.train.lr) == ("2026-01-01", 0.0003)


def test_a_name_is_the_same_however_its_accents_are_written(tmp_path):
    assert load_recipe(write(tmp_path / "r.yaml", f"name: cafe\u0301\n{MINIMAL}")).name == "caf\u00e9"


def test_overrides_reach_any_value_and_replace_the_other_kind_of_budget(tmp_path, monkeypatch):
    path = write(tmp_path / "a" / "r.yaml", f"{MINIMAL}schedule: {{tokens: 1B}}")
    monkeypatch.chdir(tmp_path)
    recipe = load_recipe(path, ["schedule.steps=9", "schedule.mixture={256: 1}", "data.sources[0].path=other"])
    assert (recipe.schedule.budget, recipe.schedule.mixture) == (9, {256: 1})
    assert recipe.data.sources[0].path == str(tmp_path / "other")


@pytest.mark.parametrize(
    "text, cause",
    [
        ("layout: {max_lenght: 512}", "unknown key 'max_lenght'; did you mean 'max_length'"),
        ("layout: {max_length: 1000}", "layout.max_length: 1000 is not a power of two; use 512 or 1024"),
        ("layout: {mask: true}", "is for baselines"),
        ("schedule: {tokens_per_step: 1000}", "multiple of layout.max_length"),
        ("schedule: {steps: 5, tokens: 1B}", "not both"),
        ("schedule: {steps: yes}", "not a number"),
        ("schedule: {mixture: paper-natural}", "set layout.min_length"),
        ("schedule: {curriculum: grow}", "neither one of uniform, grow-linear"),
        ("seed: 1\nseed: 2", "line 5 is not valid YAML: seed is set twice"),
        ("name: ../outside", "will name folders"),
        ("    - path: other/wikipedia", "two sources are named 'wikipedia'"),
        ("    - {path: other, weight: 2}", "on all sources or on none"),
        ("    - path: s3://key:secret@bucket/a", "credentials and the endpoint come from"),
        ("\tname: x", "line 4 is not valid YAML"),
        ("seed: &a [*a]", "aliases written out"),
        ("seed: " + "[" * 100_000, "nested over 32 deep"),
        ("name:\u00a0x\nseed: 1", "line 4, has U.00A0 .no-break space"),
        ("layout:\n\u2003 kind: concat", "line 5, has U.2003 .em space"),
        ("schedule: {steps: 1e15}", "a plan may have 100,000,000 steps"),
        ("    - {path: other, format: csv, separator: x}", "a separator is for `format: text`"),
        ("#" * 2**20, "too large for a recipe"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named(text, cause, tmp_path):
    with pytest.raises(UserError, match=cause) as error:
        load_recipe(write(tmp_path / "r.yaml", MINIMAL + text))
    assert "secret@" not in str(error.value)


def test_links_stay_as_written_so_that_repointing_one_is_no_new_experiment(tmp_path):
    path, keys = write(tmp_path / "a" / "r.yaml", "data: {sources: [../current, ~nobody-here/b]}"), set()
    for version in ("v1", "v2"):
        (tmp_path / "current").unlink(missing_ok=True)
        (tmp_path / "current").symlink_to(version)
        keys.add(make_id(identity(load_recipe(path))))
    assert len(keys) == 1
    assert load_recipe(path).data.sources[0].path == str(tmp_path / "current")


def test_flags_beat_variables(monkeypatch):
    monkeypatch.setenv("DDPIPE_WORKERS", "3")
    monkeypatch.setenv("DDPIPE_CACHE_SIZE", "2GB")
    site = Site.load(workers=5, cache_size=None)
    assert (site.workers, site.cache_size) == (5, 2 * 10**9)


def test_a_recipe_extends_another_and_has_sizes(tmp_path):
    write(tmp_path / "base" / "b.yaml", f"{MINIMAL}schedule: {{tokens: 1B, cycles: 2}}\nsizes: {{small: {{seed: 4}}}}")
    path = write(
        tmp_path / "r.yaml", "extends: base/b.yaml\nschedule: {steps: 9}\nsizes: {small: {schedule.cycles: 1}}"
    )
    full, small = load_recipe(path), load_recipe(path, ["schedule.cycles=3", "size=small"])
    assert full.data.sources[0].path == str(tmp_path / "base" / "corpus" / "wikipedia")
    assert [(one.seed, one.schedule.budget, one.schedule.cycles) for one in (full, small)] == [(0, 9, 2), (4, 9, 3)]
    with pytest.raises(UserError, match="Its sizes are: small"):
        load_recipe(path, ["size=huge"])
    with pytest.raises(UserError, match="extends itself"):
        load_recipe(write(path, "extends: r.yaml"))
