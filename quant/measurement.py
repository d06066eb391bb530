"""What one trial measured. Each field is the Parquet column of the same name. Imports no torch."""

from dataclasses import dataclass
from typing import Literal, TypedDict


class LayerError(TypedDict):
    """How one layer was stored, and how far it is from the original."""

    name: str
    bits: int
    function: str | None
    error: float
    """Squared error of the weights over their squared norm."""


@dataclass
class Measurement:
    """None means that a figure does not apply, or that the trial ended before it was taken."""

    status: Literal["ok", "collapsed", "failed", "skipped", "pruned"] = "ok"
    error: str | None = None

    bits: int | None = None
    group_size: int | None = None
    compute_dtype: str | None = None
    kernel: str | None = None
    bits_per_weight: float | None = None
    model_size_mb: float | None = None
    quantized_fraction: float | None = None

    perplexity: float | None = None
    accuracy: float | None = None
    kl_divergence: float | None = None
    top1_agreement: float | None = None
    perplexity_delta: float | None = None
    perplexity_delta_stderr: float | None = None
    eval_tokens: int | None = None
    wer: float | None = None
    eval_samples: int | None = None

    time_ms: float | None = None
    time_ms_iqr: float | None = None
    yardstick_ms: float | None = None
    prefill_ms: float | None = None
    peak_mem_alloc_mb: float | None = None
    peak_mem_reserv_mb: float | None = None
    quantize_s: float | None = None
    eval_s: float | None = None

    window_nll: list[float] | None = None
    """Mean next-token loss of each scored window."""
    window_kl: list[float] | None = None
    """Mean KL of each scored window."""
    clip_errors: list[int] | None = None
    """Speech: word errors of each scored clip."""
    clip_words: list[int] | None = None
    """Speech: reference words of each scored clip."""
    layer_errors: list[LayerError] | None = None
