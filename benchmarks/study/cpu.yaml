# run.py gives the sources and the test set. `steps` is the tuning time, which is half of the whole. The size, the
# RoPE base and the time were chosen on masked concat alone, so that it gains from its longest context.
name: study
seed: 1
data: {tokenizer: builtin-4k, holdout: 0.05, deduplicate: near}
layout: {min_length: 64, max_length: 512}
schedule: {tokens_per_step: 4096, steps: 1200}
model: {preset: tiny, width: 128, layers: 2, heads: 2, rope_base: 10000}
train: {checkpoint_every: 100000}
eval: {held_out_tokens: 100K, every: 100000}
compare:
  baseline: concat-masked
  same_mix: true
  match: time
  seeds: 6
  arms:
    decompose:
      layout.long_documents: spread
      tune: &mixtures
        schedule.tokens_per_step: [4096, 8192]
        schedule.mixture:
          - {64: 4, 128: 5, 256: 3, 512: 2}
          - equal
          - {64: 1, 128: 2, 256: 4, 512: 8}
          - {64: 1, 128: 1, 256: 2, 512: 28}
    paper:
      layout.remainder: drop
      layout.long_documents: spread
      schedule.cycles: 8
      tune: *mixtures
    concat-masked:
      tune:
        schedule.tokens_per_step: [4096, 8192]
        train.lr: [0.006, 0.009, 0.012, 0.016]
    short-long:
      layout.kind: concat
      layout.mask: true
      layout.short_stage: {length: 128, share: 0.5}
      tune:
        schedule.tokens_per_step: [4096, 8192]
        layout.short_stage.length: [64, 128]
        layout.short_stage.share: [0.5, 0.8]
    skyladder:
      tune:
        schedule.tokens_per_step: [4096, 8192]
        layout.window.start: [32, 128]
        layout.window.until: [0.3, 0.64]
