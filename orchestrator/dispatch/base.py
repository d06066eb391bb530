"""What the two ways of running tasks, on Ray and in this process, have in common."""

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from orchestrator.cluster.cluster import Cluster
from orchestrator.dispatch.interrupts import Interrupts
from orchestrator.dispatch.queue import TaskQueue
from orchestrator.tasks import Outcome, Task, WorkerInfo
from quant.config.measurement import Progress

PROGRESS_SECONDS = 1.0
"""A worker is asked for its progress at this interval, and so never during a shorter task."""


@dataclass(eq=False)
class Attempt:
    """A task on a worker."""

    task: Task
    worker: WorkerInfo
    siblings: list[Task]
    shared: bool = False
    started: float = field(default_factory=lambda: time.monotonic())
    progress: Progress | None = None
    seat: int = field(default_factory=itertools.count().__next__)
    """Tells its claims on the board from those of other attempts."""
    lead: "Attempt | None" = None
    """The attempt that this one helps."""
    helped_by: set[WorkerInfo] = field(default_factory=set)
    """These workers have done all that they could for it."""
    lost_helpers: int = 0
    helped_seconds: float = 0.0
    """Of the helpers that have left."""


class Observer(Protocol):
    """Follows the tasks of a runner. Only one thread calls it at a time."""

    def note(self, text: str) -> None:
        """Passes on something that the user should know."""

    def attempted(self, task: Task, outcome: Outcome, again: bool) -> None:
        """Is called when an attempt has ended. `again` says whether another will follow."""

    def helped(self, task: Task, outcome: Outcome) -> None:
        """Is called when a helper has left a task, which goes on without it."""

    def tick(self, runner: "Runner") -> None:
        """Is called while the workers are busy, when writing to disk delays none of them."""


class Runner(ABC):
    """Runs tasks until none are left."""

    def __init__(self, cluster: Cluster, interrupts: Interrupts, observer: Observer) -> None:
        self._cluster, self._interrupts, self._observer = cluster, interrupts, observer
        self.queue = TaskQueue()
        self.running: dict[WorkerInfo, Attempt] = {}
        self.expected = 0
        """Tasks that will be submitted later: workers are started and kept for them too."""
        self.expected_cost = 0.0
        self.workers: set[WorkerInfo] = set()
        self.crew = 0
        """So many workers are kept however few the tasks are, and those without one help the others."""

    def submit(self, tasks: Iterable[Task], urgent: bool = False) -> None:
        """Queues tasks, whose `done` callbacks may submit more."""
        self.queue.add(tasks, urgent)

    @abstractmethod
    def drain(self) -> None:
        """Returns when every submitted task is done. Raises KeyboardInterrupt on a signal."""

    def helpers_of(self, attempt: Attempt) -> list[Attempt]:
        """The attempts of the workers that help with it now."""
        return []

    def worker_seconds(self, attempt: Attempt, now: float) -> float:
        """What it has taken so far, with its helpers' time."""
        return attempt.helped_seconds + sum(
            now - each.started for each in (attempt, *self.helpers_of(attempt))
        )

    def resend_corpora(self) -> None:  # noqa: B027
        """Says that the plan's corpora have changed, so that no worker goes on with an older copy."""

    @abstractmethod
    def close(self) -> None:
        """Ends the workers."""

    def _next(self, worker: WorkerInfo, workers: int) -> Attempt | None:
        while taken := self.queue.take(worker, workers):
            task, siblings = taken
            if task.wanted is None or task.wanted(task, worker):
                task.attempts += 1
                self.running[worker] = Attempt(task, worker, siblings)
                return self.running[worker]
            task.done(task, Outcome(fault="unwanted"))
            self.queue.forget(worker)  # its siblings were not announced to it
        return None

    @staticmethod
    def _arguments(attempt: Attempt) -> tuple[object, ...]:
        """Returns the task's own arguments, followed by the trials of its siblings."""
        return (*attempt.task.arguments, *(sibling.trial for sibling in attempt.siblings))
