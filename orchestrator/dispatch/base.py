"""What the two ways of running jobs, on Ray and in this process, have in common."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from orchestrator.cluster.cluster import Site
from orchestrator.dispatch.interrupts import Interrupts
from orchestrator.dispatch.queue import JobQueue
from orchestrator.planning.plan import Plan
from orchestrator.tasks import Job, Outcome, WorkerInfo
from quant.config.measurement import Progress

PROGRESS_SECONDS = 1.0
"""How often a worker is asked how far it is. A job that ends sooner is never asked."""


@dataclass
class Attempt:
    """A job on a worker."""

    job: Job
    worker: WorkerInfo
    siblings: list[Job]
    shared: bool = False
    started: float = field(default_factory=time.monotonic)
    progress: Progress | None = None


class Observer(Protocol):
    """Is told what happens, by one thread at a time."""

    def note(self, text: str) -> None:
        """Something that the user should know."""

    def attempted(self, job: Job, outcome: Outcome, again: bool) -> None:
        """An attempt has ended, and is or is not followed by another."""

    def tick(self, runner: "Runner") -> None:
        """The workers are busy, so this is the time to write."""


class Runner(ABC):
    """Runs jobs until none are left."""

    def __init__(self, plan: Plan, site: Site, interrupts: Interrupts, observer: Observer) -> None:
        self._plan, self._site, self._interrupts, self._observer = plan, site, interrupts, observer
        self.queue = JobQueue()
        self.running: dict[WorkerInfo, Attempt] = {}
        self.expected = 0
        """Jobs that will be submitted later: workers are started and kept for them too."""
        self.expected_cost = 0.0
        self.workers: set[WorkerInfo] = set()

    def submit(self, jobs: Iterable[Job], urgent: bool = False) -> None:
        """Queues jobs. Their `done` may submit more."""
        self.queue.add(jobs, urgent)

    @abstractmethod
    def drain(self) -> None:
        """Returns when every submitted job is done. Raises KeyboardInterrupt on a signal."""

    @abstractmethod
    def close(self) -> None:
        """Ends the workers."""

    def _next(self, worker: WorkerInfo, workers: int) -> Attempt | None:
        while taken := self.queue.take(worker, workers):
            job, siblings = taken
            if job.wanted is None or job.wanted(job, worker):
                job.attempts += 1
                self.running[worker] = Attempt(job, worker, siblings)
                return self.running[worker]
            job.done(job, Outcome(fault="unwanted"))
            self.queue.forget(worker)  # its siblings were not announced to it
        return None

    @staticmethod
    def _arguments(attempt: Attempt) -> tuple[object, ...]:
        """The job's own, and then the trials of its siblings."""
        return (*attempt.job.arguments, *(sibling.trial for sibling in attempt.siblings))
