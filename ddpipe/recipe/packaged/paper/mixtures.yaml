# Table 1: which lengths to train on.
extends: _common.yaml
name: paper-mixtures
model:
  rope_base: 10000
compare:
  arms:
    natural: {schedule.mixture: paper-natural}
    equal: {schedule.mixture: paper-equal}
    1k-only: {schedule.mixture: paper-1k-only}
    le-2k: {schedule.mixture: paper-le-2k}
    ge-256: {schedule.mixture: paper-ge-256}
    mid: {schedule.mixture: paper-mid}
    ge-1k: {schedule.mixture: paper-ge-1k}
