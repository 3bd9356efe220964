"""From corpus files to the token store. No torch.

    files -> work units -> shards -> snapshot

Text is tokenized once, into immutable shards.
"""
