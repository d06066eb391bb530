"""Parses the name of a recipe, which is made of a start, a refinement and a training."""

from itertools import product
from typing import NamedTuple

from quant.errors import InputError, suggest


class Recipe(NamedTuple):
    """How the four numbers of each row's curve are fitted."""

    start: str
    """How the first reach is chosen: `search`, `ones`, `rnd` or `norm`."""
    refine: bool
    """Whether non-linear least squares follows the start."""
    decay: str | None
    """The training's learning rate schedule: `constant`, `lin` or `cos`. None means that there is no training."""

    @property
    def random(self) -> bool:
        """Whether the fit depends on the seed."""
        return self.start in ("rnd", "norm")


_STARTS = {"": "search", "ones_": "ones", "rnd_": "rnd", "norm_": "norm"}
_REFINEMENTS = {"naive": False, "nlr": True}
_TRAININGS = {"": None, "_t": "constant", "_t_lin": "lin", "_t_cos": "cos"}

RECIPES = {
    start + refinement + training: Recipe(_STARTS[start], _REFINEMENTS[refinement], _TRAININGS[training])
    for start, refinement, training in product(_STARTS, _REFINEMENTS, _TRAININGS)
}


def parse_recipe(label: str) -> Recipe:
    """Returns the recipe that a `params` label names.

    >>> parse_recipe("rnd_naive_t")
    Recipe(start='rnd', refine=False, decay='constant')
    """
    if label not in RECIPES:
        raise InputError(f"unknown recipe {label[:80]!r}; {suggest(label, RECIPES)}")
    return RECIPES[label]
