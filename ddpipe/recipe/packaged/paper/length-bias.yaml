# One length a run. The two transforms part the effect of length from that of content.
extends: _common.yaml
name: paper-length-bias
schedule:
  tokens: 2^34
model:
  rope_base: 10000
train:
  warmup: 5000
compare:
  baseline: only-1024
  arms:
    only-64: {schedule.mixture: {64: 1}}
    only-128: {schedule.mixture: {128: 1}}
    only-256: {schedule.mixture: {256: 1}}
    only-512: {schedule.mixture: {512: 1}}
    only-1024: {schedule.mixture: {1024: 1}}
    only-2048: {schedule.mixture: {2048: 1}}
    only-4096: {schedule.mixture: {4096: 1}}
    only-8192: {schedule.mixture: {8192: 1}}
    cut-8192-to-1024:
      schedule.mixture: {1024: 1}
      layout.transform: {from_length: 8192, to_length: 1024}
    join-128-to-1024:
      schedule.mixture: {1024: 1}
      layout.transform: {from_length: 128, to_length: 1024}
sizes:
  cpu:
    schedule.steps: 64 # the shortest bucket alone has to fill them
