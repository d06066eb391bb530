"""Which trials `auto` lets compete for a goal. Their sizes come from the model's shapes alone."""

import math
import pkgutil
from dataclasses import dataclass, replace

from orchestrator.choice.goal import Goal, OutOfReachError
from quant.config import MethodConfig
from quant.targets.menu import Entry, Menu, Shapes
from quant.targets.registry import RUNTIMES

_RUNGS_PER_BIT = 6  # KL falls fourfold with each bit, and so by a fifth with each rung


@dataclass(frozen=True)
class Candidates:
    """The entries of a search, and those of them that are scored in full for comparison."""

    goal: Goal
    """It has a limit, even if the user gave none, and one on bits has become one on the size."""
    entries: list[Entry]
    usual: Entry | None
    """The runtime's usual choice, unless it does not load that of this model."""
    usual_name: str
    trade_off: list[Entry]
    """Without a limit from the user, a smaller and a larger file show what other limits would give."""


def choose_candidates(skeleton: Shapes, goal: Goal, local: bool = False) -> Candidates:
    """Raises `OutOfReachError` if even the smallest file is too large. A `local` run has this machine's programs."""
    menu: Menu = pkgutil.resolve_name(RUNTIMES[goal.runtime].menu)(skeleton, goal.runtime, local)
    usual_bytes = menu.usual_bytes
    limited = _in_megabytes(goal, skeleton.parameters).or_size(_megabytes(usual_bytes))
    budget = math.inf if limited.max_size_mb is None else round(limited.max_size_mb * 1e6)
    if budget < menu.smallest_bytes:
        least_bits = math.ceil(8000 * _megabytes(menu.smallest_bytes) * 1e6 / skeleton.parameters) / 1000
        in_bits = "" if goal.max_bits is None else f", or {least_bits:g} bits for each weight"
        raise OutOfReachError(
            f"Nothing fits in {limited.max_size_mb:,.12g} MB. The closest is the smallest file that {goal.runtime} "
            f"loads of this model, which takes {_megabytes(menu.smallest_bytes):,.12g} MB{in_bits}."
        )
    one_bit = menu.weights // 8
    if goal.max_kl is None:
        entries = menu.within(int(budget))
    else:
        top = int(min(budget, menu.largest_bytes))
        sizes = [*range(menu.smallest_bytes, top, max(1000, one_bit // _RUNGS_PER_BIT)), top]
        entries = [menu.filling(size) for size in sizes]
    neighbours = (max(menu.smallest_bytes, usual_bytes - one_bit), usual_bytes + one_bit)
    trade_off = [] if goal.has_limit else [menu.filling(size) for size in neighbours if size != usual_bytes]
    everything = [*entries, *trade_off, *filter(None, [menu.usual])]
    distinct = {MethodConfig(**entry).model_dump_json(): entry for entry in everything}
    return Candidates(limited, list(distinct.values()), menu.usual, menu.usual_name, trade_off)


def _in_megabytes(goal: Goal, weights: int) -> Goal:
    """Turns a limit on the whole file's bits for each weight into one on its size, in whole kilobytes."""
    if goal.max_bits is None:
        return goal
    size_mb = math.floor(round(goal.max_bits * weights / 8) / 1000) / 1000
    return replace(goal, max_bits=None, max_size_mb=min(size_mb, goal.max_size_mb or math.inf))


def _megabytes(size: int) -> float:
    """Rounds up to a whole kilobyte."""
    return -(-size // 1000) / 1000
