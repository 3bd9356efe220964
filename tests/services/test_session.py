"""The servers and workers that a command starts for itself."""

import signal

import pytest

from tests.flows.stack import Background, eventually, logged_steps, write_recipe

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_run_with_its_own_servers_leaves_no_process_behind(number, tmp_path, corpus, site):
    recipe = write_recipe(tmp_path, "embedded", corpus, 10_000, schedule={"max_repeats": 999})
    with Background("run", recipe, "--workspace", site.workspace, "--workers", 1) as command:
        eventually(lambda: logged_steps(site.workspace, "embedded"))
        assert command.living("serve", "prefect")
        if number == signal.SIGINT:
            assert command.interrupt() == 130
            assert command.living() == []
            assert "Traceback" not in command.err.read_text()
        else:
            command.process.kill()
            eventually(lambda: not command.living(), 120)
    assert list(site.workspace.glob("runs/embedded-*/checkpoints/*/model.json"))
