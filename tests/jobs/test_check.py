"""`ddpipe check`, at the toy size of a CPU."""

import json

import pytest

from tests.helpers import ddpipe, write

LENGTHS = [str(2 << bit) for bit in range(8)]


def test_it_needs_no_data_and_gives_the_speeds_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = ddpipe("check", "--no-compile", "--profile")
    assert done.returncode == 0, done.stderr
    order = [
        "tiny, natural mixture:",
        "the head and the loss",
        "aten::mm",
        "against fp32",
        "ok: tiny, Muon",
        "plain loop",
        "ok: sdpa, masked",
        "All checks passed",
    ]
    places = [done.stdout.index(text) for text in order]
    assert places == sorted(places)
    assert not list(tmp_path.iterdir())


def test_a_broken_backend_fails_it_and_the_other_parts_still_run(tmp_path):
    write(tmp_path / "flash_attn.py", "raise ImportError('undefined symbol')")
    done = ddpipe("check", "--no-compile", "--precision=fp8", "--json", env={"PYTHONPATH": str(tmp_path)})
    result = json.loads(done.stdout)
    assert done.returncode == 1
    assert result["failures"] == ["flash-attn-2: ImportError('undefined symbol')"]
    assert result["device"] == "cpu" and list(result["tokens_per_s"]["tiny"]) == LENGTHS
    assert "tiny: fp8, sdpa" in done.stderr and "ok: sdpa, plain rows" in done.stderr


@pytest.mark.parametrize(
    ("flag", "cause"), [("--presets=160m,2b", "no preset '2b'"), ("--attention=fast", "no such backend")]
)
def test_a_slip_is_refused(flag, cause):
    done = ddpipe("check", flag)
    assert done.returncode == 2 and cause in done.stderr and not done.stdout


@pytest.mark.slow
def test_on_two_ranks_it_checks_their_collectives_and_a_sharded_compiled_step():
    done = ddpipe("check", "--nproc", 2, "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["ranks"] == 2
    for name in (
        "all-reduce",
        "all-gather",
        "reduce-scatter",
        "tiny, against fp32",
        "tiny, Muon",
        "160m, compiled block",
    ):
        assert done.stderr.count(f"ok: {name}") == 1
