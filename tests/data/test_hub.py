"""Datasets on a local server that speaks the hub's protocol."""

import hashlib
import io
import json
import random
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pytest
import yaml
from huggingface_hub import constants
from pyarrow import parquet

from ddpipe.data import units
from ddpipe.errors import UserError
from ddpipe.jobs.pipeline import prepare
from tests.helpers import ddpipe, jsonl, recipe_for, write


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.requests.append(url.path)
        if url.path.startswith("/cdn/"):
            data = {digest(blob): blob for files in hub.commits.values() for blob in files.values()}[url.path[5:]]
            start, end = map(int, re.findall(r"\d+", self.headers["Range"]))
            span = f"bytes {start}-{min(end, len(data) - 1)}/{len(data)}"
            return self.answer(206, data[start : end + 1], Content_Range=span) if data else self.answer(416)
        found = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)", url.path)
        if not found or found[1] != "me/texts":
            return self.answer(404, X_Error_Code="RepoNotFound")
        _, route, revision, path = map(unquote, found.groups())
        if route in hub.limited:
            hub.limited.remove(route)
            return self.answer(429, RateLimit='"api";r=0;t=0')
        if (commit := hub.refs.get(revision, revision)) not in hub.commits:
            return self.answer(404, X_Error_Code="RevisionNotFound")
        files = hub.commits[commit]
        if route == "revision":
            return self.answer(200, {"id": "me/texts", "sha": commit})
        if route == "resolve":
            if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
                return self.answer(403, X_Error_Code="GatedRepo")
            return self.answer(302, Location=f"/cdn/{digest(files[path])}")
        query = {name: value for name, [value] in parse_qs(url.query).items()}
        if not (names := [name for name in files if name.startswith(f"{path}/".lstrip("/"))]):
            return self.answer(404, X_Error_Code="EntryNotFound")
        names = [name for name in names if query["recursive"].lower() == "true" or name.rpartition("/")[0] == path]
        at = int(query.get("cursor", 0))
        more = f'<{hub.url}{url.path}?recursive={query["recursive"]}&cursor={at + 2}>; rel="next"'
        page = [{"type": "file", "path": n, "size": len(files[n]), "oid": digest(files[n])} for n in names[at : at + 2]]
        return self.answer(200, page, **({"Link": more} if names[at + 2 :] else {}))


def digest(data):
    return hashlib.sha1(data).hexdigest()


def table(texts):
    parquet.write_table(pa.table({"text": texts}), sink := io.BytesIO(), row_group_size=300)
    return sink.getvalue()


RANDOM = [random.Random(n).randbytes(300).hex() for n in range(2000)]
FILES = {
    "README.md": b"About it.",
    "data/train-0.parquet": table(RANDOM),
    "data/train-1 é#.jsonl": jsonl(text.upper() for text in RANDOM),
    "data/train-2.jsonl": b"",
    "data/test-0.jsonl": jsonl(["For tests."]),
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.url, server.requests, server.limited = f"http://127.0.0.1:{server.server_port}", [], []
    server.commits, server.refs, server.token = {}, {}, None

    def commit(files):
        server.refs["main"] = digest(f"{tmp_path} {len(server.commits)}".encode())
        server.commits[server.refs["main"]] = files
        return server.refs["main"]

    server.commit = commit
    server.refs["refs/pr/1"] = commit(FILES)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    yield server
    server.shutdown()
    server.server_close()


def snapshot(path, site):
    return prepare(recipe_for(path, data__sources=[{"path": str(path), "name": "a"}]), site).tokenized.snapshot


def test_it_gives_the_local_snapshot_pins_its_commit_and_fetches_only_what_changed(hub, tmp_path, site, monkeypatch):
    monkeypatch.setattr(units, "UNIT_BYTES", 2**19)
    for name, data in FILES.items():
        write(tmp_path / "local" / name, data)
    hub.limited += ["revision", "tree", "resolve"]
    first = snapshot("hf://datasets/me/texts", site)
    assert not hub.limited
    assert (first.id, first.revisions) == (snapshot(tmp_path / "local", site).id, {"a": hub.refs["main"]})

    hub.requests.clear()
    later = hub.commit(FILES | {"data/more.jsonl": jsonl(["One."])})
    second = snapshot("hf://datasets/me/texts", site)
    assert (second.documents, second.revisions) == (first.documents + 1, {"a": later})
    assert [path.rpartition("/")[2] for path in hub.requests if "/resolve/" in path] == ["more.jsonl"]
    assert len([path for path in hub.requests if "/revision/" in path]) == 1
    assert snapshot("hf://datasets/me/texts@refs/pr/1/data/test-0.jsonl", site).documents == 1
    assert snapshot("hf://datasets/me/texts/*/t*.parquet", site).documents == 2000


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("datasets/me/other", "the hub has no dataset me/other"),
        ("datasets/me/texts@v9", "no branch, tag or commit 'v9'"),
        ("datasets/me/texts/nothing", "there are no files at"),
        ("me/texts", "Write hf://datasets/OWNER/NAME"),
    ],
)
def test_a_wrong_address_is_named(path, message, hub, site):
    with pytest.raises(UserError, match=message):
        snapshot(f"hf://{path}", site)


def test_a_gated_dataset_needs_its_token(hub, site, monkeypatch):
    hub.token = "hf_for_this_test"
    with pytest.raises(UserError, match=r"me/texts is gated\. Accept its terms"):
        snapshot("hf://datasets/me/texts/data/test-0.jsonl", site)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert snapshot("hf://datasets/me/texts/data/test-0.jsonl", site).documents == 1


def test_init_leaves_the_branch_free(hub):
    done = ddpipe("init", "hf://datasets/me/texts/data")
    assert yaml.safe_load(done.stdout)["data"]["sources"] == [
        {"path": "hf://datasets/me/texts/data", "name": "data"}
    ], done.stderr


def test_the_datasets_card_is_followed(hub, site):
    splits = "[{split: train, path: data/a*}, {split: test, path: data/b*}]"
    card = f"---\nconfigs:\n- {{config_name: default, data_files: {splits}}}\n---\n".encode()
    shards = {name: jsonl([name] * n) for n, name in enumerate(["data/a.jsonl", "data/b.jsonl", "sample/a.jsonl"], 1)}
    hub.commit(shards | {"README.md": card})
    assert [snapshot(f"hf://datasets/me/texts{path}", site).documents for path in ("", "/data", "/sample")] == [1, 1, 3]
