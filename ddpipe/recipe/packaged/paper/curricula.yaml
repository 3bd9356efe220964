# Table 2: the order of lengths, with one cycle and with eight.
extends: _common.yaml
name: paper-curricula
compare:
  arms:
    uniform: {schedule.curriculum: uniform}
    grow-linear: {schedule.curriculum: grow-linear}
    grow-linear-8: {schedule.curriculum: grow-linear, schedule.cycles: 8}
    grow-p2: {schedule.curriculum: grow-p2}
    grow-p2-8: {schedule.curriculum: grow-p2, schedule.cycles: 8}
    grow-p100: {schedule.curriculum: grow-p100}
    grow-p100-8: {schedule.curriculum: grow-p100, schedule.cycles: 8}
    shrink-p100: {schedule.curriculum: shrink-p100}
