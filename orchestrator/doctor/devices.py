"""Takes every GPU through the checks of `quant.checkup`, each on a worker of its own."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.cluster.cluster import Cluster
from orchestrator.dispatch.causes import death_outcome, last_words
from orchestrator.dispatch.interrupts import Interrupts
from orchestrator.dispatch.pool import Member, Pool
from orchestrator.doctor.findings import Finding, Report
from orchestrator.planning.machine import Node
from orchestrator.tasks import Outcome
from orchestrator.text import count, duration
from quant.errors import DeviceError

FIRST = "device"
"""This check opens the device, and names the checks that apply to it."""
_POLL_SECONDS = 0.25
_PLACING_SECONDS = 60.0
_LEAST_START_SECONDS = 180.0


class Course:
    """The checks that one device has yet to take."""

    def __init__(self, title: str, report: Report, say: Callable[[str], None]) -> None:
        self.title, self._report, self._say = title, report, say
        self.left = [FIRST]

    def record(self, outcome: Outcome) -> None:
        """Ends the current check. After a hang, each further check would only wait as long again."""
        check = self.left.pop(0)
        if outcome.fault:
            finding = Finding(check, "failed", str(outcome.error), outcome.log)
        else:
            finding = Finding(check, outcome.value.status, outcome.value.detail)
            self.left += outcome.value.following
        self._report.add(self.title, finding)
        self._say(f"{self.title}: {check}: {finding.status} ({duration(outcome.seconds or 0)})")
        if outcome.fault == "timeout":
            self.abandon("the device may be hung")

    def abandon(self, cause: str) -> None:
        self._report.add(self.title, *(Finding(check, "unchecked", cause) for check in self.left))
        self.left = []


@dataclass
class _Seat:
    """A place for one worker on a node. Ray chooses its GPU, which is known once the worker has started."""

    node: Node
    member: Member
    since: float
    course: Course | None = None


class Rounds:
    """Holds a worker on every GPU until all are done, so that one which replaces another gets the same GPU."""

    def __init__(self, cluster: Cluster, timeout: float, report: Report, say: Callable[[str], None]) -> None:
        self._cluster, self._timeout, self._report, self._say = cluster, timeout, report, say
        self._pool = Pool(cluster, None, False, None, lambda _: None)
        self._courses: dict[str, dict[str | None, Course]] = defaultdict(dict)
        self._seats: list[_Seat] = []

    def run(self, interrupts: Interrupts) -> None:
        """Without GPUs, one worker on each node checks its CPU."""
        nodes = self._cluster.usable(self._cluster.nodes())
        try:
            with interrupts.held():
                for node in nodes:
                    for _ in range(self._devices(node)):
                        self._seat(node)
                while any(self._waits_for(seat) for seat in self._seats):
                    interrupts.check()
                    self._step()
        finally:
            for member in list(self._pool.members):
                self._pool.release(member)
        for node in nodes:
            courses = self._courses[node.name].values()
            for course in courses:
                course.abandon("no new worker started on it")
            if missing := self._devices(node) - len(courses):
                cause = "no worker started there; other jobs may hold the node"
                noun = "GPU" if self._cluster.request.gpus else "CPU"
                self._report.add(node.name, Finding(count(missing, noun), "unchecked", cause))

    def _devices(self, node: Node) -> int:
        return self._cluster.workers_on(node) if self._cluster.request.gpus else 1

    def _seat(self, node: Node) -> None:
        self._seats.append(_Seat(node, self._pool.add(node), time.monotonic()))

    def _waits_for(self, seat: _Seat) -> bool:
        if seat.member.state == "ready":
            return seat.member.awaited is not None
        courses = self._courses[seat.node.name].values()
        wanted = len(courses) < self._devices(seat.node) or any(course.left for course in courses)
        unplaced = seat.member.state == "pending" and not self._cluster.local
        patience = _PLACING_SECONDS if unplaced else float("inf")
        return wanted and time.monotonic() - seat.since < patience

    def _limit(self, seat: _Seat) -> float:
        return self._timeout if seat.course else max(self._timeout, _LEAST_START_SECONDS)

    def _step(self) -> None:
        import ray

        busy = [seat for seat in self._seats if seat.member.awaited is not None]
        awaited = [seat.member.awaited for seat in busy]
        ready = ray.wait(awaited, num_returns=len(awaited), timeout=_POLL_SECONDS)[0]
        for seat in busy:
            member = seat.member
            if member.awaited not in ready:
                placed = member.state != "pending" or self._cluster.local
                if placed and time.monotonic() - seat.since > self._limit(seat):
                    self._hung(seat)
            elif member.info is None:
                self._advance(seat)
            else:
                try:
                    outcome = ray.get(member.awaited)
                except ray.exceptions.RayError as error:
                    outcome = death_outcome(error, member.info)
                self._conclude(seat, outcome)

    def _advance(self, seat: _Seat) -> None:
        member, seat.since = seat.member, time.monotonic()
        with contextlib.suppress(DeviceError):  # that workers keep dying; the member has the cause
            self._pool.advance(member)
        if member.failure or member not in self._pool.members:
            self._unseat(seat, member.failure or "its node was lost")
        elif member.info:
            courses, gpu = self._courses[seat.node.name], member.info.gpu_id
            title = f"{seat.node.name}, {'CPU' if gpu is None else f'GPU {gpu}'}"
            seat.course = courses.setdefault(gpu, Course(title, self._report, self._say))
            self._ask(seat)

    def _unseat(self, seat: _Seat, cause: str) -> None:
        """Gives up a worker that did not start. It keeps its GPU, so that no other is handed that."""
        self._seats.remove(seat)
        self._report.add(seat.node.name, Finding("worker", "failed", cause))

    def _hung(self, seat: _Seat) -> None:
        cause = f"no answer in {duration(self._limit(seat))} (--timeout)"
        if info := seat.member.info:
            self._conclude(seat, Outcome(fault="timeout", error=cause, log=last_words(info)))
        else:
            self._unseat(seat, f"it did not start: {cause}")

    def _ask(self, seat: _Seat) -> None:
        assert seat.course is not None
        seat.since, left = time.monotonic(), seat.course.left
        seat.member.awaited = seat.member.actor.ask.remote("check", left[0]) if left else None

    def _conclude(self, seat: _Seat, outcome: Outcome) -> None:
        assert seat.course is not None
        outcome.seconds = time.monotonic() - seat.since
        seat.course.record(outcome)
        # After a CUDA error, every later call in that process may fail.
        if outcome.fault in ("crash", "timeout", "memory") or "cuda" in (outcome.error or "").lower():
            self._pool.release(seat.member)
            self._seats.remove(seat)
            self._seat(seat.node)
        else:
            self._ask(seat)
