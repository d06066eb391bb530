"""How rows and numbers are named for people."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from decimal import ROUND_CEILING, Context
from pathlib import PurePosixPath

from orchestrator.methods import BASE, code_width
from orchestrator.store.reader import Row
from orchestrator.text import printable


def trial_name(row: Row) -> str:
    """A trial within one model and dataset: `comb_15 (asinh), 4 bits, nlr_w`."""
    if row["method"] == BASE:
        return BASE
    function = row.get("function") if not row.get("imported_from") else None
    width = code_width(row)
    words = [
        f"{row['method']} ({function})" if function and function not in row["method"] else row["method"],
        width and f"{width} bits",
        row["params"] != "fixed" and (row["params"] if width else row["params"].removeprefix("fixed_")),
        row["clip"] and f"clip {row['clip']:g}",
    ]
    return ", ".join(word for word in words if word)


def full_name(row: Row) -> str:
    """A trial among all others."""
    return printable(f"{row['model']} on {row['dataset']}: {trial_name(row)}")


def number(value: float | None, digits: int = 4) -> str:
    """A figure with few digits, and without an exponent at the sizes that models have."""
    if value is None:
        return "–"
    if isinstance(value, int) or not value or min(10**digits - 1, 1000) <= abs(value) < 1e7:
        return f"{value:,.0f}"
    return f"{value:#.{digits}g}".rstrip(".")


def rounded_up(value: float, digits: int = 4) -> float:
    """The least number of so many digits, or the least whole number, that is a limit which the value meets.

    >>> rounded_up(105.00004), rounded_up(92.1), rounded_up(16060.2), rounded_up(-0.39127)
    (105.1, 92.1, 16061.0, -0.3912)
    """
    if not math.isfinite(value):
        return value
    precision = max(digits, len(str(int(abs(value)))))
    return float(Context(precision, ROUND_CEILING).create_decimal(str(value)))


def size_text(megabytes: float | None) -> str:
    """A size without its unit, rounded up so that the file fits a budget of the figure that is shown."""
    return number(rounded_up(megabytes)) if megabytes and math.isfinite(megabytes) else "–"


def bits_text(row: Row) -> str:
    """Its stored bits per weight, rounded up like a size. An imported row has only the width of its codes."""
    if bits := row["bits_per_weight"]:
        return f"{rounded_up(bits, 3 if bits < 10 else 4):.2f}"
    return str(row["bits"]) if row["imported_from"] and row["bits"] else "–"


def protocol_words(protocol: str | None) -> list[str]:
    """The `protocol` column as a spec would say it."""
    settings = json.loads(protocol or "{}")
    if tasks := settings.get("tasks"):
        settings["tasks"] = "+".join(PurePosixPath(task).stem if "/" in task else task for task in tasks)
    return [f"{key} {value}" for key, value in settings.items() if value is not None]


def tell_apart(rows: Iterable[Row]) -> None:
    """Lengthens `params` in place wherever rows of different trials would look the same."""
    rows = list(rows)
    _mark(
        rows,
        lambda row: (row["model"], row["dataset"], row["params"]),
        lambda row: row["calibration"] and f"_cal={row['calibration']}",
    )
    _mark(rows, _looks, lambda row: f"_k{row['trial_key'][:6]}")


def _looks(row: Row) -> tuple[object, ...]:
    setting = [row[name] for name in ("model", "dataset", "protocol", "dtype", "device_name")]
    return *setting, row["method"], row["params"], row["bits"], f"{row['clip'] or 0:g}"


def _mark(rows: list[Row], group: Callable[[Row], object], suffix: Callable[[Row], str | None]) -> None:
    groups = defaultdict(list)
    for row in rows:
        groups[group(row)].append(row)
    for members in groups.values():
        if len({suffix(row) for row in members} - {None}) > 1:
            for row in members:
                row["params"] = (row["params"] or "") + (suffix(row) or "")
