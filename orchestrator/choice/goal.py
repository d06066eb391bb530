"""What a pick must meet, and how near a trial comes to that."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from orchestrator.choice.paired import standard_error, t_reach
from quant.errors import QuantsweepError
from quant.targets.base import read_runs_on

_LIMITS = ("max_size_mb", "max_bits", "max_kl", "max_wer", "min_accuracy")


class OutOfReachError(QuantsweepError):
    """No file that the runtime loads can meet the goal."""


@dataclass(eq=False, kw_only=True)
class Scored:
    """What a choice knows of a trial, be it a stored row or a search's candidate."""

    size_mb: float | None = None
    """If this is None, its runtimes are not known yet either."""
    has_file_size: bool = True
    """Otherwise its size in memory stands in."""
    cache_mb: float = 0.0
    """The memory of its KV cache, where that counts towards the limit on size."""
    work: tuple[int, int] = (16, 16)
    """The bits of the numbers that it multiplies, and of those in its KV cache. Fewer serve more tokens."""
    bits: float = 0.0
    runs_on: Sequence[str] = ()
    window_kl: Sequence[float] = ()
    """The KL of each window. Position i is the same window for every trial."""
    score: float | None = None
    """It is signed so that lower is better. Without one, the mean KL of the windows counts."""

    @property
    def loss(self) -> float:
        """The figure that ranks it, or infinity if there is no finite one."""
        if self.score is not None:
            return self.score
        mean = sum(self.window_kl) / len(self.window_kl) if self.window_kl else math.inf
        return mean if math.isfinite(mean) else math.inf


@dataclass(frozen=True)
class Goal:
    """The best quality within the size limits or, given a limit on quality, the smallest trial within all limits."""

    runtime: str = ""
    """Only what this runtime loads can be picked. Without one, anything can."""
    max_size_mb: float | None = None
    max_kl: float | None = None
    max_bits: float | None = None
    max_wer: float | None = None
    min_accuracy: float | None = None
    confidence: float | None = None
    """With this, the KL must be within its limit by a one-sided t bound, and not only in the mean."""
    prefer_smaller: bool = False
    """Whether the lowest KL gives way to a smaller file that the paired test cannot tell from it."""
    fastest: bool = False
    """Whether, within a limit on quality, the least `work` wins and not the smallest file."""

    @classmethod
    def of_search(cls, rules: Mapping[str, Any]) -> Self:
        """The goal in a spec's `search` section."""
        asked = {key: rules.get(key) for key in ("max_size_mb", "max_kl", "confidence")}
        fastest = rules.get("prefer") == "throughput"
        return cls(rules.get("runtime") or "", fastest=fastest, **asked)  # type: ignore[arg-type]

    @property
    def limits(self) -> dict[str, float]:
        """The limits that were given."""
        return {name: value for name in _LIMITS if (value := getattr(self, name)) is not None}

    @property
    def has_limit(self) -> bool:
        """Whether any was given."""
        return bool(self.limits)

    @property
    def options(self) -> list[str]:
        """Writes the limits as options of `quantsweep best`."""
        return [f"--{name.replace('_', '-')} {value:.12g}" for name, value in self.limits.items()]

    @property
    def max_loss(self) -> float | None:
        """The limit on quality, signed like a trial's `loss`."""
        if self.min_accuracy is not None:
            return -self.min_accuracy
        return self.max_wer if self.max_kl is None else self.max_kl

    def loads(self, trial: Scored) -> bool:
        """Whether the runtime loads it, as far as is known."""
        return trial.size_mb is None or self.runtime in ("", *read_runs_on(trial.runs_on))

    def allows(self, trial: Scored) -> bool:
        """Whether the runtime loads it and it fits, as far as is known."""
        held = trial.size_mb or 0
        if trial.cache_mb:  # a sum of whole bytes must not pass the limit by its rounding error
            held = round(held + trial.cache_mb, 9)
        sizes = (held, self.max_size_mb), (trial.bits, self.max_bits)
        return self.loads(trial) and all(most is None or size <= most for size, most in sizes)

    def upper_bound(self, trial: Scored) -> float:
        """The figure that is held to the limit on quality."""
        if self.confidence is None or trial.loss == math.inf:
            return trial.loss
        if (windows := len(trial.window_kl)) < 2:
            return math.inf
        return trial.loss + t_reach(standard_error(trial.window_kl), windows, self.confidence)

    def meets(self, trial: Scored) -> bool:
        """Whether it has been scored, and is within every limit."""
        within = self.max_loss is None or self.upper_bound(trial) <= self.max_loss
        return self.allows(trial) and trial.loss < math.inf and within

    def __str__(self) -> str:
        """The goal of a search, in words."""
        within = "" if self.max_size_mb is None else f" within {self.max_size_mb:,.12g} MB"
        best = "the fastest scheme" if self.fastest else "the smallest file"
        if self.max_kl is not None:
            return f"{best}{within} with a KL of at most {self.max_kl:.12g}"
        return (
            f"{best}{within} with no more KL than the usual choice"
            if self.fastest
            else f"the lowest KL{within}"
        )
