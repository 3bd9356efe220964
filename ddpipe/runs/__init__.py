"""A run's folder, and all of its state. Only `weights` needs torch.

run           its record, its outcome, and the runs that it continues
settings      the defaults that depend on other settings
lease         who may write it
manifest      what a checkpoint holds
checkpoints   finding, checking and removing them
weights       the tensors in them
metrics       the lines that it appends
verdicts      whether its model is accepted
branches      where it starts in another run
models        the model that it starts from
pins          the plans that were served to other trainers
catalog       every kind of stored file
migration     brings an older store to today's format
"""
