"""The model: what the trainer needs of one, the built-in transformer, and conversion to and from Hugging Face.

protocol                `TrainableModel`, the interface that the trainer uses
execution               how a forward pass runs: attention backend, compilation, tiling and checkpointing
activation_checkpoint   which blocks recompute their activations
transformer             the built-in decoder, with `config` and `rope`
attention               causal attention, document masks and the KV cache; `backends` and `tiled` have the kernels
loss                    chunked cross-entropy
hub                     a pretrained model's files
huggingface             the mapping to transformers' configurations and weight names, which `export` writes

`config`, `hub` and `huggingface` do not import torch, so planning does not need it.
"""
