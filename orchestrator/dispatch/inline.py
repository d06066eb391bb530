"""`--in-process`: one job after another, without Ray, timeouts or retries, for a debugger."""

import sys

from orchestrator.dispatch.base import Runner
from orchestrator.worker import Worker
from quant.errors import DeviceError


class InlineRunner(Runner):
    """Calls a worker in this process."""

    _worker: Worker | None = None

    def drain(self) -> None:
        """Returns when every submitted job is done."""
        if self._worker is None:
            self._worker = Worker()
            started = self._worker.start(self._site.setup(self._site.nodes()[0]), on_ray=False)
            if started.fault:
                raise DeviceError(str(started.error))
            self.workers.add(started.value)
        (info,) = self.workers
        # A debugger's prompt must reach the terminal.
        capture = not (sys.stdin and sys.stdin.isatty())
        while attempt := self._next(info, 1):
            job = attempt.job
            self._observer.tick(self)
            corpus = self._plan.corpora[job.trial.dataset.name]
            outcome = self._worker.perform(job.call, job.trial, self._arguments(attempt), corpus, capture)
            with self._interrupts.held():
                outcome.worker = info
                del self.running[info]
                self._observer.attempted(job, outcome, again=False)
                job.done(job, outcome)
                self._observer.tick(self)
            self._interrupts.check()

    def close(self) -> None:
        """Lets go of the session and its models."""
        self._worker = None
