"""Statistics of two rows that were scored on the same windows or clips."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from orchestrator.store.reader import Row

_LEAST_KL = 1e-12  # stands in for a KL of 0, which has no logarithm


@dataclass(frozen=True)
class Difference:
    """One score minus another, with the standard error of the paired differences."""

    mean: float
    stderr: float
    pairs: int

    @property
    def interval(self) -> tuple[float, float]:
        """Student's 95% interval."""
        reach = t_reach(self.stderr, self.pairs, 0.975)
        return self.mean - reach, self.mean + reach


def t_reach(stderr: float, samples: int, confidence: float) -> float:
    """How far Student's one-sided bound lies from a mean."""
    from scipy.special import stdtrit

    return float(stdtrit(samples - 1, confidence)) * stderr


def standard_error(values: Sequence[float] | None) -> float:
    """That of the mean of finite values, or 0 if there are fewer than two."""
    return statistics.stdev(values) / math.sqrt(len(values)) if values and len(values) > 1 else 0.0


def log_kl_ratio(row: Row, other: Row) -> Difference | None:
    """Returns the mean log of `row`'s KL over `other`'s, window by window, or None with fewer than two pairs.

    KL differs many times over between windows, so a few hard ones would decide a test on plain differences.
    """
    logs = [np.log(np.maximum(each.get("window_kl") or [], _LEAST_KL)).tolist() for each in (row, other)]
    return difference("kl_divergence", {"window_kl": logs[0]}, {"window_kl": logs[1]})


def kl_ratio(row: Row, other: Row) -> Difference | None:
    """Returns `row`'s KL over `other`'s, with its standard error by the delta method."""
    if not other.get("window_kl") or not other["kl_divergence"]:
        return None
    ratio = row["kl_divergence"] / other["kl_divergence"]
    gap = difference("kl_divergence", row, {"window_kl": [ratio * kl for kl in other["window_kl"]]})
    return gap and Difference(ratio, gap.stderr / other["kl_divergence"], gap.pairs)


def difference(column: str, row: Row, other: Row) -> Difference | None:
    """Returns `row` minus `other` in `perplexity`, `kl_divergence` or `wer`, or None with fewer than two pairs."""
    parts = {"perplexity": "window_nll", "kl_divergence": "window_kl", "wer": "clip_errors"}.get(column)
    if parts is None or not row.get(parts) or not other.get(parts):
        return None
    pairs = len(row[parts])
    if pairs < 2 or len(other[parts]) != pairs:
        return None
    gaps = np.asarray(row[parts], float) - np.asarray(other[parts], float)
    if not np.isfinite(gaps).all():
        return None
    if column == "wer":  # a ratio of sums, in which long clips weigh more
        words = np.asarray(row["clip_words"], float)
        if not words.any():
            return None
        mean = gaps.sum() / words.sum()
        spread = (gaps - mean * words).std(ddof=1) / words.mean()
    else:
        mean, spread = gaps.mean(), gaps.std(ddof=1)
    if column == "perplexity":  # from loss to perplexity, by the delta method
        mean, spread = row[column] - other[column], spread * row[column]
    return Difference(float(mean), float(spread) / math.sqrt(pairs), pairs)
