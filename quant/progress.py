"""Tracks a running trial's phase, its progress and the seconds of each phase. This module does not import torch."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from quant.config.measurement import Pass, Phase, Progress
from quant.crew import leave_if_dismissed

T = TypeVar("T")


class Timeline:
    """Follows one call of the session. A phase's seconds leave out those of the phases inside it."""

    def __init__(self, synchronize: Callable[[], object] = lambda: None) -> None:
        self.seconds: dict[Phase, float] = defaultdict(float)
        self.progress: Progress | None = None
        self._synchronize, self._since = synchronize, time.perf_counter()

    def switch(self, progress: Progress | None) -> None:
        """Ends the current phase, once the device has done its work, and goes on with another."""
        self._synchronize()
        now = time.perf_counter()
        if self.progress is not None:
            self.seconds[self.progress.phase] += now - self._since
        self.progress, self._since = progress, now


_current: ContextVar[Timeline | None] = ContextVar("timeline", default=None)


@contextlib.contextmanager
def recording(timeline: Timeline) -> Iterator[None]:
    """Makes `phase` and `advance` report to this timeline. Elsewhere they do nothing."""
    token = _current.set(timeline)
    try:
        yield
    finally:
        _current.reset(token)


@contextlib.contextmanager
def phase(name: Phase, done: int = 0, total: int = 0, detail: Pass | None = None) -> Iterator[None]:
    """Counts the work inside as this phase's, and then returns to the phase around it."""
    if (timeline := _current.get()) is None:
        yield
        return
    outer = timeline.progress
    timeline.switch(Progress(name, done, total, detail))
    yield
    timeline.switch(outer)


def advance(done: int, total: int) -> None:
    """Reports how much of the current phase is done. A helper that was dismissed leaves here."""
    leave_if_dismissed()
    if (timeline := _current.get()) is not None and timeline.progress is not None:
        timeline.progress = timeline.progress._replace(done=done, total=total)


def begin_pass(detail: Pass) -> None:
    """Names what the current phase does from here on, and counts its steps afresh."""
    if (timeline := _current.get()) is not None and timeline.progress is not None:
        timeline.progress = Progress(timeline.progress.phase, detail=detail)


def in_phase(name: Phase, items: Iterable[T], detail: Pass | None = None) -> Iterator[T]:
    """Counts the time to produce each item toward this phase, and the time to use it toward the caller's phase."""
    remaining, reached = iter(items), Progress(name, detail=detail)

    def following() -> T | None:
        nonlocal reached
        with phase(*reached):
            item = next(remaining, None)
            if (timeline := _current.get()) is not None:
                reached = timeline.progress or reached
            return item

    return iter(following, None)
