"""From a table's cells to typed values."""

import math
import re
from pathlib import Path

from orchestrator.importer.layout import read_cells
from orchestrator.store.reader import Row
from quant.errors import InputError

_LABELS = ("dataset", "method", "model", "params")
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.I | re.A)
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+(e[+-]?\d+)?", re.I | re.A)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", re.A)
_SCORES = ("accuracy", "perplexity", "wer")  # a broken model may leave these not finite
_LARGEST = {"accuracy": 1, "clip": 1, "bits": 64}


def read_table(path: Path) -> list[Row]:
    """The twelve values of each row. Anything doubtful is refused by file and line."""
    rows = read_cells(path)
    numbers = [cell for _, cells in rows for name, cell in cells.items() if name not in _LABELS]
    # Only a cell such as 0,43 or 0.43 shows what the comma in 5,542 means.
    commas = any(_DECIMAL_COMMA.fullmatch(cell) and not _THOUSANDS.fullmatch(cell) for cell in numbers)
    points = any("." in cell for cell in numbers)
    mark = None if commas == points else "," if commas else "."
    return [{name: _value(place, name, cell, mark) for name, cell in cells.items()} for place, cells in rows]


def _value(place: str, name: str, cell: str, mark: str | None) -> str | int | float:
    if not cell:
        fix = "write ---- where there are none" if name == "params" else "a metric that does not apply is 0"
        raise InputError(f"{place}: {name} is empty" + ("" if name in _LABELS[:3] else f"; {fix}"))
    if name == "method" and re.fullmatch(r"base|woq|ao_woq|comb_\d+", cell, re.I):
        return cell.lower()
    if name in _LABELS:
        return cell
    text = cell
    if mark == "," and _DECIMAL_COMMA.fullmatch(cell):
        text = cell.replace(",", ".")
    elif mark == "." and _THOUSANDS.fullmatch(cell):
        text = cell.replace(",", "")
    if not _NUMBER.fullmatch(text):
        raise InputError(f"{place}: {name} is {cell[:40]!r}; write a plain number, such as 1234.5")
    value = float(text)
    if value < 0 or value > _LARGEST.get(name, math.inf) or not (math.isfinite(value) or name in _SCORES):
        allowed = f"from 0 to {_LARGEST[name]}" if name in _LARGEST else "finite and 0 or more"
        raise InputError(f"{place}: {name} is {cell[:40]}, but must be {allowed}")
    if name == "bits" and (not value.is_integer() or not value):
        raise InputError(f"{place}: bits is {cell[:40]}, but must be a whole number above 0")
    return int(value) if name == "bits" else value
