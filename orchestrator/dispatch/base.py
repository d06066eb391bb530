"""What the two ways of running tasks, on Ray and in this process, have in common."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from orchestrator.cluster.cluster import Cluster
from orchestrator.dispatch.interrupts import Interrupts
from orchestrator.dispatch.queue import TaskQueue
from orchestrator.planning.plan import Plan
from orchestrator.tasks import Outcome, Task, WorkerInfo
from quant.config.measurement import Progress

PROGRESS_SECONDS = 1.0
"""How often a worker is asked how far it is. A task that ends sooner is never asked."""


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
    """Is told what happens, by one thread at a time."""

    def note(self, text: str) -> None:
        """Something that the user should know."""

    def attempted(self, task: Task, outcome: Outcome, again: bool) -> None:
        """An attempt has ended, and is or is not followed by another."""

    def tick(self, runner: "Runner") -> None:
        """The workers are busy, so this is the time to write."""


class Runner(ABC):
    """Runs tasks until none are left."""

    def __init__(self, plan: Plan, cluster: Cluster, interrupts: Interrupts, observer: Observer) -> None:
        self._plan, self._cluster, self._interrupts, self._observer = plan, cluster, interrupts, observer
        self.queue = TaskQueue()
        self.running: dict[WorkerInfo, Attempt] = {}
        self.expected = 0
        """Tasks that will be submitted later: workers are started and kept for them too."""
        self.expected_cost = 0.0
        self.workers: set[WorkerInfo] = set()

    def submit(self, tasks: Iterable[Task], urgent: bool = False) -> None:
        """Queues tasks. Their `done` may submit more."""
        self.queue.add(tasks, urgent)

    @abstractmethod
    def drain(self) -> None:
        """Returns when every submitted task is done. Raises KeyboardInterrupt on a signal."""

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
        """The task's own, and then the trials of its siblings."""
        return (*attempt.task.arguments, *(sibling.trial for sibling in attempt.siblings))
