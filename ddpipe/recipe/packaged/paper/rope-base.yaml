# The base of the rotary positions.
extends: _common.yaml
name: paper-rope-base
compare:
  arms:
    base-10k: {model.rope_base: 10000}
    base-100k: {model.rope_base: 100000}
