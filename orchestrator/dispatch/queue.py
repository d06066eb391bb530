"""Decides which task a free worker gets, without ever looking through all the unclaimed tasks."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from orchestrator.tasks import Task, WorkerInfo

# A session fits at most this many siblings together, which is the whole pool of functions.
MAX_SIBLINGS = 19


@dataclass
class _ModelQueue:
    """The unclaimed tasks of one model."""

    tasks: deque[Task] = field(default_factory=deque)
    cost: float = 0.0


class TaskQueue:
    """Keeps a worker on the model that it holds, starts long tasks first, and leaves no worker idle."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, _ModelQueue] = {}
        self._claims: dict[WorkerInfo, deque[Task]] = {}
        self._holds: dict[WorkerInfo, Hashable] = {}
        self.barred: dict[Hashable, set[str]] = defaultdict(set)
        """These nodes cannot get the model."""

    def __len__(self) -> int:
        return sum(len(queue.tasks) for queue in self._queues.values()) + sum(map(len, self._claims.values()))

    @property
    def cost(self) -> float:
        """The cost of all the tasks, claimed or not."""
        claimed = sum(task.cost for claims in self._claims.values() for task in claims)
        return claimed + sum(queue.cost for queue in self._queues.values())

    def holds(self, model: Hashable) -> bool:
        """Whether any task of the model is left, claimed or not."""
        return model in self._queues or any(
            task.model == model for own in self._claims.values() for task in own
        )

    def add(self, tasks: Iterable[Task], urgent: bool = False) -> None:
        """Queues tasks with the longest first and siblings together. Urgent tasks go before all others."""
        tasks = list(tasks)
        longest: dict[Hashable, float] = {}
        for task in tasks:
            longest[task.model, task.fit_key] = max(task.cost, longest.get((task.model, task.fit_key), 0))
        place = {key: index for index, key in enumerate(longest)}

        def order(task: Task) -> tuple[float, int, float]:
            key = task.model, task.fit_key
            return (-task.cost, -1, 0) if task.fit_key is None else (-longest[key], place[key], -task.cost)

        for task in sorted(tasks, key=order, reverse=urgent):
            if task.follows in self._holds:
                self._claims.setdefault(task.follows, deque()).append(task)
                continue
            queue = self._queues.setdefault(task.model, _ModelQueue())
            (queue.tasks.appendleft if urgent else queue.tasks.append)(task)
            queue.cost += task.cost

    def take(self, worker: WorkerInfo, workers: int) -> tuple[Task, list[Task]] | None:
        """Returns a task for the worker, and the siblings to fit with it. `workers` is how many share the queue."""
        siblings: list[Task] = []
        if claims := self._claims.get(worker):
            task = claims.popleft()
        elif (model := self._best_model(worker)) is not None:
            self._holds[worker] = model
            task, *siblings = self._take_siblings(model, workers)
            self._claims[worker] = deque(siblings)
        elif claims := self._richest_claims(worker):
            # Half, so that they are still fitted together.
            task, *siblings = reversed([claims.pop() for _ in range(math.ceil(len(claims) / 2))])
            self._claims[worker] = deque(siblings)
        else:
            return None
        self._holds[worker] = task.model
        return task, siblings

    def forget(self, worker: WorkerInfo) -> None:
        """Gives what a worker had claimed back to the others."""
        self._holds.pop(worker, None)
        self.add(self._claims.pop(worker, ()), urgent=True)

    def bar(self, model: Hashable, node: str) -> None:
        """Keeps a model's tasks from a node that cannot get the model."""
        self.barred[model].add(node)
        for worker in [worker for worker in self._holds if worker.node == node]:
            self.forget(worker)

    def drain(self, model: Hashable) -> list[Task]:
        """Removes and returns the unclaimed tasks of a model."""
        return list(self._queues.pop(model, _ModelQueue()).tasks)

    def _best_model(self, worker: WorkerInfo) -> Hashable | None:
        held = self._holds.get(worker)
        if held in self._queues and worker.node not in self.barred[held]:
            return held
        allowed = [model for model in self._queues if worker.node not in self.barred[model]]
        holders = Counter(self._holds.values())
        return max(allowed, key=lambda m: self._queues[m].cost / (holders[m] + 1), default=None)

    def _take_siblings(self, model: Hashable, workers: int) -> list[Task]:
        queue = self._queues[model]
        fit_key, size = queue.tasks[0].fit_key, 1
        if fit_key is not None:
            # The workers that this model can expect, less those that have their share already.
            expected = round(workers * queue.cost / (sum(other.cost for other in self._queues.values()) or 1))
            served = sum(1 for claims in self._claims.values() if claims and claims[0].model == model)
            sharing = max(1, max(expected, Counter(self._holds.values())[model]) - served)
            size = min(MAX_SIBLINGS, math.ceil(len(queue.tasks) / sharing))
        taken = [queue.tasks.popleft()]
        while len(taken) < size and queue.tasks and queue.tasks[0].fit_key == fit_key:
            taken.append(queue.tasks.popleft())
        queue.cost -= sum(task.cost for task in taken)
        if not queue.tasks:
            del self._queues[model]
        return taken

    def _richest_claims(self, worker: WorkerInfo) -> deque[Task] | None:
        allowed = [
            tasks
            for tasks in self._claims.values()
            if tasks and worker.node not in self.barred[tasks[-1].model]
        ]
        return max(allowed, key=len, default=None)
