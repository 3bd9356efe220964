"""Distributed execution, with one process (rank) for each device. Training and evaluation both use it.

launch             starts the ranks of a `Job`, relays their messages and stops them; does not import torch
__main__           the entry point of one rank
device             finds a rank's device and its fastest precision
world              process groups and collectives
fsdp               FSDP2 and HSDP, applied to a model from outside
mixed_precision    bf16 copies of the weights on a single rank, and fp8 matmuls with the layer in `float8`
context_parallel   splits long rows across ranks (Ulysses)
"""
