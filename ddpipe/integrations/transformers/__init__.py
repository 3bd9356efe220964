"""transformers' Trainer, fed by a recipe's plan.

trainer   the `Trainer`, and the state that its checkpoints keep
inputs    a plan's steps as the micro-batches that a transformers model takes
checks    the arguments and models that would train on something other than the plan
"""

from importlib.util import find_spec

if missing := [name for name in ("transformers", "accelerate") if not find_spec(name)]:
    raise ModuleNotFoundError(f"{__name__} needs {missing[0]}. Install ddpipe with its `transformers` extra.")

from ddpipe.integrations.transformers.trainer import Trainer

__all__ = ["Trainer"]
