"""The torch side of a worker: one device, and trials from load to measurement."""

import contextlib
import gc
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar, runtime_checkable

import numpy as np
import psutil
import torch
import transformers

from quant.cache import Cache
from quant.config.hardware import cpu_name
from quant.config.measurement import Forecast, Measurement, Progress, Validation
from quant.config.trial import GGUF_TEMPLATE, Trial
from quant.crew import without_waiting
from quant.data import Data
from quant.data.identity import fingerprint_for
from quant.data.mixed import Amount
from quant.errors import DeviceError, InputError, QuantsweepError, UnsupportedError
from quant.formats.kernels.trust import noting
from quant.metrics.latency import synchronize
from quant.models.footprint import USABLE_SHARE
from quant.models.inputs import with_local_inputs
from quant.models.loading import load_notes, load_skeleton, silence_libraries
from quant.models.sources import fetch_model
from quant.models.streaming import is_streamed
from quant.progress import Timeline, phase, recording
from quant.runtime import racing
from quant.runtime.evaluator import make_evaluator
from quant.runtime.loaded_model import LoadedModel, model_key
from quant.runtime.quantizer import method_of, quantize_trial
from quant.runtime.storage import describe_storage
from quant.runtime.weight_cache import save_weights
from quant.runtime.writing import write_documents
from quant.targets.compressed.layout import served_model
from quant.targets.compressed.schemes import ServedModel
from quant.targets.gguf.template import check_template

log = logging.getLogger("quant")
log.addHandler(logging.NullHandler())

T = TypeVar("T")
_SMALLER_BUDGETS = (0.7, 0.45, 0.25)  # shares of the device, which are tried in turn after it has run out


@runtime_checkable
class _DescribesItself(Protocol):
    """A method whose weights are not held here as they are shipped, and which so knows their sizes better."""

    def describe(self, row: Measurement, architecture: ServedModel) -> None: ...


class Session:
    """Holds one model at a time. A trial's scores do not depend on what ran here before."""

    def __init__(
        self,
        device: str,
        cache_bytes: int | None = None,
        device_share: float = 1.0,
        device_bytes: float | None = None,
    ) -> None:
        """A model that does not fit `device_bytes` is streamed. By default they are this worker's share of a GPU."""
        silence_libraries()
        self.device = torch.device(device)
        self.device_name: str = cpu_name()
        self.device_memory_bytes: int | None = None
        usable = math.inf
        if self.device.type == "cuda":
            self._start_cuda()
            free, total = torch.cuda.mem_get_info()
            usable = USABLE_SHARE * min(free, total * device_share)
        self._device_bytes = device_bytes or usable
        self._cache = Cache(cache_bytes or psutil.virtual_memory().total // 4)
        self._loaded: LoadedModel | None = None
        self._timeline = Timeline()
        self._kernel_notes: dict[str, dict[str, str]] = {}
        """By the untuned trial's id, since a row's weights may have been rounded in an earlier call."""
        self._memory_notes: dict[str, str] = {}

    @property
    def progress(self) -> Progress | None:
        """How far the current call is. Any thread may read it."""
        return self._timeline.progress

    @contextlib.contextmanager
    def _call(self, trial: Trial) -> Iterator[LoadedModel]:
        loaded = self.load(trial)
        self._cache.begin_call()
        loaded.on_device.begin_call()
        self._timeline = Timeline(partial(synchronize, self.device))
        torch.manual_seed(trial.seed)
        try:
            notes = self._kernel_notes.setdefault(trial.untuned.trial_id, {})
            with recording(self._timeline), noting(notes):
                yield loaded
        finally:
            self._timeline.progress = None

    def _perform(self, trial: Trial, work: Callable[[LoadedModel], T]) -> T:
        """If the GPU runs out of memory, the call starts again within a smaller budget. The next has the whole again.

        A smaller budget leaves less to the caches, then takes smaller batches, and then streams the model.
        """
        whole = self._device_bytes
        smaller = [whole * share for share in _SMALLER_BUDGETS if self.device.type != "cpu"]

        def attempt() -> T:
            with self._call(trial) as loaded:
                return work(loaded)

        try:
            while True:
                try:
                    return attempt()
                except torch.OutOfMemoryError:
                    if not smaller:
                        self._memory_notes.pop(trial.trial_id, None)
                        raise
                self._unload(smaller.pop(0))
                self._cache.clear()  # kept weights may have been brought to the device
                self._memory_notes[trial.trial_id] = note = (
                    f"The GPU ran out of memory, so it went on within {self._device_bytes / 1e9:.3g} GB, "
                    "in smaller batches or streamed."
                )
                log.warning("trial %s: %s", trial.trial_id, note)
        finally:
            if self._device_bytes != whole:
                self._unload(whole)

    def _unload(self, device_bytes: float) -> None:
        self._loaded, self._device_bytes = None, device_bytes
        gc.collect()  # a traceback's frames hold the call's tensors in a cycle
        torch.cuda.empty_cache()

    def _start_cuda(self) -> None:
        try:
            torch.ones(1, device=self.device).add_(1).item()
        except (RuntimeError, AssertionError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise DeviceError(f"torch {torch.__version__} cannot use the GPU: {cause}") from error
        properties = torch.cuda.get_device_properties(self.device)
        self.device_name, self.device_memory_bytes = properties.name, properties.total_memory
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False

    def load(self, trial: Trial) -> LoadedModel:
        """The trial's model, which takes the place of any other."""
        if self._loaded is None or self._loaded.key != model_key(trial):
            old, new = self._loaded and self._loaded.model, trial.model
            if old and old.fingerprint == new.fingerprint and old.unfingerprinted != new.unfingerprinted:
                self._cache.clear()  # their trials have the same ids, and files of different sizes
            self._loaded = LoadedModel(trial, self.device, self.device_name, self._cache, self._device_bytes)
        return self._loaded

    def check(self, trial: Trial, data: Data, calibration: Data | None = None) -> None:
        """Raises `InputError` for what would fail the trial, without loading any weights."""
        trial = with_local_inputs(trial, download=False)
        evaluator = make_evaluator(trial, self.load(trial), data)
        folder = fetch_model(trial.model, weights=False)
        skeleton = load_skeleton(trial.model, folder)
        if trial.model.kind == "speech" and (folder / "generation_config.json").exists():
            skeleton.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        evaluator.check(skeleton, calibration)
        if GGUF_TEMPLATE in trial.inputs:  # only the weights tell which layers it has
            return check_template(skeleton, trial.model)
        try:
            method_of(self.load(trial), trial).select(skeleton, trial.layers)
        except UnsupportedError:
            return  # its row will say so
        except InputError as error:
            raise InputError(f"model {trial.model.name}: {error}") from None

    def write(self, trial: Trial, amounts: Sequence[Amount]) -> list[np.ndarray]:
        """Has the trial's model write these parts of the `mixed` text, and returns their tokens."""
        return self._perform(trial, lambda loaded: write_documents(loaded, trial, amounts))

    def run(
        self, trial: Trial, data: Data, calibration: Data | None = None, siblings: Sequence[Trial] = ()
    ) -> Measurement:
        """Measures a trial. Its own faults become its row; `siblings` are fitted with it where that saves work."""
        try:
            return self._perform(
                trial, lambda loaded: self._measure(loaded, trial, data, calibration, siblings)
            )
        except UnsupportedError as error:
            row = Measurement("skipped", str(error), bits=trial.nominal_bits)
        except Exception as error:
            log.exception("trial %s failed", trial.trial_id)
            # What was worked out from a model that changed under us must not outlive it.
            if isinstance(error, InputError):
                self._loaded = None
                self._cache.clear()
            row = Measurement("failed", _describe(error), bits=trial.nominal_bits)
        gc.collect()  # a traceback's frames hold the trial's tensors in a cycle
        return row

    def _measure(
        self,
        loaded: LoadedModel,
        trial: Trial,
        data: Data,
        calibration: Data | None,
        siblings: Sequence[Trial],
    ) -> Measurement:
        if fingerprint_for(data, trial.model, trial.seed) != trial.dataset_fingerprint:
            raise InputError("the data is not that which the trial was planned with")
        planned = trial
        with phase("load"):
            trial = with_local_inputs(planned)
            evaluator, original = make_evaluator(trial, loaded, data), loaded.original
        with phase("reference"):
            reference = evaluator.reference()
            evaluator.kl_noise(loaded.dtype)  # measured now, while the device holds no quantized weights

        torch.manual_seed(trial.seed)
        quantized, quantize_s = quantize_trial(loaded, trial, calibration, siblings)
        row = Measurement(logits_dtype="float32", quantize_s=quantize_s)
        with phase("reference"):
            row.kl_noise = evaluator.kl_noise(quantized.method.compute_dtype)
        with phase("eval"):
            model = quantized.model(original)
            changed, name = model if trial.method.quantizes else None, quantized.name(planned)
            evaluator.score(row, changed, reference, name)
            if row.status == "ok":
                evaluator.run_tasks(row, model)
                evaluator.reply(row, changed, name)
        row.streamed = is_streamed(model) or not original.resident
        for sentence in [*load_notes(original.model), *quantized.method.notes]:
            row.note(sentence)
        if quantized.simulated:
            row.note("Its arithmetic is simulated here, so it has no time and no peak memory.")
        elif is_streamed(model):
            row.note("The model does not fit the device, so it has no time and no peak memory.")
        else:
            with phase("probe"):
                evaluator.probe(row, model)
        for sentence in self._kernel_notes[planned.untuned.trial_id].values():
            row.note(sentence)
        if planned.trial_id in self._memory_notes:
            row.note(self._memory_notes[planned.trial_id])

        seconds = self._timeline.seconds
        row.load_s, row.reference_s, row.probe_s = seconds["load"], seconds["reference"], seconds["probe"]
        row.calibration_s, row.tune_s = seconds["calibration"], seconds["tune"]
        row.eval_s = seconds["eval"] + (0 if trial.method.quantizes else seconds["reference"])
        describe_storage(row, trial, model, quantized, original)
        if isinstance(quantized.method, _DescribesItself):
            quantized.method.describe(row, served_model(original.model, original.held_dtype, []))
        with_local_inputs(planned, download=False)  # a file that was written meanwhile would show
        if Path(trial.model.path).is_absolute():
            fetch_model(trial.model)  # a folder's weights are mapped, so a file written meanwhile would show
        if trial.calibration and row.status == "ok" and row.layer_errors:
            save_weights(trial.trial_id, quantized)
        return row

    def help(self, trial: Trial, data: Data, calibration: Data | None = None) -> None:
        """Computes pieces for the worker of the crew that runs this trial.

        It goes ahead to the replies, which are few and long, and waits for others only when nothing else is left.
        """

        def help(loaded: LoadedModel) -> None:
            evaluator, model, name = make_evaluator(trial, loaded, data), None, None
            without_waiting(lambda: evaluator.reply(Measurement(), None))
            without_waiting(evaluator.reference)
            if trial.method.quantizes:
                quantized, _ = quantize_trial(loaded, trial, calibration)
                model, name = quantized.model(loaded.original), quantized.name(trial)
            steps = [
                lambda: evaluator.reply(Measurement(), model, name),
                lambda: evaluator.score(Measurement(), model, evaluator.reference(), name),
            ]
            with phase("eval"):
                for step in steps:
                    without_waiting(step)
                for step in reversed(steps):
                    step()

        self._perform(trial, help)

    def screen(self, trials: Sequence[Trial], validation: Data, reserved: int = 16) -> list[float | None]:
        """A cheap sign of each trial's error, for trials of one model. None where there is none."""
        if not trials:
            return []
        return self._perform(trials[0], lambda loaded: racing.screen(loaded, trials, validation, reserved))

    def race(
        self,
        trial: Trial,
        validation: Data,
        start: int,
        stop: int,
        calibration: Data | None = None,
        reserved: int = 16,
        siblings: Sequence[Trial] = (),
    ) -> list[float]:
        """A trial's KL on each of the shuffled validation windows from `start` up to `stop`.

        They avoid the `reserved` windows that calibration takes, and are the same for every candidate.
        """

        def race(loaded: LoadedModel) -> list[float]:
            if not len(windows := racing.race_windows(loaded, trial, validation, reserved)[start:stop]):
                return []
            return racing.score_windows(loaded, trial, windows, calibration, siblings)[0]

        return self._perform(trial, race)

    def forecast(self, trial: Trial, calibration: Data | None = None) -> Forecast | None:
        """What can be told of a trial without quantizing it. None if its method cannot tell."""
        return self._perform(trial, lambda loaded: racing.forecast(loaded, trial, calibration))

    def validate(
        self, trial: Trial, validation: Data, count: int, calibration: Data | None = None, reserved: int = 16
    ) -> Validation:
        """Like `race` on the first windows, but they are as long as the test's, so that their KL can meet a limit."""

        def validate(loaded: LoadedModel) -> Validation:
            assert trial.eval.window
            windows = racing.race_windows(loaded, trial, validation, reserved, trial.eval.window)[:count]
            return racing.validate(loaded, trial, windows, calibration)

        return self._perform(trial, validate)


def _describe(error: Exception) -> str:
    message = " ".join(str(error).split())[:1000]
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in message:
        return f"out of memory: {message}"
    return message if isinstance(error, QuantsweepError) else f"{type(error).__name__}: {message}"
