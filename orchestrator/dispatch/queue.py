"""Which job a free worker gets. No step looks at every queued job."""

import math
from collections import Counter, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from orchestrator.tasks import Job, WorkerInfo

# As many as a session fits together: the whole pool of functions.
MAX_BATCH = 19


@dataclass
class _Line:
    """The unclaimed jobs of one model."""

    jobs: deque[Job] = field(default_factory=deque)
    cost: float = 0.0
    batches: Counter[Hashable] = field(default_factory=Counter)


class JobQueue:
    """Keeps a worker on the model that it holds, starts long jobs first, and leaves no worker idle."""

    def __init__(self) -> None:
        self._lines: dict[Hashable, _Line] = {}
        self._claims: dict[WorkerInfo, deque[Job]] = {}
        self._holds: dict[WorkerInfo, Hashable] = {}
        self._holders: Counter[Hashable] = Counter()
        self._barred: dict[Hashable, set[str]] = {}
        self._size = 0
        self.cost = 0.0

    def __len__(self) -> int:
        return self._size

    def add(self, jobs: Iterable[Job], urgent: bool = False) -> None:
        """Queues jobs, the longest first, with each batch together. Urgent ones go before all others."""
        jobs = list(jobs)
        longest: dict[Hashable, float] = {}
        for job in jobs:
            longest[job.model, job.batch] = max(job.cost, longest.get((job.model, job.batch), 0))
        place = {key: index for index, key in enumerate(longest)}

        def order(job: Job) -> tuple[float, int, float]:
            key = job.model, job.batch
            return (-job.cost, -1, 0) if job.batch is None else (-longest[key], place[key], -job.cost)

        for job in sorted(jobs, key=order, reverse=urgent):
            self._size += 1
            self.cost += job.cost
            if job.follows in self._holds:
                self._claims.setdefault(job.follows, deque()).append(job)
                continue
            line = self._lines.setdefault(job.model, _Line())
            (line.jobs.appendleft if urgent else line.jobs.append)(job)
            line.cost += job.cost
            line.batches[job.batch] += 1

    def take(self, worker: WorkerInfo, workers: int) -> tuple[Job, list[Job]] | None:
        """A job for this one of so many workers, and the jobs that it should fit together with that one."""
        siblings: list[Job] = []
        if claims := self._claims.get(worker):
            job = claims.popleft()
        elif (model := self._best_model(worker)) is not None:
            self._hold(worker, model)
            job, *siblings = self._take_batch(model, workers)
            self._claims[worker] = deque(siblings)
        elif claims := self._richest_claims(worker):
            # Half, so that they are still fitted together.
            job, *siblings = reversed([claims.pop() for _ in range(math.ceil(len(claims) / 2))])
            self._claims[worker] = deque(siblings)
        else:
            return None
        self._hold(worker, job.model)
        self._size -= 1
        self.cost -= job.cost
        return job, siblings

    def forget(self, worker: WorkerInfo) -> None:
        """Gives what a worker had claimed back to the others."""
        if worker in self._holds:
            self._holders[self._holds.pop(worker)] -= 1
        claims = self._claims.pop(worker, ())
        self._size -= len(claims)
        self.cost -= sum(job.cost for job in claims)
        self.add(claims, urgent=True)

    def bar(self, model: Hashable, node: str) -> None:
        """Keeps a model's jobs from a node that cannot get the model."""
        self._barred.setdefault(model, set()).add(node)
        for worker in [worker for worker in self._holds if worker.node == node]:
            self.forget(worker)

    def barred(self, model: Hashable) -> set[str]:
        """The nodes that cannot get this model."""
        return self._barred.get(model, set())

    def drain(self, model: Hashable) -> list[Job]:
        """Removes and returns the unclaimed jobs of a model."""
        line = self._lines.pop(model, _Line())
        self._size -= len(line.jobs)
        self.cost -= line.cost
        return list(line.jobs)

    def _hold(self, worker: WorkerInfo, model: Hashable) -> None:
        if worker in self._holds:
            self._holders[self._holds[worker]] -= 1
        self._holds[worker] = model
        self._holders[model] += 1

    def _best_model(self, worker: WorkerInfo) -> Hashable | None:
        held = self._holds.get(worker)
        if held in self._lines and worker.node not in self.barred(held):
            return held
        allowed = [model for model in self._lines if worker.node not in self.barred(model)]
        return max(allowed, key=lambda m: self._lines[m].cost / (self._holders[m] + 1), default=None)

    def _take_batch(self, model: Hashable, workers: int) -> list[Job]:
        line = self._lines[model]
        batch, size = line.jobs[0].batch, 1
        if batch is not None:
            # The workers that this model can expect, less those that have their share already.
            expected = round(workers * line.cost / (sum(other.cost for other in self._lines.values()) or 1))
            served = sum(1 for claims in self._claims.values() if claims and claims[0].model == model)
            sharing = max(1, max(expected, self._holders[model]) - served)
            size = min(MAX_BATCH, math.ceil(len(line.jobs) / sharing), line.batches[batch])
        taken = [line.jobs.popleft()]
        while len(taken) < size and line.jobs and line.jobs[0].batch == batch:
            taken.append(line.jobs.popleft())
        line.cost -= sum(job.cost for job in taken)
        line.batches[batch] -= len(taken)
        if not line.jobs:
            del self._lines[model]
        return taken

    def _richest_claims(self, worker: WorkerInfo) -> deque[Job] | None:
        allowed = [
            jobs for jobs in self._claims.values() if jobs and worker.node not in self.barred(jobs[-1].model)
        ]
        return max(allowed, key=len, default=None)
