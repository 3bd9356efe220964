# The same study at the paper's smallest size and longest length. It needs about 4 billion tokens of long documents.
extends: cpu.yaml
data: {tokenizer: EleutherAI/pythia-70m, holdout: 0.001}
layout: {min_length: 256, max_length: 8192}
schedule: {tokens_per_step: 262144, steps: 2000}
model: {preset: 160m, width: null, layers: null, heads: null, rope_base: 100000}
train: {checkpoint_every: 1000}
eval: {held_out_tokens: 4M}
compare:
  seeds: 3
  arms:
    decompose:
      tune: {schedule.tokens_per_step: [131072, 262144], schedule.mixture: [natural, equal], schedule.cycles: [1, 24]}
    paper:
      layout.remainder: drop
      layout.long_documents: spread
      tune: {schedule.tokens_per_step: [131072, 262144], schedule.mixture: [natural, equal], schedule.cycles: [1, 8]}
    concat-masked:
      tune: {schedule.tokens_per_step: [131072, 262144], train.lr: [0.0016, 0.0023, 0.0032, 0.0045]}
    short-long:
      layout.kind: concat
      layout.mask: true
      layout.short_stage: {length: 2048, share: 0.5}
      tune:
        schedule.tokens_per_step: [131072, 262144]
        layout.short_stage.length: [1024, 2048]
        layout.short_stage.share: [0.5, 0.8]
    skyladder:
      tune:
        schedule.tokens_per_step: [131072, 262144]
        layout.window.start: [32, 512]
        layout.window.until: [0.3, 0.64]
