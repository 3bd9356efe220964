# Three small models on 2^37 tokens, which the paper took from DCLM.
extends: _common.yaml
name: paper-small-model-scaling
schedule:
  tokens: 2^37
  curriculum: grow-p2
  cycles: 8
compare:
  arms:
    concat-160m: {layout.kind: concat, model.preset: 160m}
    decompose-160m: {model.preset: 160m}
    concat-410m: {layout.kind: concat, model.preset: 410m}
    decompose-410m: {model.preset: 410m}
    concat-1b: {layout.kind: concat, model.preset: 1b}
    decompose-1b: {model.preset: 1b}
sizes:
  cpu:
    compare.arms:
      concat-w32: {layout.kind: concat, model.width: 32}
      decompose-w32: {model.width: 32}
      concat-w64: {layout.kind: concat, model.width: 64}
      decompose-w64: {model.width: 64}
      concat-w128: {layout.kind: concat, model.width: 128}
      decompose-w128: {model.width: 128}
