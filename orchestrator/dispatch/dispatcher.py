"""Runs tasks on Ray. The driver owns timeouts and retries, so that each task ends exactly once."""

import contextlib
import functools
import time
from collections import Counter
from typing import Any

import ray

from orchestrator.cluster.cluster import Cluster
from orchestrator.dispatch.base import PROGRESS_SECONDS, Attempt, Observer, Runner
from orchestrator.dispatch.board import Seat, start_board
from orchestrator.dispatch.causes import death_outcome
from orchestrator.dispatch.helpers import Helpers
from orchestrator.dispatch.interrupts import Interrupts
from orchestrator.dispatch.pool import PROGRESS_GROUP, Member, Pool
from orchestrator.tasks import Hardware, Outcome, Task
from orchestrator.text import count, describe_progress, duration
from quant.config.hardware import library_versions
from quant.config.trial import digest

_POLL_SECONDS = 0.25
_CHECK_SECONDS = 900.0  # a check imports a model's code and tokenizes, however short the trials are


class Dispatcher(Runner):
    """Hands the next task to whichever worker is free. Each task is one Ray task on one actor."""

    def __init__(self, cluster: Cluster, interrupts: Interrupts, observer: Observer) -> None:
        super().__init__(cluster, interrupts, observer)
        self._resources, options = cluster.plan.spec.resources, cluster.options
        self._pool = Pool(cluster, options.workers, options.wait, self._resources.wait_timeout, observer.note)
        self._corpus = functools.cache(lambda dataset: ray.put(cluster.plan.corpora[dataset]))
        self._unreachable: dict[Any, Outcome] = {}
        self._versions = library_versions()
        self._helpers = Helpers(self.running, self._resources.retries)
        self._board: Any = None

    def drain(self) -> None:
        with self._interrupts.held():
            if self.crew and self._board is None:
                self._board = start_board()
            while self.queue or self.running:
                self._interrupts.check()
                barred = self._hand_out()
                self._pool.resize(max(self.crew, len(self.queue) + len(self.running) + self.expected), barred)
                self._give_up_unreachable()
                if self.queue:
                    self._pool.watch()
                self._ask_progress()
                self._observer.tick(self)
                self._collect()
                self._end_overdue()
            self._dismiss()
            self._observer.tick(self)

    def helpers_of(self, attempt: Attempt) -> list[Attempt]:
        return self._helpers.of(attempt)

    def resend_corpora(self) -> None:
        self._corpus.cache_clear()
        for member in self._pool.members:
            member.dataset = None

    def close(self) -> None:
        for member in list(self._pool.members):
            self._pool.release(member)
        if self._board is not None:
            ray.kill(self._board)

    def _hand_out(self) -> int:
        """Gives each idle worker a task, and returns how many workers can take none of the remaining tasks."""
        members = self._pool.members
        idle = [member for member in members if member.state == "ready" and member.awaited is None]
        workers = min(len(members), self._pool.capacity)
        unused = []
        # Workers with a model in hand choose first, so that a cold one takes nothing that they are warm for.
        for member in sorted(idle, key=lambda member: member.dataset is None):
            assert member.info is not None
            if attempt := self._next(member.info, workers):
                self._send(member, attempt)
            else:
                unused.append(member)
        self._dismiss()
        if self.crew and not self.queue:
            unused = [member for member in unused if not self._help(member)]
        self._mark_shared()
        if self.queue:
            return len(unused)  # they keep their places, so that new workers land on other nodes
        for member in unused[max(self.expected, self.crew - len(members) + len(unused)) :]:
            self._retire(member)
        return 0

    def _help(self, member: Member) -> bool:
        assert member.info is not None
        if len(self.running) + len(self._helpers.attempts) >= self.crew:
            return False
        if attempt := self._helpers.assign(member.info, self.queue.barred):
            self._send(member, attempt)
        return attempt is not None

    def _dismiss(self) -> None:
        leaving = self._helpers.dismiss(len(self.queue))
        for member in self._pool.members:
            if member.info in leaving:
                seat = self._helpers.attempts[member.info].seat
                member.actor.dismiss.options(concurrency_group=PROGRESS_GROUP).remote(seat)

    def _send(self, member: Member, attempt: Attempt) -> None:
        task = attempt.task
        dataset = task.trial.dataset.name
        corpus = None if member.dataset == dataset else self._corpus(dataset)
        member.dataset, member.question, member.asked = dataset, None, attempt.started
        call, seat = "help" if attempt.lead and task.call == "run" else task.call, None
        if self._board is not None:
            seat = Seat(self._board, attempt.seat, digest(task.model) + digest(repr(attempt.worker.kind)))
        member.awaited = member.actor.perform.remote(
            call, task.trial, self._arguments(attempt), corpus, seat=seat
        )

    def _ask_progress(self) -> None:
        """Takes the answers that have come and asks again, without ever waiting for a worker."""
        now = time.monotonic()
        busy = [(m, self.running[m.info]) for m in self._pool.members if m.info in self.running]
        questions = [member.question for member, _ in busy if member.question is not None]
        answered = set(ray.wait(questions, num_returns=len(questions), timeout=0)[0] if questions else ())
        for member, attempt in busy:
            if member.question in answered:
                with contextlib.suppress(ray.exceptions.RayError):  # the task's own outcome reports a death
                    attempt.progress = ray.get(member.question)
                member.question = None
            if member.question is None and now - member.asked > PROGRESS_SECONDS:
                member.question = member.actor.progress.options(concurrency_group=PROGRESS_GROUP).remote()
                member.asked = now

    def _mark_shared(self) -> None:
        request = self._cluster.request
        hosts = Counter(worker.host for worker in (*self.running, *self._helpers.attempts))
        for worker, attempt in self.running.items():
            attempt.shared |= 0 < request.gpus < 1 or (request.device == "cpu" and hosts[worker.host] > 1)

    def _collect(self) -> None:
        awaited = {member.awaited: member for member in self._pool.members if member.awaited is not None}
        if not awaited:
            time.sleep(_POLL_SECONDS if self.queue else 0)
            return
        ready, rest = ray.wait(list(awaited), timeout=_POLL_SECONDS)
        if ready and rest:
            ready += ray.wait(rest, num_returns=len(rest), timeout=0)[0]
        for member in map(awaited.__getitem__, ready):
            if member.state == "ready":
                self._receive(member)
                continue
            self._pool.advance(member)
            if member.info:
                self._welcome(member)

    def _welcome(self, member: Member) -> None:
        assert member.info is not None
        self.workers.add(member.info)
        hardware = member.info.hardware
        if hardware != (own := Hardware(hardware.device_name, **self._versions)):
            self._observer.note(
                f"{member.info.node} has {hardware.libraries}, and the driver {own.libraries}; "
                "each row records the versions that measured it"
            )

    def _receive(self, member: Member) -> None:
        assert member.info is not None
        try:
            outcome = ray.get(member.awaited)
        except ray.exceptions.RayError as error:
            if self._interrupts.requested:
                return  # a signal to the whole process group ends workers too; the trial is not at fault
            outcome = death_outcome(error, member.info)
        self._conclude(member, outcome)

    def _end_overdue(self) -> None:
        now = time.monotonic()
        for member in list(self._pool.members):
            if member.info and (
                attempt := self.running.get(member.info) or self._helpers.attempts.get(member.info)
            ):
                limit = max(self._resources.timeout, _CHECK_SECONDS if attempt.task.call == "check" else 0)
                if now - attempt.started > limit:
                    error = f"timed out after {duration(limit)} (resources.timeout)"
                    error += (
                        f", in the phase {describe_progress(*attempt.progress)}" if attempt.progress else ""
                    )
                    self._conclude(member, Outcome(fault="timeout", error=error))

    def _conclude(self, member: Member, outcome: Outcome) -> None:
        assert member.info is not None
        now, member.awaited = time.monotonic(), None
        if helped := member.info in self._helpers.attempts:
            attempt = self._helpers.end(member.info, outcome.fault not in (None, "unwanted"), now)
        else:
            attempt = self.running.pop(member.info)
            outcome.helped_seconds = self.worker_seconds(attempt, now) - (now - attempt.started)
        task, outcome.worker, outcome.shared = attempt.task, member.info, attempt.shared
        if outcome.seconds is None:
            outcome.seconds = now - attempt.started
        # After a CUDA error, every later call in that process may fail.
        poisoned = (
            self._cluster.device == "cuda" and "cuda" in (outcome.error or "").lower() and _failed(outcome)
        )
        if outcome.fault in ("crash", "timeout", "memory") or poisoned:
            self._retire(member)
        finished = None if self._board is None else self._board.leave.remote(attempt.seat)
        if helped:
            self._observer.helped(task, outcome)
        elif outcome.fault == "node":
            self._bar(task, outcome)
        else:
            task.resumed += outcome.fault == "crash" and finished is not None and ray.get(finished) > 0
            self._settle(attempt, outcome)

    def _settle(self, attempt: Attempt, outcome: Outcome) -> None:
        """Ends the task, or lets it run again."""
        task = attempt.task
        again = (
            outcome.fault in ("crash", "memory") and task.attempts - task.resumed <= self._resources.retries
        )
        if attempt.siblings and outcome.fault in ("crash", "memory", "timeout"):
            # Fitting the siblings may have been the cause, so the trial has not had its own chance yet.
            again = True
            for each in (task, *attempt.siblings):
                each.fit_key = None
        self._observer.attempted(task, outcome, again)
        if again:
            task.fit_key = task.follows = None
            if self._helpers.take_over(attempt):
                task.attempts += 1
            else:
                self.submit([task], urgent=True)
            return
        if outcome.fault in ("crash", "memory"):
            outcome.error = f"{outcome.error} ({count(task.attempts, 'attempt')})"
            if outcome.value:
                outcome.value.error = outcome.error
        task.done(task, outcome)
        if self._board is not None and not self._has_work_on(task.model):
            self._board.clear.remote(digest(task.model))

    def _has_work_on(self, model: tuple[str, str]) -> bool:
        return self.queue.holds(model) or any(each.task.model == model for each in self.running.values())

    def _retire(self, member: Member) -> None:
        assert member.info is not None
        self.queue.forget(member.info)
        self.workers.discard(member.info)
        self._pool.release(member)

    def _bar(self, task: Task, outcome: Outcome) -> None:
        assert outcome.worker is not None
        outcome.error = f"{outcome.worker.node} cannot get {task.trial.model.name}: {outcome.error}"
        self._observer.note(outcome.error)
        self._unreachable[task.model] = outcome
        self.queue.bar(task.model, outcome.worker.node)
        task.attempts -= 1
        task.follows = None
        self.submit([task], urgent=True)

    def _give_up_unreachable(self) -> None:
        """Ends the tasks of a model that none of this run's nodes can get."""
        if not self._unreachable:
            return
        members = self._pool.members
        placed = sum(member.state in ("ready", "broken") for member in members)
        if placed < min(len(members), self._pool.capacity):
            nodes = {node.name for node in self._pool.nodes}  # a worker may yet start on any of these
        else:
            nodes = {worker.node for worker in self.workers}
        for model, outcome in self._unreachable.items():
            if nodes and nodes <= self.queue.barred[model]:
                for task in self.queue.drain(model):
                    self._observer.attempted(task, outcome, again=False)
                    task.done(task, outcome)


def _failed(outcome: Outcome) -> bool:
    return outcome.fault is not None or outcome.value.status == "failed"
