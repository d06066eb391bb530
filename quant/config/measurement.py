"""What one trial measured. Each field is the Parquet column of the same name. Imports no torch."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypedDict

Phase = Literal["load", "write", "reference", "calibration", "quantize", "tune", "eval", "probe"]
Pass = Literal[
    "sensitivities",
    "embedding sensitivities",
    "Hessians",
    "token weights",
    "errors of the formats",
    "errors of a draft",
    "inputs in sequence",
    "activation peaks",
    "replies",
]


class Progress(NamedTuple):
    """How far a running trial is. The counts are of the phase's own steps, and are 0 where it has none."""

    phase: Phase
    done: int = 0
    total: int = 0
    detail: Pass | None = None
    """Which of a phase's several passes this is. Its seconds are the phase's."""


class Forecast(NamedTuple):
    """What is known of a trial before it is quantized. The first two are as its row will have them."""

    file_size_mb: float
    runs_on: list[str]
    kl: float
    """An estimate from the calibration statistics. It ranks trials well, but its scale is rough."""


class Validation(NamedTuple):
    """A quantized trial on validation text."""

    file_size_mb: float
    runs_on: list[str]
    window_kl: list[float]


class LayerError(TypedDict):
    """How one layer was stored, and how far it is from the original."""

    name: str
    bits: int
    function: str | None
    error: float
    """Squared error of the weights over their squared norm."""


class KindKl(TypedDict):
    """The KL on one kind of text."""

    kind: str
    kl: float
    stderr: float | None
    tokens: int


class TaskScore(TypedDict):
    """One metric of one task, or of one group of tasks, of lm-evaluation-harness."""

    task: str
    metric: str
    value: float | None
    stderr: float | None
    samples: int | None
    higher_is_better: bool | None


class AnswerCounts(TypedDict):
    """The numbers of replies behind the shares of `eval.answers`."""

    source: str
    """The dataset's `chats`, or built-in `requests`, which are plain `questions` without a chat template."""
    token_limit: int
    prompts: int
    identical: int
    agreeing: int
    looping: int
    """Those that loop where the original's does not."""
    endless: int
    """Those that never stop where the original's does, and that do not loop."""
    mended: int
    """Those that do not loop where the original's does."""
    cut: int
    """Those that reach the token limit, for whatever reason."""
    original_cut: int
    original_looping: int
    calls: int
    """The prompts on which the original calls a tool."""
    same_calls: int


class ChangedReply(TypedDict):
    """A reply that is not the original's."""

    verdict: str
    prompt: str
    original: str
    reply: str


@dataclass
class Measurement:
    """None means that a figure does not apply, or that the trial ended before it was taken."""

    status: Literal["ok", "collapsed", "failed", "skipped", "pruned"] = "ok"
    error: str | None = None
    notes: str | None = None
    """Whole sentences about where the trial did something other than what was asked."""

    bits: int | None = None
    group_size: int | None = None
    compute_dtype: str | None = None
    logits_dtype: str | None = None
    """The type of the head's product, which is always float32 in a new measurement."""
    kernel: str | None = None
    bits_per_weight: float | None = None
    model_size_mb: float | None = None
    file_size_mb: float | None = None
    """The weights' files with their metadata, as they are exported."""
    original_size_mb: float | None = None
    """The weights as they were downloaded."""
    runs_on: list[str] | None = None
    """The runtimes that load its export. An entry is a runtime's name, with any conditions in brackets after it."""
    quantized_fraction: float | None = None

    perplexity: float | None = None
    accuracy: float | None = None
    kl_divergence: float | None = None
    kl_noise: float | None = None
    """KL between the unquantized model in float32 and in the type that the trial computes in."""
    kl_p99: float | None = None
    """The 99th percentile of the tokens' KL."""
    kl_by_kind: list[KindKl] | None = None
    """Where the text is `mixed` or a blend with it."""
    top1_agreement: float | None = None
    perplexity_delta: float | None = None
    perplexity_delta_stderr: float | None = None
    eval_tokens: int | None = None
    wer: float | None = None
    eval_samples: int | None = None
    task_scores: list[TaskScore] | None = None
    answer_agreement: float | None = None
    answer_loops: float | None = None
    tool_call_agreement: float | None = None
    answer_agreement_interval: list[float] | None = None
    answer_loops_interval: list[float] | None = None
    tool_call_agreement_interval: list[float] | None = None
    answer_counts: AnswerCounts | None = None

    time_ms: float | None = None
    time_ms_iqr: float | None = None
    yardstick_ms: float | None = None
    prefill_ms: float | None = None
    peak_mem_alloc_mb: float | None = None
    peak_mem_reserv_mb: float | None = None
    cuda_graphs: bool | None = None
    """Whether the decoding steps were replayed from a CUDA graph."""
    streamed: bool | None = None
    """Whether the model went through the device block by block. If it never fit, it has no time or memory."""

    load_s: float | None = None
    reference_s: float | None = None
    calibration_s: float | None = None
    """The part of `quantize_s` that gathered or read statistics."""
    quantize_s: float | None = None
    tune_s: float | None = None
    """The part of `quantize_s` that trained the scales."""
    eval_s: float | None = None
    probe_s: float | None = None

    window_nll: list[float] | None = None
    """Mean next-token loss of each scored window."""
    window_kl: list[float] | None = None
    """Mean KL of each scored window."""
    position_kl: list[float] | None = None
    """Entry n is the mean KL of the tokens that are predicted from 2ⁿ to 2ⁿ⁺¹ − 1 tokens of context."""
    clip_errors: list[int] | None = None
    """Speech: word errors of each scored clip."""
    clip_words: list[int] | None = None
    """Speech: reference words of each scored clip."""
    layer_errors: list[LayerError] | None = None
    layer_types: list[str] | None = None
    """The `format_name` of each layer in `layer_errors`."""
    changed_replies: list[ChangedReply] | None = None
    """The worst few, with the worst first."""

    def note(self, sentence: str) -> None:
        """Adds to the row's notes."""
        self.notes = f"{self.notes} {sentence}" if self.notes else sentence
