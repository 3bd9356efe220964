#!/bin/sh
# The presets' blocks as in the paper, against those of Qwen3, with the optimizer that init writes.
#   benchmarks/architectures.sh CORPUS
set -eu
ddpipe compare "$(dirname "$0")/optimizers.yaml" --seeds 3 --set name=architectures --set "data.sources=['$1']" \
    --set "train={optimizer: muon, lr_schedule: wsd, lr: 0.016}" --set schedule.steps=240 --set eval.every=240 \
    --set "compare.arms={paper: {model.architecture: paper}, qwen3: {model.architecture: qwen3}}"
