"""What the two ways of running tasks, on Ray and in this process, have in common."""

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


@dataclass
class Attempt:
    """A task on a worker."""

    task: Task
    worker: WorkerInfo
    siblings: list[Task]
    shared: bool = False
    started: float = field(default_factory=time.monotonic)
    progress: Progress | None = None


class Observer(Protocol):
    """Follows the tasks of a runner. Only one thread calls it at a time."""

    def note(self, text: str) -> None:
        """Passes on something that the user should know."""

    def attempted(self, task: Task, outcome: Outcome, again: bool) -> None:
        """Is called when an attempt has ended. `again` says whether another will follow."""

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

    def submit(self, tasks: Iterable[Task], urgent: bool = False) -> None:
        """Queues tasks, whose `done` callbacks may submit more."""
        self.queue.add(tasks, urgent)

    @abstractmethod
    def drain(self) -> None:
        """Returns when every submitted task is done. Raises KeyboardInterrupt on a signal."""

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
