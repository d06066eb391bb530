"""Follows a run. It stores rows as they come, and keeps the log, the heartbeat and the display up to date."""

import statistics
import time

from orchestrator.dispatch.base import Runner
from orchestrator.redact import redact
from orchestrator.run.agenda import Agenda, about
from orchestrator.run.display import Display, RunProgress, SearchProgress
from orchestrator.run.recorder import Recorder
from orchestrator.store.run_log import Heartbeat, RunLog, RunningTask
from orchestrator.tasks import Outcome, Task, WorkerInfo
from orchestrator.text import count, describe, duration
from quant.config.measurement import Validation

_SHOW_SECONDS = 0.25
_BEAT_SECONDS = 2.0
_LINE_SECONDS = 60.0


class Monitor:
    """The observer of a run's tasks."""

    def __init__(self, log: RunLog, display: Display) -> None:
        self.log, self._display = log, display
        self.recorder: Recorder | None = None
        self.agenda = Agenda()
        self.notes: list[str] = []
        self.worker_seconds = 0.0
        """Of all attempts at all tasks."""
        self._ended: list[tuple[Task, str, bool]] = []
        self._spent = self._expected = 0.0
        self._shown = self._beaten = 0.0
        self._lines: dict[WorkerInfo, float] = {}
        """When the log last got a line about each worker's task."""
        self._busy = False
        self._workers = 1

    def say(self, text: str) -> None:
        """Sends a message to the user and to the log."""
        self.log.note(text)
        self._display.say(redact(text))

    def note(self, text: str) -> None:
        """Gives a warning, unless it has been given already."""
        if (text := redact(text)) not in self.notes:
            self.notes.append(text)
            self.log.note(text)
            self._display.say(f"warning: {text}", "yellow")

    def announce(self) -> None:
        """Says the plan, if the run has one."""
        if self.agenda.candidates:
            self.say(f"{self.agenda.announce()}; {about(self.agenda.progress({}, self._workers)[1])}")

    def attempted(self, task: Task, outcome: Outcome, again: bool) -> None:
        """Logs an attempt, and learns from it how long tasks take."""
        verdict = _verdict(task, outcome) + ("; it runs again" if again else "")
        self.log.attempt(task, outcome, verdict)
        self.worker_seconds += outcome.seconds or 0.0
        if again:
            self._display.say(f"{describe(task.trial)}: {verdict}", "yellow")
        elif task.call == "run":
            failed = outcome.value is None or outcome.value.status == "failed"
            self._ended.append((task, verdict, failed))
        elif self.agenda.stages:
            self._ended.append((task, verdict, bool(outcome.fault)))
        if task.call != "check" and outcome.fault is None and outcome.seconds:
            self._spent += outcome.seconds
            self._expected += task.cost

    def helped(self, task: Task, outcome: Outcome) -> None:
        """Logs a helper's part in a task."""
        assert outcome.worker is not None and outcome.seconds is not None
        self.worker_seconds += outcome.seconds
        failed = outcome.fault not in (None, "unwanted")
        text = f"{outcome.worker.node}, pid {outcome.worker.pid}, helped for {duration(outcome.seconds)}"
        self.log.note(f"{self._name(task)}: {text}" + f", and failed: {outcome.error}" * failed)
        if failed:
            self._display.say(
                redact(f"{self._name(task)}: goes on without a helper that failed: {outcome.error}"), "yellow"
            )

    def tick(self, runner: Runner) -> None:
        """Writes what has come in since the last call, starting with the rows."""
        assert self.recorder is not None
        self.recorder.flush()
        self.log.flush()
        now = time.monotonic()
        # Without Ray, the next tick comes only when the task that is about to start has run for a while.
        began = bool(runner.running) and not self._busy
        self._busy, self._workers = bool(runner.running), max(1, len(runner.workers))
        if not (self._ended or began) and now - self._shown < _SHOW_SECONDS:
            return
        progress = self._progress(runner, now)
        for ended, verdict, failed in self._ended:
            self._display.finished(f"{self._name(ended)}: {verdict}", progress, failed)
        self._ended.clear()
        for place, (worker, attempt) in enumerate(runner.running.items()):
            if now - max(attempt.started, self._lines.get(worker, 0.0)) > _LINE_SECONDS:
                self._display.still_running(progress, place)
                self._lines[worker] = now
        self._display.show(progress)
        self._shown = now
        if now - self._beaten > _BEAT_SECONDS:
            workers = len(runner.workers)
            self.log.beat(
                Heartbeat(seconds_left=progress.seconds_left, workers=workers, running=progress.running)
            )
            self._beaten = now

    def _name(self, task: Task) -> str:
        return self.agenda.name(task) if self.agenda.candidates else describe(task.trial)

    def _progress(self, runner: Runner, now: float) -> RunProgress:
        assert self.recorder is not None
        attempts = runner.running.values()
        running = [
            RunningTask(
                trial=describe(attempt.task.trial),
                call=attempt.task.call,
                node=attempt.worker.node,
                gpu_id=attempt.worker.gpu_id,
                pid=attempt.worker.pid,
                seconds=now - attempt.started,
                log=attempt.worker.stderr_path,
                **(attempt.progress._asdict() if attempt.progress else {}),
            )
            for attempt in attempts
        ]
        if self.agenda.candidates:
            search = SearchProgress(running=running)
            search.doing = [
                (
                    self._name(each.task),
                    _with(self.agenda.see(each.task, each.progress), len(runner.helpers_of(each))),
                )
                for each in attempts
            ]
            if self.agenda.stages:
                elapsed = {attempt.task: runner.worker_seconds(attempt, now) for attempt in attempts}
                search.stages, search.seconds_left = self.agenda.progress(elapsed, self._workers)
            return search
        left = None
        if self._expected and runner.workers:
            pace = self._spent / self._expected
            rests = [max(0.0, attempt.task.cost * pace - (now - attempt.started)) for attempt in attempts]
            queued = (runner.queue.cost + runner.expected_cost) * pace
            left = _time_left(queued, rests, len(runner.workers))
        counts = self.recorder.counts
        return RunProgress(self.recorder.planned, counts.total(), counts["failed"], left, running)


def _with(doing: str, helpers: int) -> str:
    return ", ".join(filter(None, [doing, f"with {count(helpers, 'helper')}" * (helpers > 0)]))


def _time_left(queued: float, rests: list[float], workers: int) -> float | None:
    """Estimates the time left from the seconds of the queued tasks and those left of each running task.

    It is None once the last tasks have taken longer than expected.

    >>> _time_left(100, [10, 30], 2), _time_left(0, [10, 30], 2), _time_left(1e-9, [0, 0], 2)
    (70.0, 30, None)
    """
    left = max([(queued + sum(rests)) / workers, *rests])
    return left if left >= 1 else None


def _verdict(task: Task, outcome: Outcome) -> str:
    took = f" ({duration(outcome.seconds)})" if outcome.seconds is not None else ""
    cause = (outcome.error or "").strip().partition("\n")[0][:300]
    if outcome.fault:
        return f"failed: {cause}"
    if task.call == "validate":
        return f"validation KL {statistics.fmean(Validation(*outcome.value).window_kl):.5g}{took}"
    if task.call != "run":
        return f"done{took}"
    found = outcome.value
    if found.status != "ok":
        return f"{found.status}: {cause}"
    figures = {"perplexity": found.perplexity, "KL": found.kl_divergence, "WER": found.wer}
    took += f". {' '.join(found.notes.split())}" if found.notes else ""
    return (
        ", ".join(["ok", *(f"{name} {value:.5g}" for name, value in figures.items() if value is not None)])
        + took
    )
