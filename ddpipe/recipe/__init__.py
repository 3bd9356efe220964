"""Settings. A `Recipe` describes an experiment, and a `Site` describes the machine that it runs on."""

from ddpipe.recipe.files import load_recipe, override, parse_recipe
from ddpipe.recipe.recipe import Recipe
from ddpipe.recipe.site import Site

__all__ = ["Recipe", "Site", "load_recipe", "override", "parse_recipe"]
