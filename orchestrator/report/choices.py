"""Every answer that the page's first screen can give. `best` makes each one here, and the page only looks it up."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from decimal import ROUND_CEILING, Context

from orchestrator.choice.goal import Goal
from orchestrator.query.best import Answer, pick, recommend
from orchestrator.query.rankings import Ranking
from orchestrator.query.runtimes import EXPORT_FORMATS, loaded_by
from orchestrator.query.tradeoffs import pareto_front
from orchestrator.store.reader import Row
from quant.errors import InputError


@dataclass(frozen=True)
class Step:
    """The answer for every budget from `least_mb` up to that of the next step."""

    least_mb: float
    pick: Answer
    budget: float
    """A short number within the step, for the page to offer."""

    @property
    def reason(self) -> tuple[str, str]:
        """The pick's reason before and after the budget, which the page fills in."""
        before, _, after = self.pick.reason.partition(f"{self.pick.goal.max_size_mb:g}")
        return before, after


@dataclass(frozen=True)
class Choices:
    """The answers for one runtime, or for any if `runtime` is None."""

    runtime: str | None
    recommended: Answer | None = None
    unlimited: Answer | None = None
    steps: list[Step] = field(default_factory=list)
    refusal: str | None = None
    """Why there is no answer, where the runtime loads none of the trials."""

    @property
    def picks(self) -> list[Answer]:
        return list(filter(None, [self.recommended, self.unlimited, *(step.pick for step in self.steps)]))

    def next_after(self, step: Step) -> Step | None:
        """The first step above this one that has a better pick."""
        loss = step.pick.ranking.metric.loss
        larger = (other for other in self.steps if other.least_mb > step.least_mb)
        return next((other for other in larger if loss(other.pick.row) < loss(step.pick.row)), None)


def choices_of(ranking: Ranking) -> list[Choices]:
    """The answers for any runtime, and then for each. Imported rows do not say what loads them."""
    runtimes = [None] if ranking.imported else [None, *EXPORT_FORMATS]
    return [_choices(ranking, runtime) for runtime in runtimes]


def _choices(ranking: Ranking, runtime: str | None) -> Choices:
    try:
        loaded = loaded_by(ranking, runtime) if runtime else ranking
    except InputError as error:
        return Choices(runtime, refusal=str(error))
    goal = Goal(runtime or "")
    # A larger budget changes the pick only when it admits a better trial, which is one on the Pareto front.
    sizes = [ranking.size(row) for row in pareto_front(loaded)]
    steps = [
        step
        for least, most in _ranges(sizes, sys.float_info.max)
        for step in _steps(pick(ranking, replace(goal, max_size_mb=most)), least, most)
    ]
    return Choices(runtime, recommend(ranking, goal.runtime), pick(ranking, goal), steps)


def _steps(widest: Answer, least: float, most: float) -> Iterator[Step]:
    """Divides one pick's budgets wherever they admit another trial that is too close to call."""
    size = widest.ranking.size
    close = [*widest.tied, *widest.undecided, *widest.within_noise]

    def within(rows: list[Row], budget: float) -> list[Row]:
        return [row for row in rows if size(row) <= budget]

    for low, high in _ranges(sorted({least, *(size(row) for row in close if size(row) > least)}), most):
        narrowed = replace(
            widest,
            tied=within(widest.tied, low),
            undecided=within(widest.undecided, low),
            within_noise=within(widest.within_noise, low),
        )
        yield Step(low, narrowed, _short(low, high))


def _ranges(starts: list[float], end: float) -> Iterator[tuple[float, float]]:
    """Pairs each start with the last number before the next start, and the last start with `end`."""
    return zip(starts, [*(math.nextafter(start, 0) for start in starts[1:]), end], strict=False)


def _short(low: float, high: float) -> float:
    """Rounds `low` up to as few digits as stay within `high`, and at least four.

    >>> _short(105.00004, 120), _short(92.1, 120), _short(105.00004, 105.05)
    (105.1, 92.1, 105.01)
    """
    rounded = (float(Context(digits, ROUND_CEILING).create_decimal(repr(low))) for digits in range(4, 18))
    return next(value for value in rounded if value <= high)
