"""A warm worker: the only part of this package that loads the torch side of quant.

It is a plain class. The dispatcher makes it a Ray actor, and `--in-process` calls it directly.
"""

import contextlib
import io
import logging
import os
import pkgutil
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from orchestrator.cluster.transfer import fetch_cached
from orchestrator.redact import redact
from orchestrator.tasks import Call, Hardware, Outcome, WorkerInfo, WorkerSetup
from quant.config.catalog import introduce
from quant.config.hardware import library_versions
from quant.config.measurement import Progress
from quant.config.trial import Trial
from quant.crew import Dismissed, fetching_by, shared, working_in
from quant.errors import InputError, QuantsweepError
from quant.models.inputs import work_key

if TYPE_CHECKING:
    from orchestrator.dispatch.board import Seat
    from orchestrator.planning.plan import Corpus

MAX_LOG_CHARACTERS = 100_000
_THREAD_SETTINGS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
_QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TOKENIZERS_PARALLELISM": "false"}


class Worker:
    """Holds one session, and the data of the last task."""

    def __init__(self) -> None:
        self._session: Any = None
        self._corpus: Corpus | None = None
        self._fetched: set[tuple[str, str, bool]] = set()
        self._stage: Literal["idle", "fetching", "working"] = "idle"
        self._left_over: Progress | None = None
        self._seat: Seat | None = None
        self._dismissed = -1
        self._fetcher: Callable[[Path], bool] | None = None

    def locate(self) -> str:
        """The id of the Ray node that this actor was placed on."""
        import ray

        return ray.get_runtime_context().get_node_id()

    def start(self, setup: WorkerSetup, on_ray: bool = True) -> Outcome:
        """Opens the session. The outcome's value is a `WorkerInfo`."""
        os.environ.update(setup.environment)
        for name, value in {**_QUIET, **setup.defaults}.items():
            os.environ.setdefault(name, value)
        if setup.threads:
            os.environ.update(dict.fromkeys(_THREAD_SETTINGS, str(setup.threads)))
        self._fetcher = fetch_cached if setup.joined else None
        with _reporting(capture=True) as outcome:
            share = {"device_share": setup.device_share} if setup.device_share < 1 else {}
            self._session = pkgutil.resolve_name(setup.session)(setup.device, setup.cache_bytes, **share)
            torch = sys.modules.get("torch")
            if torch and setup.threads:
                torch.set_num_threads(setup.threads)
            outcome.value = WorkerInfo(
                Hardware(self._session.device_name, **library_versions()),
                host=socket.gethostname(),
                pid=os.getpid(),
                threads=torch.get_num_threads() if torch else setup.threads or 1,
                device_memory_bytes=self._session.device_memory_bytes,
                **(_ray_placement() if on_ray else {}),
            )
        return outcome

    def perform(
        self,
        call: Call,
        trial: Trial,
        arguments: tuple[Any, ...],
        corpus: "Corpus | None",
        capture: bool = True,
        seat: "Seat | None" = None,
    ) -> Outcome:
        """Does one task. `corpus` is None when the previous task used the same one. With a `seat` it shares pieces."""
        self._seat = seat
        if seat and seat.number == self._dismissed:
            seat.dismissed = True
        self._corpus = corpus = corpus or self._corpus
        assert corpus is not None
        self._left_over = getattr(self._session, "progress", None)
        with _reporting(capture) as outcome, working_in(seat), fetching_by(self._fetcher if seat else None):
            for each in (trial, *arguments):
                if isinstance(each, Trial):
                    introduce(each.method.method, each.implementation)
            self._stage = "fetching"
            if problem := self._fetch(trial, weights=call != "check"):
                outcome.fault, outcome.error = "node", problem
            else:
                self._stage = "working"
                outcome.value = self._call(call, trial, arguments, corpus)
            if call == "run" and outcome.value and outcome.value.error:
                outcome.error = outcome.value.error = redact(outcome.value.error)
                if outcome.value.status == "failed" and outcome.error.startswith("out of memory"):
                    outcome.fault = "memory"
        self._stage = "idle"
        return outcome

    def dismiss(self, seat: int) -> None:
        """Has the attempt with this seat leave its task. It is called from another thread, and may come early."""
        self._dismissed = seat
        if (current := self._seat) and current.number == seat:
            current.dismissed = True

    def ask(self, method: str, *arguments: Any) -> Outcome:
        """Calls a method of the session that needs no trial."""
        with _reporting(capture=True) as outcome:
            outcome.value = getattr(self._session, method)(*arguments)
        return outcome

    def progress(self) -> Progress | None:
        """How far the current task is. It is called from another thread, and so only reads."""
        if self._stage != "working":
            return Progress("load") if self._stage == "fetching" else None
        progress = getattr(self._session, "progress", None)
        return None if progress is self._left_over else progress

    def _fetch(self, trial: Trial, weights: bool) -> str | None:
        """Fetches the trial's model, or returns why this node cannot. Another node may still be able to."""
        from quant.models.sources import fetch_model

        if (key := (trial.model.path, trial.model.fingerprint, weights)) not in self._fetched:
            try:
                fetch_model(trial.model, weights)
            except (QuantsweepError, OSError) as error:
                return redact(str(error))
            self._fetched.add(key)
        return None

    def _call(self, call: Call, trial: Trial, arguments: tuple[Any, ...], corpus: "Corpus") -> Any:
        def calibration(trial: Trial) -> Any:
            return corpus.calibration if trial.calibration else None

        def forecast(trial: Trial) -> Any:
            return self._session.forecast(trial, calibration(trial))

        reserved = corpus.reserved_for(trial.model)
        if call == "run":
            return self._session.run(trial, corpus.scored, calibration(trial), siblings=arguments)
        if call == "help":
            return self._session.help(trial, corpus.scored, calibration(trial))
        if call == "write":
            return self._session.write(trial, arguments)
        if call == "screen":
            return self._session.screen(arguments, corpus.calibration, reserved=reserved)
        if call == "forecast":
            # A whole crew makes the first, for the statistics that all need, and then divides the others.
            first, *others = arguments
            return [forecast(first), *shared(lambda each: ["forecast", work_key(each)], others, forecast)]
        if call == "validate":
            (count,) = arguments
            return self._session.validate(trial, corpus.calibration, count, calibration(trial), reserved)
        if call == "race":
            start, stop, *siblings = arguments
            return self._session.race(
                trial,
                corpus.calibration,
                start,
                stop,
                calibration(trial),
                siblings=siblings,
                reserved=reserved,
            )
        for each in arguments:
            self._session.check(each, corpus.scored, calibration(each))
        if corpus.raced and corpus.calibration is not None:
            uncalibrated = trial.model_copy(update={"calibration": None})  # so that all the text is checked
            self._session.check(uncalibrated, corpus.scored, corpus.calibration)
        return None


def _ray_placement() -> dict[str, Any]:
    import ray

    return {
        "node_id": ray.get_runtime_context().get_node_id(),
        "gpu_id": ",".join(map(str, ray.get_gpu_ids())) or None,
        "stderr_path": ray._private.worker.global_worker.get_err_file_path(),
    }


@contextlib.contextmanager
def _reporting(capture: bool) -> Iterator[Outcome]:
    """Times a task, and turns its exception and what it logged or printed into an outcome."""
    outcome, log = Outcome(), io.StringIO()
    handler = logging.StreamHandler(log)
    loggers = [logging.getLogger(name) for name in ("quant", "transformers")]
    started = time.perf_counter()
    with contextlib.ExitStack() as stack:
        if capture:
            stack.enter_context(contextlib.redirect_stdout(log))
            stack.enter_context(contextlib.redirect_stderr(log))
        for logger in loggers:
            logger.addHandler(handler)
            stack.callback(logger.removeHandler, handler)
        try:
            yield outcome
        except Dismissed:
            outcome.fault = "unwanted"
        except InputError as error:
            outcome.fault, outcome.error = "input", redact(str(error))
        except Exception as error:  # noqa: BLE001 - one task's fault must not end the worker
            ours = isinstance(error, QuantsweepError)
            outcome.fault = "memory" if isinstance(error, MemoryError) else "error"
            outcome.error = redact(str(error) if ours else f"{type(error).__name__}: {error}")
            log.write(traceback.format_exc())
    outcome.seconds = time.perf_counter() - started
    outcome.log = redact(log.getvalue())[-MAX_LOG_CHARACTERS:]
