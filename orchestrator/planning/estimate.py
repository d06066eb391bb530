"""The one model of time, for `plan`, the order of the queue, the time left, the timeout's warning and `auto`.

Work is counted in tokens: as many as a forward pass gets through in the same time. What a token costs is taken from
the stored rows most like the trial, or else guessed from the model's size.
"""

import statistics
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

import pyarrow.compute as pc

from orchestrator.methods import method_name
from orchestrator.planning.disk import statistics_bytes
from orchestrator.planning.sizing import scored_tokens, weight_bytes
from orchestrator.store import read_rows
from orchestrator.store.location import Location
from orchestrator.store.order import in_order
from orchestrator.store.reader import among
from quant.config.catalog import method_info
from quant.config.trial import Trial
from quant.models.sources import bytes_to_download

QUANTIZING_TOKENS = {"cpu": 4096, "cuda": 65536}  # the work of quantizing with GPTQ and of the probes
WRITING_PASSES = {"cpu": 1.5, "cuda": 10}  # over the text that the model writes
STATISTICS_PASSES = 2.5  # over the calibration text
SEQUENTIAL_PASSES, GUIDED_PASSES = 6, 3
_TUNING_PASSES, _TUNING_TOKENS = 4, 512
_TOKENS_PER_CLIP = 1500
# What is assumed of a model and a dataset that were never run. Rates are for one second on a modest node.
_GUESSED_PARAMETERS, _GUESSED_CLIPS = 1e9, 64
_CORE_RATE, _GPU_RATE, _FLOAT32_GPU_RATE = 1.8e10, 5e13, 7.5e12  # parameters × tokens
READ_BYTES, WRITE_BYTES, _DOWNLOAD_BYTES = 2e9, 5e8, 5e7
_NEWEST_ROWS = 20_000
_COLUMNS = [
    "model",
    "dataset",
    "method",
    "function",
    "params",
    "protocol",
    "eval_tokens",
    "eval_samples",
    "trial_s",
]


def tuning_tokens(windows: int, window: int | None) -> int:
    """The work of training a trial's scales on so many windows."""
    return _TUNING_PASSES * windows * min(window or _TUNING_TOKENS, _TUNING_TOKENS)


def reply_tokens(tokens: int, device: str) -> float:
    """The work of writing replies of so many tokens in all, and of the original's reading them."""
    return tokens * (1 + WRITING_PASSES[device])


def guessed_pace(parameters: float | None, device: str, cores: int = 1, dtype: str | None = None) -> float:
    """The seconds that a token takes, where no row tells."""
    gpu_rate = _FLOAT32_GPU_RATE if dtype == "float32" else _GPU_RATE
    return (parameters or _GUESSED_PARAMETERS) / (gpu_rate if device == "cuda" else _CORE_RATE * cores**0.8)


class Estimator:
    """Estimates worker time by scaling that of similar trials of the same model on the same kind of device."""

    def __init__(self, results: Location, trials: Sequence[Trial], device_names: Collection[str]) -> None:
        like = among("device_name", device_names) & among("model", {trial.model.name for trial in trials})
        measured = (
            (pc.field("status") == "ok") & pc.field("reused_from").is_null() & (pc.field("trial_s") > 0)
        )
        table = in_order(read_rows(results, [*_COLUMNS, "run_id", "created_at"], like & measured))
        rates: dict[Hashable, list[float]] = defaultdict(list)
        self._tokens: dict[Hashable, int] = {}
        for row in table.select(_COLUMNS).slice(max(0, table.num_rows - _NEWEST_ROWS)).to_pylist():
            tokens = row["eval_tokens"] or (row["eval_samples"] or 0) * _TOKENS_PER_CLIP
            self._tokens[row["model"], row["dataset"], row["protocol"]] = tokens
            for key in _likeness(row["model"], method_name(row), row["params"]):
                rates[key].append(row["trial_s"] / (tokens + QUANTIZING_TOKENS[trials[0].device]))
        # The mean, since one trial pays for the fit of all its siblings.
        self._rates = {key: statistics.fmean(values) for key, values in rates.items()}

    def seconds(self, trial: Trial) -> float | None:
        """Returns the estimate, or None if no row of this model is stored for this device."""
        keys = _likeness(trial.model.name, trial.method.method, trial.params_label)
        rate = next((self._rates[key] for key in keys if key in self._rates), None)
        return None if rate is None else rate * (self._scored_tokens(trial) + QUANTIZING_TOKENS[trial.device])

    def cost(self, trial: Trial) -> float:
        """Returns the estimate if there is one, and otherwise a guess from the model's size and the method."""
        return self.seconds(trial) or self._guess(trial)

    def streamed_seconds(self, trial: Trial) -> float:
        """The time of a streamed trial as a worker's first, which also fetches the weights and runs the reference.

        The stored rows may all be of quicker methods, so the guess counts too.
        """
        calibration = trial.calibration.windows * (trial.eval.window or 0) if trial.calibration else 0
        first = self._scored_tokens(trial) + STATISTICS_PASSES * calibration
        reading = (2 + trial.method.quantizes + trial.method.calibrated) * weight_bytes(trial) / READ_BYTES
        # The driver's cache stands for the nodes'.
        download = bytes_to_download(trial.model) / _DOWNLOAD_BYTES
        guess = self._guess(trial, first) + reading + statistics_bytes(trial) / WRITE_BYTES + download
        return max(self.seconds(trial) or 0, guess)

    def _guess(self, trial: Trial, more_tokens: float = 0) -> float:
        method = trial.method
        # Plain rounding and the probes take a third as long as they do with GPTQ.
        share = (1 + method_info(method.method).fit_cost(method) + 2 * method.calibrated) / 3
        tokens = share * QUANTIZING_TOKENS[trial.device] + tuning_tokens(
            method.tune * method.tune_batch, trial.eval.window
        )
        tokens += method.reallocate * QUANTIZING_TOKENS[trial.device]
        if method.sequential and trial.calibration:
            passes = SEQUENTIAL_PASSES + method.guided * GUIDED_PASSES
            tokens += passes * trial.calibration.windows * (trial.eval.window or _TOKENS_PER_CLIP)
        tokens += reply_tokens((trial.eval.answers or 0) * trial.eval.answer_tokens, trial.device)
        pace = guessed_pace(trial.model.parameters, trial.device, dtype=trial.dtype)
        return pace * (tokens + self._scored_tokens(trial) + more_tokens)

    def _scored_tokens(self, trial: Trial) -> int:
        seen = self._tokens.get((trial.model.name, trial.dataset.name, trial.protocol))
        return seen or scored_tokens(trial) or (trial.eval.max_samples or _GUESSED_CLIPS) * _TOKENS_PER_CLIP


def _likeness(model: str, method: str, params: str) -> list[Hashable]:
    """Returns the keys of ever wider groups of trials that take about as long."""
    return [(model, method, params), (model, method), model]
