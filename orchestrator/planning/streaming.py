"""Notices and warnings, given before any trial runs, about models that will be streamed or slow on a GPU."""

from collections.abc import Callable, Sequence

from orchestrator.planning.dtypes import lacks_bfloat16
from orchestrator.planning.sizing import fits_alone, is_streamed, one_per_model, weight_bytes, writer_bits
from orchestrator.text import describe, duration, gigabytes
from quant.config.trial import Trial
from quant.data.mixed import MIXED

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


def crawl_warnings(trials: Sequence[Trial], gpu_names: Sequence[str], gpu_bytes: float | None) -> list[str]:
    """A warning for each model that will be many times slower than it need be."""
    warnings, old = [], ", ".join(filter(lacks_bfloat16, gpu_names))
    for trial in (trial for trial in trials if trial.device == "cuda"):
        name = trial.model.name
        if old and trial.dtype == "bfloat16":
            warnings.append(
                f"{name} computes in bfloat16, which {old} only emulates, several times slower; `dtype: float16` "
                "(auto's --dtype) is fast, but overflows in some models"
            )
        if gpu_bytes is None or fits_alone(trial, gpu_bytes):
            continue
        if (writes := trial.dataset.path == MIXED or trial.dataset.blend) and (
            bits := writer_bits(trial, gpu_bytes)
        ):
            warnings.append(
                f"{name} does not fit the GPU, so a plainly rounded copy of about {bits} bits writes the mixed text"
            )
            writes = False
        ways = ["text of your own, not blended (auto's --data FILE --only-data)"] * writes
        ways += ["no replies (auto's --answers 0)"] * bool(trial.eval.answers)
        if ways:
            warnings.append(
                f"{name} does not fit the GPU, so writing uploads {gigabytes(weight_bytes(trial))} for each "
                f"token, which may take many hours; use a larger GPU, or {' and '.join(ways)}"
            )
    return list(dict.fromkeys(warnings))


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
