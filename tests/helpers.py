import json
import os
import random
import string
import subprocess
import sys
import time

import numpy as np
import pyarrow as pa
import tokenizers

from ddpipe.data.tokenizer import BUILTIN
from ddpipe.recipe import override, parse_recipe
from ddpipe.store.files import Store


def ddpipe(*args, env=None, timeout=600):
    """Run the command as a user would."""
    command = [sys.executable, "-m", "ddpipe", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=timeout)


def ddpipe_json(*args, **options):
    done = ddpipe(*args, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def jsonl(texts, field="text"):
    return "".join(json.dumps({field: text}) + "\n" for text in texts).encode()


def junk(count=200, seed=0):
    draw = random.Random(seed)
    return ["".join(draw.choices(string.ascii_uppercase + "@#$%&", k=100)) for _ in range(count)]


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def recipe_for(*paths, **changes):
    """A small recipe. Changes are written `layout__kind="concat"`."""
    recipe = parse_recipe(
        {
            "data": {"tokenizer": "builtin-4k", "holdout": 0, "sources": [{"path": str(p)} for p in paths]},
            "layout": {"min_length": 16, "max_length": 256},
            "schedule": {"tokens_per_step": 1024},
            "model": {"preset": "tiny"},
        }
    )
    return override(recipe, {key.replace("__", "."): value for key, value in changes.items()})


def wait_for(condition, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return result


def stored_documents(site, snapshot):
    """Every document's ids, read with plain pyarrow."""
    store = Store.of(site)
    tables = (pa.ipc.open_file(store.read(shard.key)).read_all() for shard in snapshot.shards)
    return [ids for table in tables for ids in table["tokens"].to_pylist()]


def encoded(texts, tokenizer=BUILTIN, eos=0):
    """What the library itself makes of each text, with an end-of-text id."""
    library = tokenizers.Tokenizer.from_file(str(tokenizer)).compile()
    return [[*library.encode(text, add_special_tokens=False, encode_special_tokens=True).ids, eos] for text in texts]


def counting_corpus(folder, sizes, start=1):
    """Documents of exactly these sizes, end-of-text included, in which no other id occurs twice.

    An id then tells which token of which document it is. Use it with `counting_tokenizer`.
    """
    documents = []
    for size in sizes:
        documents.append([*range(start, start + size - 1), 0])
        start += size - 1
    write(folder / "ids.ds", np.concatenate(documents).astype("<u4").tobytes())
    write(folder / "ids.ds.index", np.cumsum(sizes).astype("<u8").tobytes())
    return documents


def word_tokenizer(path, words, **more):
    """A tokenizer with an id for each word."""
    model = {"type": "WordLevel", "vocab": words, "unk_token": "?"}
    config = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    return str(write(path, json.dumps(config | more)))


def counting_tokenizer(folder):
    """Its ids run to a million, with gaps."""
    return word_tokenizer(folder / "counting.json", {"<|endoftext|>": 0, "?": 1, "a": 2, "<s>": 999_999})
