"""Runs tasks one after another in this process, without Ray, timeouts or retries, so that a debugger works."""

import contextlib
import sys
import threading
from collections.abc import Iterator

from orchestrator.dispatch.base import PROGRESS_SECONDS, Attempt, Runner
from orchestrator.dispatch.worker import Worker
from orchestrator.store import StoreError
from quant.errors import DeviceError


class InlineRunner(Runner):
    """Calls a worker in this process."""

    _worker: Worker | None = None

    def drain(self) -> None:
        if self._worker is None:
            self._worker = Worker()
            started = self._worker.start(self._cluster.setup(self._cluster.nodes()[0]), on_ray=False)
            if started.fault:
                raise DeviceError(str(started.error))
            self.workers.add(started.value)
        (info,) = self.workers
        # A debugger's prompt must reach the terminal.
        capture = not (sys.stdin and sys.stdin.isatty())
        while attempt := self._next(info, 1):
            task = attempt.task
            self._observer.tick(self)
            corpus = self._cluster.plan.corpora[task.trial.dataset.name]
            with self._watching(self._worker, attempt):
                outcome = self._worker.perform(
                    task.call, task.trial, self._arguments(attempt), corpus, capture
                )
            with self._interrupts.held():
                outcome.worker = info
                del self.running[info]
                self._observer.attempted(task, outcome, again=False)
                task.done(task, outcome)
                self._observer.tick(self)
            self._interrupts.check()

    @contextlib.contextmanager
    def _watching(self, worker: Worker, attempt: Attempt) -> Iterator[None]:
        """Reports the task's progress to the observer from a second thread, since the task occupies this one."""
        ended = threading.Event()

        def watch() -> None:
            while not ended.wait(PROGRESS_SECONDS):
                attempt.progress = worker.progress()
                with contextlib.suppress(StoreError):  # the tick after the task meets the same fault
                    self._observer.tick(self)

        thread = threading.Thread(target=watch, name="progress", daemon=True)
        thread.start()
        try:
            yield
        finally:
            with self._interrupts.held():
                ended.set()
                thread.join()

    def close(self) -> None:
        """Lets go of the session and its models."""
        self._worker = None
