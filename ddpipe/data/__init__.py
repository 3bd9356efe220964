"""From corpus files to layouts. No torch.

    files -> work units -> shards -> snapshot -> indexes -> layout

Text is tokenized once, into immutable shards. A layout only says which spans of them form each
sequence, so other lengths or a baseline cost an index and never a copy.
"""
