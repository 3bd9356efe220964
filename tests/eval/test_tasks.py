import gzip
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pyarrow as pa
import pytest

from ddpipe.errors import UserError
from ddpipe.eval.catalog import MEANS, TASKS
from ddpipe.eval.tasks import check_tasks, named_tasks
from ddpipe.recipe.recipe import EvalSettings
from tests.helpers import write

COPA = b'{"query": "q", "choices": ["a", "b"], "gold": 0}\n'
COPA_PATH = (
    "/mosaicml/llm-foundry/8c8dd48f72168c5d51e2f7b151595892a8fba43d"
    "/scripts/eval/local_data/commonsense_reasoning/copa.jsonl"
)


@pytest.fixture
def pinned(monkeypatch):
    """The real file cannot be shipped, so the task is pinned to a stand-in, with the id that git gives."""
    blob = subprocess.run(["git", "hash-object", "--stdin"], input=COPA, capture_output=True, check=True)
    file = replace(TASKS["copa"].files[0], blob=blob.stdout.decode().strip())
    monkeypatch.setitem(TASKS, "copa", replace(TASKS["copa"], files=(file,)))


@pytest.fixture(autouse=True)
def mirror(monkeypatch):
    """Gives `answers` in turn, each a status, a body and the length that it claims."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            status, body, *length = server.answers.pop(0) if server.answers else (404, b"")
            self.send_response(status)
            self.send_header("Content-Length", length[0] if length else len(body))
            self.end_headers()
            self.wfile.write(body)

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.asked, server.answers = [], []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("DDPIPE_TASK_MIRROR", f"http://me:secret@127.0.0.1:{server.server_port}/")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()


def check(site, *tasks, **settings):
    return check_tasks(EvalSettings(tasks=[str(task) for task in tasks], **settings), site)


def test_a_file_is_downloaded_once_and_again_if_its_copy_is_damaged(pinned, mirror, site):
    mirror.answers = [(200, COPA)] * 2
    [ready] = check(site, "copa")
    assert ready.verified and ready.paths[0].read_bytes() == COPA
    assert check(site, "copa") == [ready] and mirror.asked == [COPA_PATH]
    ready.paths[0].write_bytes(COPA.replace(b"0", b"1"))
    assert check(site, "copa")[0].paths[0].read_bytes() == COPA and len(mirror.asked) == 2


def test_a_download_outlasts_a_server_error_and_a_broken_connection(pinned, mirror, site):
    mirror.answers = [(503, b""), (200, COPA[:9], len(COPA)), (200, COPA)]
    assert check(site, "copa")[0].paths[0].read_bytes() == COPA


@pytest.mark.parametrize(("answer", "cause"), [((200, b"<html>"), "has the id"), ((404, b""), "answered 404")])
def test_a_wrong_download_is_refused_and_not_kept(answer, cause, mirror, site):
    mirror.answers = [answer]
    with pytest.raises(UserError, match=f"copa.jsonl: .*{cause}.*--data") as error:
        check(site, "copa")
    assert "secret" not in str(error.value) and not site.workspace.exists()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("copa.jsonl", COPA),
        ("copa.jsonl.gz", gzip.compress(COPA, mtime=0)),
        ("clone/local_data/copa.jsonl.zst", pa.compress(COPA, "zstd", asbytes=True)),
    ],
)
def test_a_folder_is_read_offline_compressed_or_not(name, data, pinned, mirror, site, tmp_path):
    write(tmp_path / "data" / name, data)
    [ready] = check(site, "copa", data=str(tmp_path / "data"))
    assert ready.verified and len(ready.examples()) == 1
    with pytest.raises(UserError, match=r"has no piqa\.jsonl"):
        check(site, "piqa", data=str(tmp_path / "data"))
    assert not mirror.asked


def test_another_file_under_a_tasks_name_is_marked(site, tmp_path, caplog):
    write(tmp_path / "copa.jsonl", COPA)
    assert check(site, "copa", data=str(tmp_path))[0].verified is False
    assert "not the pinned file" in caplog.text


def test_mistakes_show_before_any_model_is_needed(site, tmp_path):
    for tasks, cause in [
        (["lambada"], "did you mean 'lambada_openai'"),
        ([tmp_path / "none.jsonl"], "there is no task file"),
        ([write(tmp_path / "bad.jsonl", b"{}")], "line 1"),
        (["copa", write(tmp_path / "copa.jsonl", COPA)], "two tasks would be named 'copa'"),
    ]:
        with pytest.raises(UserError, match=cause):
            check(site, *tasks)
    with pytest.raises(UserError, match="too few"):
        check(site, tmp_path / "copa.jsonl", shots=1)


def test_checking_tasks_needs_no_torch():
    code = "import sys, ddpipe.eval.tasks, ddpipe.model.hub; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_groups_and_shots_are_the_papers():
    groups = ("commonsense", "language_understanding", "reading", "world_knowledge")
    shots = [[task.shots for task in named_tasks([group])] for group in groups]
    assert shots == [[0, 0, 10], [0, 0, 3, 5], [3, 0, 0], [3, 3, 3, 3]]
    assert [task.name for task in named_tasks([*groups, "regular"])] == MEANS["regular"]
    assert [len(task.files) for task in named_tasks(["long"])] == [3, 5, 7, 1, 1]


@pytest.mark.slow
def test_the_real_files_have_their_ids_and_counts(shared, site):
    found = check(site, "regular", "toefl", "quality", "mdqa_oracle", data=str(shared / "eval"))
    assert all(ready.verified for ready in found)
    assert [len(ready.examples()) for ready in found] == [
        1838, 100, 500, 5153, 10042, 273, 1267, 10570, 3270, 7983, 2117, 2376, 1172, 20321, 269, 202, 2655,
    ]  # fmt: skip


@pytest.mark.slow
def test_a_real_file_downloads_under_its_real_id(shared, mirror, site):
    mirror.answers = [(200, pa.input_stream(shared / "eval/copa.jsonl.zst").read())]
    assert len(check(site, "copa")[0].examples()) == 100
