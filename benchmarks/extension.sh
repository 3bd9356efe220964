#!/bin/sh
# Extend a model's context by `init` and `run`, and train the masked baseline on as many tokens beside it.
#   benchmarks/extension.sh MODEL CORPUS SHORT_TEXT
set -eu
ddpipe init "$2" --from "$1" > extension.yaml
set -- extension.yaml --set "eval.validation.wikinews=$3" --set eval.held_out_tokens=24K --set eval.limit=8
ddpipe run "$@" --set name=decomposed --workspace decomposed --set "eval.tasks=[context_gain]"
ddpipe run "$@" --set name=masked --workspace masked --set layout.kind=concat --set layout.mask=true \
    --set eval.before=false --set "eval.tasks=[context_gain, held_out]"
