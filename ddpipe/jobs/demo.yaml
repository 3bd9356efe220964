# `ddpipe demo` writes this file anew, so edit a copy.
name: demo
data:
  tokenizer: builtin-4k
  sources:
    - path: library.jsonl
    - path: help.jsonl
  holdout: 0.05
layout:
  min_length: 64
  max_length: 1024
schedule:
  tokens_per_step: 2048
  steps: 200
  mixture: {64: 1, 128: 2, 256: 4, 512: 8, 1024: 17}
  max_repeats: 2 # in case this Python has a smaller library
  curriculum: grow-p2
  cycles: 4
model:
  preset: tiny
train:
  optimizer: muon
  lr_schedule: wsd
eval:
  held_out_tokens: 100K
  every: 40
