"""Any causal language model of transformers, for the architectures that the built-in transformer does not have.

config      its `ModelConfig`, which planning needs even where transformers is not installed
network     building, loading and saving the transformers model itself
model       the `TrainableModel` around it
attention   the attention function that it is given
"""
