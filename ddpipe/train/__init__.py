"""The trainer. It needs no server, and reports by appending to files in the run's folder.

launch      starts the ranks and follows them; no torch
loop        one rank's whole run, top to bottom
stepper     one step: micro-batches, gradient, update
fitting     the micro-batch size, and the warm-up before step 0
parallel    FSDP2, compilation and recomputation, applied to the model from outside
saving      writes and restores checkpoints; `checkpoints` finds, checks and removes them
"""
