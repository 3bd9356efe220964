"""Builds a layout from a snapshot, and reads tokens back through it. Nothing here imports torch.

A layout only says which spans of the shards form each sequence, so other lengths or a baseline cost an index and never
a copy of the tokens. `decompose` has the paper's idea, `pack` the baselines, and `kinds` defines each kind.
"""
