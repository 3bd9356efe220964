#!/bin/sh
# The paper's curricula, with three seeds each.
# Usage: benchmarks/compare.sh CORPUS, where each folder of CORPUS is a source.
set -eu
sources=$(python -c 'import json, pathlib, sys
print(json.dumps([{"path": str(path)} for path in sorted(pathlib.Path(sys.argv[1]).iterdir()) if path.is_dir()]))' "$1")
ddpipe compare paper/curricula --set size=cpu --set "data.sources=$sources" --seeds 3 --set schedule.steps=96 --set eval.every=48
