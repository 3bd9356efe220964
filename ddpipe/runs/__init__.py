"""A run's folder, and all of its state. Only `weights` needs torch.

run           its record, its outcome, and the runs that it continues
lease         who may write it
checkpoints   what one holds; finding, checking and removing them
weights       the tensors in them
metrics       the lines that it appends
branches      where it starts in another run
models        the model that it starts from
"""
