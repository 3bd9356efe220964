# What the paper's experiments share (arXiv 2405.13226). Run one with
#   ddpipe compare paper/NAME --set data.sources.0.path=CORPUS
# and add --set size=cpu for a size that a CPU can train.
data:
  sources:
    - path: corpus
  deduplicate: false
layout:
  min_length: 64
  max_length: 8192
  remainder: drop
schedule:
  tokens_per_step: 2^19
  tokens: 96*2^30
  mixture: paper-ge-256
  curriculum: uniform
  cycles: 1
  keep_source_shares: false
model:
  preset: 1b
  architecture: paper
train:
  optimizer: adamw
  lr_schedule: cosine
  warmup: 20000
eval:
  tasks: [regular, long]
compare:
  seeds: 1
sizes:
  cpu:
    data.tokenizer: builtin-4k
    data.holdout: 0.02
    schedule.tokens_per_step: 8192
    schedule.steps: 288
    model.preset: tiny
    train.lr: 0.01
    train.warmup: 0.05
    eval.tasks: []
    eval.held_out_tokens: 100K
