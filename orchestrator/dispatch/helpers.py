"""Decides which running task an idle worker helps, and when it must stop."""

from collections import Counter
from collections.abc import Hashable, Mapping

from orchestrator.dispatch.base import Attempt
from orchestrator.tasks import WorkerInfo


class Helpers:
    """A helper runs another worker's task with it. A task in the queue always comes before that."""

    def __init__(self, running: dict[WorkerInfo, Attempt], retries: int) -> None:
        self._running, self._retries = running, retries
        self.attempts: dict[WorkerInfo, Attempt] = {}
        self.dismissed: set[WorkerInfo] = set()

    def assign(self, worker: WorkerInfo, barred: Mapping[Hashable, set[str]]) -> Attempt | None:
        """Picks the task with the fewest helpers, of those on like hardware that this worker is not through with."""
        helped = Counter(each.task for each in self._active().values())
        open_to_it = [
            lead
            for lead in self._running.values()
            if lead.task.divisible
            and lead.worker.kind == worker.kind
            and worker not in lead.helped_by
            and lead.lost_helpers <= self._retries
            and worker.node not in barred.get(lead.task.model, ())
        ]
        if lead := min(open_to_it, key=lambda each: (helped[each.task], each.started), default=None):
            self.attempts[worker] = Attempt(lead.task, worker, [], lead=lead)
            return self.attempts[worker]
        return None

    def dismiss(self, queued: int) -> list[WorkerInfo]:
        """Those that must leave now: the helpers of tasks that have ended, and one for each task in the queue."""
        active = self._active()
        leaving = [worker for worker, each in active.items() if not self._goes_on(each)]
        staying = [worker for worker in active if worker not in leaving]
        while staying and len(self.dismissed) + len(leaving) < queued:
            helped = Counter(active[worker].task for worker in staying)
            leaving.append(max(staying, key=lambda w: (helped[active[w].task], active[w].started)))
            staying.remove(leaving[-1])
        self.dismissed.update(leaving)
        return leaving

    def end(self, worker: WorkerInfo, lost: bool, now: float) -> Attempt:
        """Notes that a helper's call has returned, or that it was `lost` to a fault."""
        attempt = self.attempts.pop(worker)
        assert attempt.lead is not None
        if worker not in self.dismissed:
            attempt.lead.helped_by.add(worker)
        self.dismissed.discard(worker)
        attempt.lead.lost_helpers += lost
        attempt.lead.helped_seconds += now - attempt.started
        return attempt

    def take_over(self, lead: Attempt) -> bool:
        """Puts a helper in the place of a worker that has died, unless only that worker could give the task's value."""
        own = sorted(self.of(lead), key=lambda each: each.started)
        if not own or lead.task.call == "run":
            return False
        heir = self._running[own[0].worker] = self.attempts.pop(own[0].worker)
        for other in own[1:]:
            other.lead = heir
        heir.lead = None
        return True

    def of(self, lead: Attempt) -> list[Attempt]:
        """The attempts of a task's helpers."""
        return [each for each in self._active().values() if each.lead is lead]

    def _active(self) -> dict[WorkerInfo, Attempt]:
        return {worker: each for worker, each in self.attempts.items() if worker not in self.dismissed}

    def _goes_on(self, helper: Attempt) -> bool:
        return helper.lead is not None and self._running.get(helper.lead.worker) is helper.lead
