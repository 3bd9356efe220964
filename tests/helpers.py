import json
import os
import subprocess
import sys
import time

from ddpipe.recipe import override, parse_recipe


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


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result
