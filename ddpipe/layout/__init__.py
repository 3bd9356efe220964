"""From a snapshot to a layout, and from that back to tokens. No torch.

A layout only says which spans of the shards form each sequence, so other lengths or a baseline cost an index and
never a copy. `decompose` has the paper's idea, and `pack` the baselines.
"""
