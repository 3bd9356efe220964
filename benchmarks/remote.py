"""Bytes fetched from an S3 store for each token trained, with a cache that holds all of it, or part.

    python benchmarks/remote.py CORPUS TOKENIZER.json s3://BUCKET/PREFIX

It writes a store under the prefix. Credentials and the endpoint come from the AWS_* variables.
"""

import sys
import tempfile
import time
from pathlib import Path

from common import describe_machine

from ddpipe.jobs.pipeline import plan_recipe
from ddpipe.recipe import Site, parse_recipe
from ddpipe.store.files import Store
from ddpipe.train.loader import Loader

if __name__ == "__main__":
    corpus, tokenizer, address = sys.argv[1:]
    data = {"tokenizer": str(Path(tokenizer).resolve()), "sources": [{"path": str(Path(corpus).resolve())}]}
    recipe = parse_recipe({"data": data, "schedule": {"tokens_per_step": 2**16}})
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        plan = plan_recipe(recipe, Site(workspace=Path(folder), store=address))
        size = sum((Store(address).sizes("shards") | Store(address).sizes("indexes")).values())
        print(f"A store of {size / 1e6:.1f} MB; one pass over {plan.ledger.trained:,} tokens")
        for share in (2, 0.5, 0.02):
            site = Site(workspace=Path(folder, str(share)), store=address, cache_size=int(share * size))
            started = time.perf_counter()
            with Loader(plan, site) as loader:
                tokens = sum(batch.targets.numel() for batch in loader.iterate())
            rate = tokens / (time.perf_counter() - started)
            print(f"Cache of {share:.0%}: {loader.access.fetched / tokens:.2f} bytes a token, {rate:,.0f} tokens/s")
