import logging
import os
import shutil
import socket
import subprocess
import uuid
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import yaml
from pyarrow import fs

from ddpipe.recipe import Site
from tests.helpers import jsonl, wait_for, write

ROOT = Path(__file__).parent.parent

# Tests never touch the developer's own workspace, servers or cloud account.
for name in list(os.environ):
    if name.startswith(("DDPIPE_", "PREFECT_", "MLFLOW_", "AWS_")):
        del os.environ[name]
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_VEC_ISA_OK": "1",  # or each process that compiles starts others, to try the CPU's instructions
}


@pytest.fixture(scope="session")
def shared():
    """The reference corpus, publishers' files, tasks and tokenizers, which are not in the repository."""
    folder = Path(os.environ.get("REFERENCE_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("set REFERENCE_DATA to the folder of reference data")
    return folder


@pytest.fixture(scope="session")
def peers():
    """An environment in which transformers, datatrove and tokenizers 0.23 import."""
    folder = ROOT / ".venv" / "peers"
    assert folder.is_dir(), "`make test` installs the peers"
    return os.environ | {"PYTHONPATH": str(folder)}


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Python's help topics: real text, in documents of very different lengths."""
    folder = tmp_path_factory.mktemp("text") / "corpus"
    texts = [topics[name] for name in sorted(topics)]
    write(folder / "topics.jsonl", jsonl(texts))
    paragraphs = dict.fromkeys(part for text in texts for part in text.split("\n\n") if len(part) > 150)
    write(folder / "paragraphs.jsonl", jsonl(list(paragraphs)[:400]))
    return folder


@pytest.fixture
def recipe_file(tmp_path, corpus):
    recipe = {
        "name": "test",
        "data": {"tokenizer": "builtin-4k", "holdout": 0.1, "sources": [{"path": str(corpus)}]},
        "layout": {"min_length": 32, "max_length": 256},
        "schedule": {"tokens_per_step": 1024, "steps": 12, "mixture": "equal"},
        "model": {"preset": "tiny"},
        "eval": {"held_out_tokens": 8192},
    }
    return write(tmp_path / "recipe.yaml", yaml.safe_dump(recipe))


@pytest.fixture
def site(tmp_path):
    return Site(workspace=tmp_path / "workspace")


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [held.getsockname()[1] for held in sockets]
    for held in sockets:
        held.close()
    return ports


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    weed = shutil.which("weed", path=f"{ROOT / '.venv/seaweedfs/bin'}{os.pathsep}{os.environ['PATH']}")
    assert weed, "these tests need SeaweedFS's `weed`; .ci/run shows how to install it"
    folder = tmp_path_factory.mktemp("seaweedfs")
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    keys = {
        "AWS_ACCESS_KEY_ID": "test-key",
        "AWS_SECRET_ACCESS_KEY": "test-secret",
        "AWS_REGION": "us-east-1",
    }
    command = [
        weed,
        "server",
        "-s3",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        f"-dir={folder}",
        "-volume.max=100",
    ]
    command += ["-master.volumeSizeLimitMB=256", "-master.telemetry=false", "-s3.port.iceberg=0"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=os.environ | keys)

    def ready():
        assert server.poll() is None, (folder / "log").read_text()[-2000:]
        try:
            socket.create_connection(("127.0.0.1", ports["s3.port"])).close()
            system = fs.S3FileSystem(
                access_key="test-key",
                secret_key="test-secret",
                region="us-east-1",
                endpoint_override=endpoint,
                allow_bucket_creation=True,
            )
            system.create_dir("bucket")
            with system.open_output_stream("bucket/ready") as stream:
                stream.write(b"ready")
        except OSError:
            return False
        return True

    try:
        wait_for(ready)
        yield keys | {"AWS_ENDPOINT_URL": endpoint}
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def s3(s3_server, monkeypatch):
    """A fresh address on a real S3 server."""
    for name, value in s3_server.items():
        monkeypatch.setenv(name, value)
    return f"s3://bucket/{uuid.uuid4().hex}"


@pytest.fixture(autouse=True)
def plain_logging():
    """A command that ran in this process has taken over ddpipe's log, which hides it from `caplog`."""
    logger = logging.getLogger("ddpipe")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)


LONGEST = ["faults", "up", "main_job", "rehearsal", "processes", "docs", "schedules", "reference_data", "packaging"]
LONGEST += ["session", "estimate", "infra", "beyond_one_machine", "remote", "s3", "upkeep", "folders", "huggingface"]
LONGEST += ["parallel", "check", "cluster", "train_step"]


def group_of(item):
    """A file's tests share a worker. So do all that need `ddpipe up`, but for the faults, which are half of them."""
    name = item.path.stem.removeprefix("test_")
    return "up" if "up" in item.fixturenames and name != "faults" else name


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The groups that take longest start first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: [*LONGEST, group_of(item)].index(group_of(item)))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
