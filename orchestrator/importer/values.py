"""From a table's cells to typed values."""

import math
import re
import unicodedata
from collections import Counter
from pathlib import Path

from orchestrator.importer.layout import read_cells
from orchestrator.methods import BASE
from orchestrator.store.reader import Row
from orchestrator.store.schema import COST_COLUMNS
from quant.errors import InputError

_LABELS = ("dataset", "method", "model", "params")
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.I | re.A)
# By decimal mark: a number that is written with it, its thousands perhaps set apart.
_WRITTEN = {
    ".": re.compile(r"(\d+|[1-9]\d{0,2}([, \xa0\u202f]\d{3})+)(\.\d*)?(e[+-]?\d+)?", re.I | re.A),
    ",": re.compile(r"(\d+|[1-9]\d{0,2}([. \xa0\u202f]\d{3})+)(,\d*)?(e[+-]?\d+)?", re.I | re.A),
}
# The twelve-column format writes these labels in any case. An import's id depends on this list.
_ANY_CASE = re.compile(r"base|woq|ao_woq|comb_\d+", re.I)
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f]")
_SCORES = ("accuracy", "perplexity", "wer")  # a broken model may leave these not finite
_LARGEST = {"accuracy": 1, "clip": 1, "bits": 64}


def read_table(path: Path) -> list[Row]:
    """Returns the twelve values of each row. A doubtful cell is refused with its file and line."""
    rows = read_cells(path)
    # Only a cell such as 0,43 or 0.43 shows what the comma in 5,542 means.
    votes: Counter[str] = Counter()
    for cell in (cell for _, cells in rows for name, cell in cells.items() if name not in _LABELS):
        fitting = [mark for mark, pattern in _WRITTEN.items() if pattern.fullmatch(cell)]
        votes.update(fitting if len(fitting) == 1 else ())
    mark = "," if votes[","] > votes["."] else "."
    values = [
        {name: _value(place, name, cell, mark) for name, cell in cells.items()} for place, cells in rows
    ]
    for column in ("model", "dataset"):
        _respell(values, column)
    return values


def _respell(rows: list[Row], column: str) -> None:
    """Gives labels the base row's spelling, so that `WikiText` is judged against the base row of `wikitext`."""

    def loosely(label: str) -> str:
        return unicodedata.normalize("NFKC", label).casefold().rstrip(".")

    with_base = {row[column] for row in rows if row["method"] == BASE}
    spellings = {loosely(label): label for label in sorted(with_base)}
    for row in rows:
        if row[column] not in with_base:
            row[column] = spellings.get(loosely(row[column]), row[column])


def _value(place: str, name: str, cell: str, mark: str) -> str | int | float | None:
    if not cell and name in COST_COLUMNS:
        return None  # as our own tables write a time or memory that was not measured
    if not cell:
        fix = "write ---- where there are none" if name == "params" else "a metric that does not apply is 0"
        raise InputError(f"{place}: {name} is empty" + ("" if name in _LABELS[:3] else f"; {fix}"))
    if name == "method" and _ANY_CASE.fullmatch(cell):
        return cell.lower()
    if name in _LABELS:
        if _CONTROL.search(cell):
            raise InputError(f"{place}: {name} is {cell[:40]!r}, which holds a control character")
        return cell
    text = cell
    if _WRITTEN[mark].fullmatch(cell):
        text = re.sub(rf"[^\w{mark}+-]", "", cell).replace(",", ".")
    elif any(pattern.fullmatch(cell) for pattern in _WRITTEN.values()):
        raise InputError(f"{place}: {name} is {cell[:40]!r}, but the file's decimal mark is {mark!r}")
    if not _NUMBER.fullmatch(text):
        raise InputError(f"{place}: {name} is {cell[:40]!r}; write a plain number, such as 1234.5")
    value = float(text)
    if value < 0 or value > _LARGEST.get(name, math.inf) or not (math.isfinite(value) or name in _SCORES):
        allowed = f"from 0 to {_LARGEST[name]}" if name in _LARGEST else "finite and 0 or more"
        raise InputError(f"{place}: {name} is {cell[:40]}, but must be {allowed}")
    if name == "bits" and (not value.is_integer() or not value):
        raise InputError(f"{place}: bits is {cell[:40]}, but must be a whole number above 0")
    return int(value) if name == "bits" else value
