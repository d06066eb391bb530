"""Follows a run: stores its rows as they come, and keeps its log, its status and its display up to date."""

import time

from orchestrator.dispatch.base import Runner
from orchestrator.redact import redact
from orchestrator.run.display import Progress, Standing
from orchestrator.run.recorder import Ledger
from orchestrator.store.run_log import Activity, Busy, RunLog
from orchestrator.tasks import Job, Outcome, WorkerInfo
from orchestrator.text import describe, duration

_SHOW_SECONDS = 0.25
_BEAT_SECONDS = 2.0
_LINE_SECONDS = 60.0


class Monitor:
    """The observer of a run's jobs."""

    def __init__(self, log: RunLog, progress: Progress) -> None:
        self._log, self._progress = log, progress
        self.ledger: Ledger | None = None
        self.notes: list[str] = []
        self.worker_seconds = 0.0
        """Of all attempts at all jobs."""
        self._ended: list[tuple[str, bool]] = []
        self._spent = self._expected = 0.0
        self._shown = self._beaten = 0.0
        self._lines: dict[WorkerInfo, float] = {}
        """When the log last got a line about each worker's job."""
        self._busy = False

    def say(self, text: str) -> None:
        """Tells the user, and the log."""
        self._log.note(text)
        self._progress.say(redact(text))

    def note(self, text: str) -> None:
        """Warns, once."""
        if (text := redact(text)) not in self.notes:
            self.notes.append(text)
            self._log.note(text)
            self._progress.say(f"warning: {text}", "yellow")

    def attempted(self, job: Job, outcome: Outcome, again: bool) -> None:
        """Logs an attempt, and learns from it how long jobs take."""
        verdict = _verdict(job, outcome) + ("; it runs again" if again else "")
        self._log.attempt(job, outcome, verdict)
        self.worker_seconds += outcome.seconds or 0.0
        if again:
            self._progress.say(f"{describe(job.trial)}: {verdict}", "yellow")
        elif job.call == "run":
            failed = outcome.value is None or outcome.value.status == "failed"
            self._ended.append((f"{describe(job.trial)}: {verdict}", failed))
        if job.call != "check" and outcome.fault is None and outcome.seconds:
            self._spent += outcome.seconds
            self._expected += job.cost

    def tick(self, runner: Runner) -> None:
        """Writes what has come in since the last call. Rows go first."""
        assert self.ledger is not None
        self.ledger.flush()
        self._log.flush()
        now = time.monotonic()
        # Without Ray, the next tick comes only when the job that is about to start has run for a while.
        began = bool(runner.running) and not self._busy
        self._busy = bool(runner.running)
        if not (self._ended or began) and now - self._shown < _SHOW_SECONDS:
            return
        standing = self._standing(runner, now)
        for text, failed in self._ended:
            self._progress.finished(text, standing, failed)
        self._ended.clear()
        for (worker, attempt), job in zip(runner.running.items(), standing.running, strict=True):
            if now - max(attempt.started, self._lines.get(worker, 0.0)) > _LINE_SECONDS:
                self._progress.still_running(job)
                self._lines[worker] = now
        self._progress.show(standing)
        self._shown = now
        if now - self._beaten > _BEAT_SECONDS:
            workers = len(runner.workers)
            self._log.beat(
                Activity(seconds_left=standing.seconds_left, workers=workers, running=standing.running)
            )
            self._beaten = now

    def _standing(self, runner: Runner, now: float) -> Standing:
        assert self.ledger is not None
        attempts = runner.running.values()
        running = [
            Busy(
                trial=describe(attempt.job.trial),
                call=attempt.job.call,
                node=attempt.worker.node,
                gpu_id=attempt.worker.gpu_id,
                pid=attempt.worker.pid,
                seconds=now - attempt.started,
                log=attempt.worker.stderr_path,
                **(attempt.progress._asdict() if attempt.progress else {}),
            )
            for attempt in attempts
        ]
        left = None
        if self._expected and runner.workers:
            pace = self._spent / self._expected
            rests = [max(0.0, attempt.job.cost * pace - (now - attempt.started)) for attempt in attempts]
            queued = (max(0.0, runner.queue.cost) + runner.expected_cost) * pace
            left = _time_left(queued, rests, len(runner.workers))
        counts = self.ledger.counts
        return Standing(self.ledger.planned, counts.total(), counts["failed"], left, running)


def _time_left(queued: float, rests: list[float], workers: int) -> float | None:
    """From the seconds of the queued jobs and of each running one. None once the last have outlasted theirs.

    >>> _time_left(100, [10, 30], 2), _time_left(0, [10, 30], 2), _time_left(1e-9, [0, 0], 2)
    (70.0, 30, None)
    """
    left = max([(queued + sum(rests)) / workers, *rests])
    return left if left >= 1 else None


def _verdict(job: Job, outcome: Outcome) -> str:
    took = f" ({duration(outcome.seconds)})" if outcome.seconds is not None else ""
    cause = (outcome.error or "").strip().partition("\n")[0][:300]
    if outcome.fault:
        return f"failed: {cause}"
    if job.call != "run":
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
