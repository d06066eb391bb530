"""The sections of a spec that steer the run, as opposed to what is measured."""

import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from orchestrator.methods import Runtime
from orchestrator.spec.grid import as_list
from orchestrator.spec.selector import check_selector
from quant.config import Frozen, MethodConfig
from quant.errors import InputError

_UNIT_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_PART = r"(\d+(?:\.\d+)?) *(min|s|m|h|d)"
DURATION = f"^({_PART} *)+$"


def parse_duration(value: Any) -> Any:
    """Seconds, from a number or from text with units.

    >>> parse_duration("1h 30m")
    5400.0
    """
    if not isinstance(value, str):
        return value
    text = "".join(value.lower().split())
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    if not re.match(DURATION, text):
        raise InputError("not a duration; write 90s, 15m, 2h, 1h30m or 1d")
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in re.findall(_PART, text))


Seconds = Annotated[
    float,
    BeforeValidator(parse_duration),
    Field(gt=0),
    WithJsonSchema({"type": "number", "exclusiveMinimum": 0, "format": "duration"}),
]


class Resources(Frozen):
    """Where trials run, and how long and how often each may try."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is CUDA where there are GPUs, else the CPU."""
    gpus: float | None = Field(default=None, ge=0, le=1)
    """A worker holds this share of one GPU. The default is 1 on CUDA and 0 on the CPU."""
    cpus: int | None = Field(default=None, ge=1, le=1024)
    """A worker holds this many cores. By default a node's cores are shared among its workers."""
    accelerator_type: str | None = Field(default=None, min_length=1)
    """Ray's name of a kind of GPU, such as A100."""
    timeout: Seconds = 7200.0
    """The longest that one trial may take."""
    retries: int = Field(default=2, ge=0, le=100)
    """How often a trial runs again after its worker died or ran out of memory."""
    wait_timeout: Seconds | None = None
    """The longest that a run waits for a cluster to give it a worker. By default only a night gives up."""
    night_timeout: Seconds = 72000.0
    """The longest that a night may hold its sweep's lock before it counts as hung."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.gpus == 0 and (self.device == "cuda" or self.accelerator_type):
            raise InputError("gpus is 0, but a GPU is asked for; give gpus: 1 or a fraction")
        if self.accelerator_type and self.device == "cpu" and not self.gpus:
            raise InputError("accelerator_type picks a GPU, but the device is cpu")
        if self.gpus and self.gpus < 0.01:
            raise InputError("gpus must be 0, or between 0.01 and 1")
        return self


class Tolerances(Frozen):
    """How much worse a trial may get before `compare` calls it a regression. Most are shares of the old figure."""

    perplexity: float = Field(default=0.005, ge=0)
    wer: float = Field(default=0.005, ge=0)
    """This is an amount, not a share."""
    memory: float = Field(default=0.05, ge=0)
    time: float = Field(default=0.2, ge=0)
    kl: float = Field(default=0.25, ge=0)
    """A rise that is smaller than `kl_noise` never counts."""
    tasks: float = Field(default=2.0, ge=0)
    """A task's score may get worse by this many standard errors of the difference."""


class Search(Frozen):
    """How the candidates of each model, dataset and bit width are raced on validation text."""

    finalists: int = Field(default=1, ge=1, le=1000)
    """How many candidates are scored in full."""
    first_windows: int = Field(default=4, ge=3, le=4096)
    """The first round has this many validation windows. Each later round doubles the total."""
    max_windows: int = Field(default=32, ge=3, le=4096)
    """The race ends after this many windows, and the candidates with the lowest mean KL become the finalists."""
    confidence: float = Field(default=0.9, ge=0.5, lt=1)
    """This is the confidence of the one-sided paired t bound that rules a candidate out."""
    margin: float = Field(default=0.05, ge=0, lt=1)
    """A candidate is dropped once it cannot be better than the leader by more than this share of its KL."""
    screen: float | None = Field(default=1.5, ge=1)
    """A fit whose error is over this many times the best is dropped before the race. None turns this off."""
    trust_forecast: bool = False
    """Under `max_size_mb`, races only the best forecasts: at most `finalists`, and none beyond `screen`."""
    budget: Seconds | None = None
    """Racing may take this much wall time. When it is up, the evidence so far picks the finalists."""
    runtime: Runtime | None = None
    """Only a trial that this runtime loads can be picked."""
    max_size_mb: float | None = Field(default=None, gt=0)
    """The pick is the trial with the lowest KL among those whose file is at most this large."""
    sizes_mb: tuple[Annotated[float, Field(gt=0)], ...] = ()
    """Several such limits, each with a pick of its own among the files that fit no smaller one."""
    cache_mb: dict[str, Annotated[float, Field(ge=0)]] = Field(default_factory=dict)
    """For each value of `kv_cache`, the memory that counts towards `max_size_mb` beside the file."""
    prefer: Literal["quality", "throughput"] = "quality"
    """`throughput` picks the narrowest activations and cache within `max_kl`, or else within a kept trial's KL."""
    max_kl: float | None = Field(default=None, gt=0)
    """The pick is the smallest file whose KL on the validation text is at most this, at `confidence`."""
    keep: Annotated[
        tuple[Annotated[dict[str, list[Any]], BeforeValidator(lambda entry: check_selector(entry, {}))], ...],
        BeforeValidator(as_list),
    ] = ()
    """Trials that match one of these selectors are scored in full, whatever the search makes of them."""

    @property
    def has_goal(self) -> bool:
        """Whether all trials of a model and dataset compete for one pick, whatever their widths."""
        return any([self.runtime, self.max_size_mb, self.sizes_mb, self.max_kl, self.prefer != "quality"])

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.max_windows < self.first_windows:
            raise InputError(
                f"max_windows ({self.max_windows}) is below first_windows ({self.first_windows})"
            )
        if self.sizes_mb and (self.max_size_mb or self.max_kl or self.prefer != "quality"):
            raise InputError("sizes_mb goes with none of max_size_mb, max_kl and prefer")
        if self.cache_mb and (self.max_kl or not self.max_size_mb):
            raise InputError("cache_mb goes with max_size_mb, and not with max_kl")
        caches = get_args(MethodConfig.model_fields["kv_cache"].annotation)
        if unknown := self.cache_mb.keys() - caches:
            raise InputError(f"cache_mb has {min(unknown)[:80]!r}; its keys are {', '.join(caches)}")
        return self
