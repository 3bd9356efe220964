# A high learning rate and no clipping. Look for spikes in each run's loss and gradient norm.
extends: _common.yaml
name: paper-stability
schedule:
  tokens: 2^32
train:
  lr: 1e-2
  clip: null
  warmup: 0.05 # our choice for a run this short
compare:
  arms:
    concat:
    grow-p100: {schedule.curriculum: grow-p100}
