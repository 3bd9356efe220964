#!/bin/sh
# Muon with wsd against AdamW with cosine, in held-out loss and training time. Each part takes 15 to 20 minutes.
#   benchmarks/optimizers.sh CORPUS                   tunes the learning rates, on one seed
#   benchmarks/optimizers.sh CORPUS ADAMW_LR MUON_LR  compares on three other seeds; needs an idle machine
set -eu
adamw() { echo "$1: {train.lr: $2, schedule.steps: 400},"; }
muon() { echo "$1: {train.lr: $2, schedule.steps: $3, train.optimizer: muon, train.lr_schedule: wsd},"; }

if [ $# -eq 1 ]; then
    arms=$(for lr in 0.002 0.004 0.008 0.016; do adamw "adamw-$lr" $lr; muon "muon-$lr" $lr 240; done)
    set -- "$1" --seeds 1
else
    arms=$(adamw adamw-400 "$2"; muon muon-240 "$3" 240)
    set -- "$1" --seeds 3 --set seed=1 --set eval.every=120
fi
corpus=$1
shift
ddpipe compare "$(dirname "$0")/optimizers.yaml" --set "data.sources=['$corpus']" --set "compare.arms={$arms}" "$@"
