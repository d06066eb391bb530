"""How rows and numbers are named for people."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath

from orchestrator.methods import BASE, has_one_width
from orchestrator.store.reader import Row
from orchestrator.text import printable


def trial_name(row: Row) -> str:
    """A trial within one model and dataset: `comb_15 (asinh), 4 bits, nlr_w`."""
    if row["method"] == BASE:
        return BASE
    function = row.get("function") if not row.get("imported_from") else None
    words = [
        f"{row['method']} ({function})" if function and function not in row["method"] else row["method"],
        has_one_width(row) and row["bits"] and f"{row['bits']} bits",
        row["params"] != "fixed"
        and (row["params"] if has_one_width(row) else row["params"].removeprefix("fixed_")),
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
