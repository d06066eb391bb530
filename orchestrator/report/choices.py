"""Every answer that the page's first screen can give. `best` makes each one here, and the page only looks it up."""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.choice.goal import Goal
from orchestrator.query.best import Answer, pick, recommend
from orchestrator.query.labels import rounded_up
from orchestrator.query.rankings import Ranking, stored_bits
from orchestrator.query.runtimes import EXPORT_FORMATS, loaded_by
from orchestrator.store.reader import Row
from quant.errors import InputError


@dataclass(frozen=True)
class Limit:
    """One of the limits of `best`. Its figures are signed like a loss, so a greater limit admits more trials."""

    name: str
    """The field of a goal."""
    unit: str
    figure: Callable[[Row], float]
    traded: Callable[[Row], float]
    """What a looser limit brings down: the loss under a limit on size, and the size under one on quality."""
    sign: int = 1

    @property
    def option(self) -> str:
        return self.name.replace("_", "-")


@dataclass(frozen=True)
class Step:
    """The answer for every value of a limit from `least` up to that of the next step."""

    limit: Limit
    least: float
    pick: Answer
    offer: float
    """A short number within the step, as a user would type it."""

    @property
    def reason(self) -> tuple[str, str]:
        """The pick's reason before and after the limit, which the page fills in."""
        before, _, after = self.pick.reason.partition(f"{getattr(self.pick.goal, self.limit.name):.12g}")
        return before, after


@dataclass(frozen=True)
class Choices:
    """The answers for one runtime, or for any if `runtime` is None."""

    runtime: str | None
    recommended: Answer | None = None
    unlimited: Answer | None = None
    steps: list[Step] = field(default_factory=list)
    """Those of each limit, from the tightest."""
    refusal: str | None = None
    """Why there is no answer, where the runtime loads none of the trials."""

    @property
    def picks(self) -> list[Answer]:
        return list(filter(None, [self.recommended, self.unlimited, *(step.pick for step in self.steps)]))

    def next_after(self, step: Step) -> Step | None:
        """The first step above this one whose pick gains by it."""
        traded = step.limit.traded
        looser = (other for other in self.steps if other.limit is step.limit and other.least > step.least)
        return next((other for other in looser if traded(other.pick.row) < traded(step.pick.row)), None)


def limits_of(ranking: Ranking) -> list[Limit]:
    metric = ranking.metric
    return [
        Limit("max_size_mb", "MB", ranking.size, metric.loss),
        Limit("max_bits", "bits", stored_bits, metric.loss),
        Limit(metric.limit, metric.label, metric.loss, ranking.size, metric.sign),
    ]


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
    steps = [
        step
        for limit in limits_of(ranking)
        for step in sorted(_steps(loaded.rows, ranking, goal, limit), key=lambda step: step.least)
    ]
    return Choices(runtime, recommend(ranking, goal.runtime), pick(ranking, goal), steps)


def _steps(rows: list[Row], ranking: Ranking, goal: Goal, limit: Limit) -> Iterator[Step]:
    """Tightens the limit. An answer holds until it shuts out the pick, or the trial that the pick stands in for."""
    most, tightest = (sys.float_info.max, 0.0) if limit.sign > 0 else (0.0, -math.inf)
    while most >= max(tightest, min(map(limit.figure, rows))):
        asked: dict[str, Any] = {limit.name: abs(most)}
        widest = pick(ranking, replace(goal, **asked))
        least = max(tightest, *(limit.figure(row) for row in (widest.row, widest.instead_of) if row))
        yield from _divided(widest, limit, least, most)
        most = math.nextafter(least, -math.inf)


def _divided(widest: Answer, limit: Limit, least: float, most: float) -> Iterator[Step]:
    """Divides one pick's range wherever it admits another trial that is too close to call."""
    close = map(limit.figure, [*widest.tied, *widest.undecided, *widest.within_noise])
    starts = sorted({least, *(figure for figure in close if figure > least)})
    ends = [*(math.nextafter(start, -math.inf) for start in starts[1:]), most]

    def within(rows: list[Row], bound: float) -> list[Row]:
        return [row for row in rows if limit.figure(row) <= bound]

    for low, high in zip(starts, ends, strict=True):
        narrowed = replace(
            widest,
            tied=within(widest.tied, low),
            undecided=within(widest.undecided, low),
            within_noise=within(widest.within_noise, low),
        )
        yield Step(limit, low, narrowed, abs(_short(low, high)))


def _short(low: float, high: float) -> float:
    """Rounds `low` up to as few digits as stay within `high`, and at least four.

    >>> _short(105.00004, 120), _short(92.1, 120), _short(105.00004, 105.05)
    (105.1, 92.1, 105.01)
    """
    return next(value for digits in range(4, 18) if (value := rounded_up(low, digits)) <= high)
