#!/bin/sh
# The five arms, then the paper's curricula, with three seeds each: about 90 minutes on two cores.
# Usage: benchmarks/compare.sh CORPUS, where each folder of CORPUS is a source.
set -eu
sources=$(python -c 'import json, pathlib, sys
print(json.dumps([{"path": str(path)} for path in sorted(pathlib.Path(sys.argv[1]).iterdir()) if path.is_dir()]))' "$1")
set -- --set size=cpu --set "data.sources=$sources" --seeds 3

ddpipe compare paper/baselines "$@" --set schedule.steps=144 --set eval.every=24
ddpipe compare paper/curricula "$@" --set schedule.steps=96 --set eval.every=48
