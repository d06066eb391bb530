"""Quality against size: the Pareto front, and the bits that a method saves over `woq`."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from orchestrator.methods import UNIFORM, code_width
from orchestrator.query.rankings import KL, Ranking, stored_bits, width_of
from orchestrator.store.reader import Row


@dataclass(frozen=True)
class Saving:
    """How many more stored bits plain `woq` needs to be as good as one variant of a method."""

    method: str
    function: str | None
    params: str
    clip: float
    source: str | None
    """The imported file, where there is one."""
    by_width: dict[int, float]

    @property
    def bits(self) -> float:
        """The median over the widths that could be compared."""
        return statistics.median(self.by_width.values())


def pareto_front(ranking: Ranking) -> list[Row]:
    """The rows that no other beats in both size and quality, smallest first."""
    front: list[Row] = []
    for row in sorted(ranking.rows, key=ranking.size):  # stable, so the better of two equal sizes is first
        better = not front or ranking.metric.loss(row) < ranking.metric.loss(front[-1])
        if better and math.isfinite(ranking.size(row)):
            front.append(row)
    return front


def savings(ranking: Ranking) -> list[Saving]:
    """Each method's best variant, largest saving first. Nothing is extrapolated past `woq`'s own widths."""
    curve: list[Row] = []
    for row in sorted(filter(_is_plain_uniform, ranking.rows), key=stored_bits):
        if not curve or _level(ranking, row) < _level(ranking, curve[-1]):
            curve.append(row)
    if len(curve) < 2:
        return []
    levels = [_level(ranking, row) for row in reversed(curve)]
    widths = [stored_bits(row) for row in reversed(curve)]
    variants: dict[tuple[str, str | None, str, float, str | None], dict[int, float]] = defaultdict(dict)
    for row in ranking.rows:
        # Bits per weight compare only where the same weights were quantized.
        same_layers = math.isclose(row["quantized_fraction"] or 0, curve[0]["quantized_fraction"] or 0)
        if same_layers and not _is_plain_uniform(row) and levels[0] <= _level(ranking, row) <= levels[-1]:
            variant = (row["method"], row["function"], row["params"], row["clip"] or 0, row["imported_from"])
            needed = float(np.interp(_level(ranking, row), levels, widths))
            variants[variant][code_width(row) or width_of(row) or 0] = needed - stored_bits(row)
    found = [Saving(*variant, dict(sorted(by_width.items()))) for variant, by_width in variants.items()]
    best: dict[object, Saving] = {}
    for saving in sorted(found, key=lambda saving: -saving.bits):
        best.setdefault((saving.method, saving.function), saving)
    return list(best.values())


def _is_plain_uniform(row: Row) -> bool:
    return row["method"] == UNIFORM and row["params"] == "fixed" and not row["clip"]


def _level(ranking: Ranking, row: Row) -> float:
    """Returns the quality to interpolate on.

    For KL that is the logarithm, since KL falls about fourfold with each bit.
    """
    loss = ranking.metric.loss(row)
    return math.log(max(loss, 1e-30)) if ranking.metric is KL else loss
