"""Picks among scored trials. `auto`, searches, `best`, the reports and the nights differ only in their goals."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from orchestrator.choice.goal import Goal, Scored
from orchestrator.choice.paired import log_kl_ratio

MOST_GIVEN_UP = 1.25
"""A smaller file is not preferred if its KL is more than this many times the best. Few windows tell nothing apart."""

S = TypeVar("S", bound=Scored)


@dataclass(frozen=True)
class Pick(Generic[S]):
    """Trials in the order in which a goal prefers them."""

    within: list[S]
    """These meet the goal, and the first is the pick."""
    outside: list[S]
    """These miss it, and the first comes closest."""
    instead_of: S | None = None
    """The trial with the lowest KL, where the pick is a smaller one that cannot be told from it."""

    @property
    def ranked(self) -> list[S]:
        """All the trials, from the pick or else the closest."""
        return self.within + self.outside


def choose(scored: Iterable[S], goal: Goal) -> Pick[S]:
    """Orders the trials by the goal. Of two that are equal in size and score, the one given first stays ahead."""
    within: list[S] = []
    outside: list[S] = []
    for trial in sorted(scored, key=lambda trial: _rank(trial, goal)):
        (within if goal.meets(trial) else outside).append(trial)
    if within and goal.prefer_smaller and goal.max_loss is None:
        best = within[0]
        alike = (trial for trial in within if trial is best or _cannot_tell(trial, best))
        if (smallest := min(alike, key=lambda trial: trial.size_mb or 0)) is not best:
            return Pick([smallest, *(trial for trial in within if trial is not smallest)], outside, best)
    return Pick(within, outside)


def _rank(trial: Scored, goal: Goal) -> tuple[float, ...]:
    """Sorts those that meet the goal first, and the others by how close they come."""
    size = trial.size_mb or 0.0
    if trial.loss == math.inf or not goal.loads(trial):
        return 3, 0.0, 0.0
    if not goal.allows(trial):
        return 2, size, trial.loss
    if goal.max_loss is None:
        return 0, trial.loss, size
    if not goal.meets(trial):
        return 1, goal.upper_bound(trial), size
    return (0, *trial.work, trial.loss) if goal.fastest else (0, size, trial.loss)


def _cannot_tell(trial: Scored, best: Scored) -> bool:
    """Whether the paired test cannot tell it from the best. A size in memory never beats a file's."""
    if trial.has_file_size != best.has_file_size or trial.loss > MOST_GIVEN_UP * best.loss:
        return False
    gap = log_kl_ratio({"window_kl": trial.window_kl}, {"window_kl": best.window_kl})
    return gap is not None and gap.interval[0] <= 0 <= gap.interval[1]
