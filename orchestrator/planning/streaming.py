"""Notices and warnings, given before any trial runs, about models that will be streamed through a GPU."""

from collections.abc import Callable, Sequence

from orchestrator.planning.disk import statistics_bytes
from orchestrator.planning.sizing import is_streamed, one_per_model, scored_tokens, weight_bytes
from orchestrator.text import describe, duration, gigabytes
from quant.config.trial import Trial
from quant.models.sources import bytes_to_download

# A modest node, since these only decide whether to warn. Rates are for one second.
_OPERATIONS = {"float32": 1.5e13, "bfloat16": 1e14, "float16": 1e14}
_READ_BYTES, _WRITE_BYTES, _DOWNLOAD_BYTES = 2e9, 5e8, 5e7
_MARGIN = 1.5


def streaming_notices(trials: Sequence[Trial], gpu_sizes: Sequence[int], share: float) -> list[str]:
    """A sentence for each model that will not stay in some worker's share of its GPU."""
    notices, room = [], min(gpu_sizes, default=0) * share
    for trial in one_per_model(trials) if gpu_sizes else ():
        if not is_streamed(trial, room):
            continue
        who = "a worker has" if is_streamed(trial, max(gpu_sizes) * share) else "some workers have"
        notice = (
            f"{trial.model.name} takes {gigabytes(weight_bytes(trial))} in {trial.dtype} and {who} "
            f"{gigabytes(room)} of a GPU, so it will be streamed block by block: it does not fit beside a "
            "quantized copy. A trial whose model does not fit even alone gets no time or memory."
        )
        if not is_streamed(trial, max(gpu_sizes)):
            notice += " Setting resources.gpus or resources.accelerator_type would avoid that."
        notices.append(notice)
    return notices


def timeout_warnings(
    trials: Sequence[Trial], gpu_bytes: float | None, timeout: float, known: Callable[[Trial], float | None]
) -> list[str]:
    """A warning for each streamed model whose longest trial may come near the timeout.

    `known` gives a trial's seconds from stored rows. Those may all be of quicker methods, so the guess counts too.
    """
    longest: dict[str, tuple[float, Trial]] = {}
    for trial in (trial for trial in trials if is_streamed(trial, gpu_bytes)):
        seconds = max(known(trial) or 0, _guess_seconds(trial))
        if seconds > longest.get(trial.model.name, (0, None))[0]:
            longest[trial.model.name] = seconds, trial
    return [
        f"{describe(trial)} may take about {duration(seconds)} when streamed, and resources.timeout is "
        f"{duration(timeout)}; raise it, for example to {int(2 * seconds // 3600) + 1}h"
        for seconds, trial in longest.values()
        if seconds * _MARGIN > timeout
    ]


def _guess_seconds(trial: Trial) -> float:
    """Guesses the trial's time as a worker's first, which also fetches the weights and computes the reference."""
    method, weights = trial.method, weight_bytes(trial)
    operations = 2 * (trial.model.parameters or 0) * scored_tokens(trial)
    one_pass = operations / _OPERATIONS[trial.dtype] + weights / _READ_BYTES
    passes = 1 + (10 if method.calibrated else 3 if method.function else 2 if method.bits else 1)
    download = bytes_to_download(trial.model) / _DOWNLOAD_BYTES  # the driver's cache stands for the nodes'
    return passes * one_pass + statistics_bytes(trial) / _WRITE_BYTES + download
