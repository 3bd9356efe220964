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
  max_length: 512
  long_documents: spread

schedule:
  tokens_per_step: 1024
  steps: 480
  mixture: {64: 3, 128: 3, 256: 1, 512: 1}
  max_repeats: 2 # in case this Python has a smaller library
  cycles: 20

model:
  preset: tiny
  heads: 1
  rope_base: 1000

eval:
  held_out_tokens: 40K
  every: 120
