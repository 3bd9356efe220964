"""transformers' Trainer, fed by a recipe's plan.

trainer   the `Trainer`, and the state that its checkpoints keep
inputs    a plan's steps as the micro-batches that a transformers model takes
checks    the arguments and models that would train on something other than the plan
"""

from ddpipe.model.transformers_lm.config import need_transformers

need_transformers("ddpipe.integrations.transformers")

from ddpipe.integrations.transformers.trainer import Trainer  # noqa: E402

__all__ = ["Trainer"]
