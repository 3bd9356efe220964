"""One transformer with options, its attention backends, and its form on the Hugging Face hub.

`config`, `hub` and `huggingface` need no torch, so that planning stays quick.
"""
