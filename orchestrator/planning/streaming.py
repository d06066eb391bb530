"""Notices and warnings, given before any trial runs, about models that will be streamed through a GPU."""

from collections.abc import Callable, Sequence

from orchestrator.planning.sizing import is_streamed, one_per_model, weight_bytes
from orchestrator.text import describe, duration, gigabytes
from quant.config.trial import Trial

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
    trials: Sequence[Trial], gpu_bytes: float | None, timeout: float, cold: Callable[[Trial], float]
) -> list[str]:
    """A warning for each streamed model whose longest trial may come near the timeout.

    `cold` gives a trial's seconds as a worker's first.
    """
    longest: dict[str, tuple[float, Trial]] = {}
    for trial in (trial for trial in trials if is_streamed(trial, gpu_bytes)):
        seconds = cold(trial)
        if seconds > longest.get(trial.model.name, (0, None))[0]:
            longest[trial.model.name] = seconds, trial
    return [
        f"{describe(trial)} may take about {duration(seconds)} when streamed, and resources.timeout is "
        f"{duration(timeout)}; raise it, for example to {int(2 * seconds // 3600) + 1}h"
        for seconds, trial in longest.values()
        if seconds * _MARGIN > timeout
    ]
