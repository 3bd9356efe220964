"""The trainer. It needs no server, and reports by appending to files in the run's folder.

launch      starts the ranks and follows them; no torch
loop        one rank's whole run, top to bottom
stepper     one step: micro-batches, gradient, update
fitting     the micro-batch size, and the warm-up before step 0
parallel    precision, FSDP2 and recomputation, applied to the model from outside
compiling   torch.compile, and its check against eager kernels
saving      writes and restores checkpoints; `checkpoints` finds, checks and removes them
"""
