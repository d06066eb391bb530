"""Finds the table in a file, whether it is TSV, CSV, markdown or aligned text, and cuts it into cells."""

import csv
import html
import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path

from orchestrator.store.schema import TABLE_COLUMNS
from quant.errors import InputError

MAX_BYTES = 50_000_000
MAX_ROWS = 100_000
_HEADER_WITHIN = 200  # lines

Record = tuple[int, list[str]]
"""A line's number and its cells."""

_RULE = re.compile(r"[\s|:+=-]*")
_BAR = re.compile(r"\\.|\|")
_ESCAPED = re.compile(r"\\([!-/:-@\[-`{-~])|&#?\w+;")


def read_cells(path: Path) -> list[tuple[str, dict[str, str]]]:
    """Returns each row's place in the file, for messages, and its twelve cells by column."""
    lines = _read_lines(path)
    start, header, split = _find_header(path, lines)
    if repeated := [name for name in TABLE_COLUMNS if header.count(name) > 1]:
        if split is not _markdown:
            raise InputError(f"{path}, line {start + 1}: the header names {', '.join(repeated)} twice")
        raise InputError(f"{path}, line {start + 1}: the header repeats; give each table a file of its own")
    records = split(lines, start)
    rows: list[tuple[str, dict[str, str]]] = []
    on_line: dict[int, int] = {}
    try:
        for number, cells in records:
            if not any(cells) or cells == ["```"] or _names(cells) == header:
                continue
            on_line[number] = on_line.get(number, 0) + 1
            place = f"{path}, line {number}" + (f", row {on_line[number]}" if number == start + 1 else "")
            last = max(header.index(name) for name in TABLE_COLUMNS)
            if len(cells) <= last or any(cells[len(header) :]):
                raise InputError(f"{place}: found {len(cells)} cells where the header has {len(header)}")
            if len(rows) == MAX_ROWS:
                raise InputError(f"{path} has more than {MAX_ROWS:,} rows, the most that one table may have")
            rows.append((place, {name: cells[header.index(name)] for name in TABLE_COLUMNS}))
    except csv.Error as error:
        raise InputError(f"{path}, {error}") from error
    if not rows:
        raise InputError(f"{path} has a header on line {start + 1} but no rows")
    return rows


def _read_lines(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{path} is larger than {MAX_BYTES // 10**6} MB, the most that one table may be")
        return re.split(r"\r\n|\r|\n", content.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save it as CSV or TSV in UTF-8") from error


Splitter = Callable[[list[str], int], Iterator[Record]]


def _find_header(path: Path, lines: list[str]) -> tuple[int, list[str], Splitter]:
    splitters: list[Splitter] = [*map(_delimited, "\t,;"), _markdown, _spaced]
    nearest: tuple[int, list[str]] = (0, list(TABLE_COLUMNS))
    for index, line in enumerate(lines[:_HEADER_WITHIN]):
        for split in splitters:
            try:
                header = _names(next(split([line], 0), (0, []))[1])
            except csv.Error:
                continue
            missing = [name for name in TABLE_COLUMNS if name not in header]
            if not missing:
                return index, header, split
            if len(missing) < len(nearest[1]):
                nearest = (index, missing)
    if len(nearest[1]) <= len(TABLE_COLUMNS) // 2:
        raise InputError(f"{path}, line {nearest[0] + 1}: the header lacks {', '.join(nearest[1])}")
    raise InputError(f"{path} has no header line with the columns {', '.join(TABLE_COLUMNS)}")


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s_-]+", "_", cell.strip("*`#: ").lower()) for cell in cells]


def _delimited(delimiter: str) -> Splitter:
    def split(lines: list[str], start: int) -> Iterator[Record]:
        reader = csv.reader(
            (f"{line}\n" for line in lines[start:]), delimiter=delimiter, skipinitialspace=True
        )
        number = start + 1
        try:
            for cells in reader:
                # A quote before =, +, - or @ is how a spreadsheet is told that a cell is text.
                yield number, [re.sub(r"^'(?='*[=+@-])", "", cell.strip()) for cell in cells]
                number = start + reader.line_num + 1
        except csv.Error as error:
            raise csv.Error(f"line {number}: a quote is never closed ({error})") from error

    return split


def _markdown(lines: list[str], start: int) -> Iterator[Record]:
    for number, line in enumerate(lines[start:], start + 1):
        if line.lstrip().startswith("#"):  # a heading ends the table; below it, a report has notes
            yield from _after_heading(lines, number)
            return
        cells = _between_bars(line)
        if "|" in line or _looks_like_row(line):
            # Where the line breaks were lost, the rule under the header tells how long a row is.
            width = next((i for i, cell in enumerate(cells) if re.fullmatch(r":?-+:?", cell)), 0) - 1
            flattened = width >= len(TABLE_COLUMNS) and len(cells) > 2 * width
            step = width + 1 if flattened else max(len(cells), 1)
            for first in range(0, len(cells), step):
                row = cells[first : first + (width if flattened else step)]
                if not all(_RULE.fullmatch(cell) for cell in row):
                    yield number, [_unescape(cell) for cell in row]


def _after_heading(lines: list[str], start: int) -> Iterator[Record]:
    """Reads further tables with the same columns, under headings of their own, as part of the first."""
    for index in range(start, len(lines)):
        if set(TABLE_COLUMNS) <= set(_names(_between_bars(lines[index]))):
            yield from _markdown(lines, index)
            return


def _looks_like_row(line: str) -> bool:
    return len(re.findall(r"(?<!\S)[\d.]+(?!\S)", line)) >= len(TABLE_COLUMNS) // 2


def _between_bars(line: str) -> list[str]:
    line = line.strip()
    cuts = [-1, *(found.start() for found in _BAR.finditer(line) if found[0] == "|"), len(line)]
    cells = [line[left + 1 : right].strip() for left, right in pairwise(cuts)]
    return cells[line.startswith("|") : -1 if len(cells) > 1 and not cells[-1] else None]


def _unescape(cell: str) -> str:
    return _ESCAPED.sub(lambda found: found[1] or html.unescape(found[0]), cell)


def _spaced(lines: list[str], start: int) -> Iterator[Record]:
    """Splits values that are separated by spaces, even if they all stand in one markdown cell."""
    for number, line in enumerate(lines[start:], start + 1):
        if not _RULE.fullmatch(line):
            yield number, line.strip("| \t").split()
