# The 1b model on 2^34 to 2^38 tokens.
extends: _common.yaml
name: paper-data-scaling
schedule:
  curriculum: grow-linear
  cycles: 8
compare:
  arms:
    concat-1x: {layout.kind: concat, schedule.tokens: 2^34, train.warmup: 5000}
    decompose-1x: {schedule.tokens: 2^34, train.warmup: 5000}
    concat-2x: {layout.kind: concat, schedule.tokens: 2^35, train.warmup: 5000}
    decompose-2x: {schedule.tokens: 2^35, train.warmup: 5000}
    concat-4x: {layout.kind: concat, schedule.tokens: 2^36, train.warmup: 10000}
    decompose-4x: {schedule.tokens: 2^36, train.warmup: 10000}
    concat-8x: {layout.kind: concat, schedule.tokens: 2^37, train.warmup: 20000}
    decompose-8x: {schedule.tokens: 2^37, train.warmup: 20000}
    concat-16x: {layout.kind: concat, schedule.tokens: 2^38, train.warmup: 40000}
    decompose-16x: {schedule.tokens: 2^38, train.warmup: 40000}
sizes:
  cpu:
    compare.arms:
      concat-1x: {layout.kind: concat, schedule.steps: 96}
      decompose-1x: {schedule.steps: 96}
      concat-2x: {layout.kind: concat, schedule.steps: 192}
      decompose-2x: {schedule.steps: 192}
      concat-4x: {layout.kind: concat, schedule.steps: 384}
      decompose-4x: {schedule.steps: 384}
