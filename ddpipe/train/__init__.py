"""The trainer. It needs no server, and reports by appending to files in the run's folder.

launch          starts the ranks; no torch
loop            one rank's whole run, top to bottom
stepper         one step: micro-batches, gradient, update
setup           the work, and a way to divide it among the ranks; no torch
estimate        each way's memory and time, and the choice; no torch
fitting         the attention backend, and the warm-up before step 0
compiling       torch.compile, and its check against eager kernels
scorer          held-out loss and samples
checkpointing   saves and restores a stepper, with all ranks
"""
