"""Evaluation: held-out loss, the paper's few-shot and long-context tasks, and a passkey probe.

    catalog -> tasks -> examples -> scoring, generation -> evaluate

A task becomes a list of examples, which are text alone. A `LanguageModel` hides whether ddpipe or
transformers runs the model. Nothing up to the examples imports torch, so that a recipe's tasks
can be checked before a GPU is allocated.
"""
