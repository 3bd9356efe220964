"""Packaged recipes: the demo and the paper's experiments."""

from ddpipe.recipes.demo import demo_recipe

__all__ = ["demo_recipe"]
