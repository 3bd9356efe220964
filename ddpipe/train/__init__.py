"""The trainer. It needs no server, and reports by appending to files in the run's folder.

launch           starts the ranks; does not import torch
loop             the training loop that every rank runs, top to bottom
loader           a plan's batches
train_step       one step: gradient accumulation, clipping and the update
optimizer        AdamW and Muon on sharded weights
setup            the workload and the parallelism plan; does not import torch
estimate         a plan's memory and time on the `gpus`, and the choice of a plan; does not import torch
precision        the choice between bf16 and fp32
memory_probe     before step 0: chooses the attention backend, and runs every shape on synthetic tokens
compiling        torch.compile, and its check against eager kernels
metrics_logger   a line of metrics for each step
evaluator        held-out loss and samples
checkpointing    saves and restores weights and optimizer state
calibrate        measured step times, for `ddpipe plan`
plain_loop       a reference loop in plain PyTorch, for `ddpipe check`
"""
