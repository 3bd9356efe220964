# Three large models on 2^37 tokens.
extends: _common.yaml
name: paper-model-scaling
schedule:
  tokens: 2^37
  curriculum: grow-linear
  cycles: 8
compare:
  arms:
    concat-1b: {layout.kind: concat, model.preset: 1b, schedule.tokens_per_step: 2^19}
    decompose-1b: {model.preset: 1b, schedule.tokens_per_step: 2^19}
    concat-3b: {layout.kind: concat, model.preset: 3b, schedule.tokens_per_step: 2^20}
    decompose-3b: {model.preset: 3b, schedule.tokens_per_step: 2^20}
    concat-7b: {layout.kind: concat, model.preset: 7b, schedule.tokens_per_step: 2^22}
    decompose-7b: {model.preset: 7b, schedule.tokens_per_step: 2^22}
sizes:
  cpu:
    compare.arms:
      concat-w32: {layout.kind: concat, model.width: 32}
      decompose-w32: {model.width: 32}
      concat-w64: {layout.kind: concat, model.width: 64}
      decompose-w64: {model.width: 64}
      concat-w128: {layout.kind: concat, model.width: 128}
      decompose-w128: {model.width: 128}
