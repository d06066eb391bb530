"""How trials and times are written for people."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from orchestrator.methods import BASE, code_width

if TYPE_CHECKING:
    from quant.config.trial import Trial


def describe(trial: "Trial") -> str:
    """A trial as people name it: `phi wikitext comb_15 nlr 4-bit`."""
    method = trial.method
    return _name(
        trial.model.name, trial.dataset.name, method.label, trial.params_label, method.bits, method.clip
    )


def describe_row(row: Mapping[str, Any]) -> str:
    """Names a stored row in the way that `describe` names a trial."""
    return _name(row["model"], row["dataset"], row["method"], row["params"], code_width(row), row["clip"])


def _name(model: str, dataset: str, method: str, params: str, bits: int | None, clip: float | None) -> str:
    words = [model, dataset, method]
    if method != BASE:
        words += [params, f"{bits}-bit" if bits else "", f"clip={clip}" if clip else ""]
    return printable(" ".join(filter(None, words)))


def describe_progress(phase: str | None, done: int = 0, total: int = 0, detail: str | None = None) -> str:
    """A trial's phase or the pass within it, with its steps where it counts them.

    >>> describe_progress("quantize", 12, 224), describe_progress("load"), describe_progress(None)
    ('quantize 12/224', 'load', '')
    """
    phase = detail or phase
    return f"{phase} {done:,}/{total:,}" if phase and total else phase or ""


def printable(text: str) -> str:
    """Escapes line breaks and the characters that would control a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def duration(seconds: float) -> str:
    """A time in at most two units.

    >>> [duration(s) for s in (0.31, 42, 150, 7380, 200000)]
    ['0.3 s', '42 s', '2 min 30 s', '2 h 3 min', '55 h 33 min']
    """
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def rough_duration(seconds: float) -> str:
    """An estimate of a time, in one unit.

    >>> [rough_duration(s) for s in (20, 200, 1300, 9000)]
    ['1 minute', '3 minutes', '20 minutes', '2.5 hours']
    """
    if (minutes := max(1, round(seconds / 60))) >= 90:
        return f"{round(minutes / 30) / 2:g} hours"
    return count(minutes if minutes < 10 else 5 * round(minutes / 5), "minute")


def gigabytes(size: float) -> str:
    """A number of bytes: `16.1 GB`."""
    return f"{size / 1e9:.1f} GB"


def count(number: int, noun: str) -> str:
    """A number with its noun: `1 trial`, `1,200 trials`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def shorten(lines: list[str], most: int, rest: str = "and {} more") -> list[str]:
    """Keeps the first lines and counts the others in one line, unless that would save nothing."""
    return lines if len(lines) <= most + 1 else [*lines[:most], rest.format(len(lines) - most)]


def json_safe(row: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces the numbers that JSON cannot hold, infinities and NaN, with None."""

    def safe(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(safe, value))
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return {key: safe(value) for key, value in row.items()}
