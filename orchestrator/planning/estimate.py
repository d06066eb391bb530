"""How long a trial is likely to take, from the stored rows most like it."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.methods import method_name
from orchestrator.store import read_rows
from orchestrator.store.location import Location
from orchestrator.store.order import in_order
from quant.config.trial import Trial

# Quantizing and the probes take about as long as scoring this many tokens.
_FIXED_TOKENS = 4096
_TOKENS_PER_CLIP = 1500
# What is assumed of a model and a dataset that were never run. It only orders trials.
_GUESSED_TOKENS = 100_000
_GUESSED_PARAMETERS = 1e9
_GUESSED_RATE = {"cpu": 2e10, "cuda": 2e13}  # parameters × tokens per second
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


class Estimator:
    """Estimates worker time by scaling that of similar trials of the same model on the same kind of device."""

    def __init__(self, results: Location, trials: Sequence[Trial], device_names: Collection[str]) -> None:
        labels = pa.array({trial.model.name for trial in trials}, pa.string())
        like = pc.field("device_name").isin(pa.array(device_names, pa.string())) & pc.field("model").isin(
            labels
        )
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
                rates[key].append(row["trial_s"] / (tokens + _FIXED_TOKENS))
        # The mean, since one trial pays for the fit of all its siblings.
        self._rates = {key: statistics.fmean(values) for key, values in rates.items()}

    def seconds(self, trial: Trial) -> float | None:
        """Returns the estimate, or None if no row of this model is stored for this device."""
        keys = _likeness(trial.model.name, trial.method.method, trial.params_label)
        rate = next((self._rates[key] for key in keys if key in self._rates), None)
        return None if rate is None else rate * (self._scored_tokens(trial) + _FIXED_TOKENS)

    def cost(self, trial: Trial) -> float:
        """Returns the estimate if there is one, and otherwise a guess from the model's size and the method."""
        if (seconds := self.seconds(trial)) is not None:
            return seconds
        tokens = self._scored_tokens(trial) + _FIXED_TOKENS * (1 + trial.method.cost)
        return (trial.model.parameters or _GUESSED_PARAMETERS) * tokens / _GUESSED_RATE[trial.device]

    def _scored_tokens(self, trial: Trial) -> int:
        seen = self._tokens.get((trial.model.name, trial.dataset.name, trial.protocol))
        asked = trial.eval.max_tokens or (trial.eval.max_samples or 0) * _TOKENS_PER_CLIP
        return seen or asked or _GUESSED_TOKENS


def _likeness(model: str, method: str, params: str) -> list[Hashable]:
    """Returns the keys of ever wider groups of trials that take about as long."""
    return [(model, method, params), (model, method), model]
