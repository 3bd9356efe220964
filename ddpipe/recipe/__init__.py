"""The recipe is the experiment; the site is the machine that it runs on."""

from ddpipe.recipe.files import load_recipe, override, parse_recipe
from ddpipe.recipe.recipe import Recipe
from ddpipe.recipe.site import Site

__all__ = ["Recipe", "Site", "load_recipe", "override", "parse_recipe"]
