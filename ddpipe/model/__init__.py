"""One transformer with options, its attention backends, and its forms on disk and on the Hugging Face hub.

`config`, `from_recipe`, `hub`, `huggingface` and `manifest` need no torch, so that planning stays quick.
"""
