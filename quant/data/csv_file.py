"""Reads CSV files as spreadsheets and people save them, and refuses those that could be misread."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from quant.data.columns import is_prose, match
from quant.data.tables import MAX_TEXT_BYTES, Columns, LineFile, Records
from quant.errors import InputError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a file of one column, in which a comma is part of the text
_TITLE_ROWS, _FIRST_ROWS = 20, 60
_NAME = re.compile(r"[^\W\d][\w.-]{0,39}")
_NUMBER = re.compile(r"[-+]?[\d.,]*\d")
Names = Sequence[Sequence[str]]
"""For each column that is wanted, the names that it may have."""


class _Row(NamedTuple):
    cells: list[str]
    line: int
    """The number of its last line."""

    @property
    def width(self) -> int:
        """Its cells up to the last that is filled."""
        return max((place + 1 for place, cell in enumerate(self.cells) if cell.strip()), default=0)

    @property
    def only_names(self) -> bool:
        return all(_NAME.fullmatch(cell.strip()) for cell in self.cells if cell.strip())

    @property
    def has_number(self) -> bool:
        return any(_NUMBER.fullmatch(cell.strip()) for cell in self.cells)

    def has(self, wanted: Names) -> bool:
        return all(match(self.cells, names) is not None for names in wanted)


class CsvFile(LineFile):
    """The header is the first row with the columns of any of `wanted`, or else the row that opens the table."""

    def __init__(self, path: Path, *wanted: Names) -> None:
        super().__init__(path)
        csv.field_size_limit(MAX_TEXT_BYTES)
        starts = {delimiter: self._first_rows(delimiter) for delimiter in _DELIMITERS}
        self._delimiter, header, below = self._find_header(starts, wanted)
        self._header_lines, self._width = header.line, header.width
        self.names = [cell.strip() for cell in header.cells[: header.width]]
        header_line = next(islice(self.lines(), header.line - 1, None))[1]
        self._padded = f"{self._delimiter} " in header_line  # else such a space belongs to the text
        # Empty cells beyond the names are padding only where the header has them, or every row.
        counts = {len(row.cells) for row in below}
        self._counts = {header.width, len(header.cells), *(counts if len(counts) == 1 else ())}
        if len(header.cells) == 1:
            self._delimiter = _NO_DELIMITER

    def _first_rows(self, delimiter: str) -> list[_Row]:
        lines = (line for _, line in islice(self.lines(), 10_000))
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = (_Row(cells, reader.line_num) for cells in reader)
        return list(islice((row for row in rows if row.width), _FIRST_ROWS))

    def _find_header(
        self, starts: dict[str, list[_Row]], wanted: Sequence[Names]
    ) -> tuple[str, _Row, list[_Row]]:
        named = [
            (delimiter, row, rows[place + 1 :])
            for delimiter, rows in starts.items()
            for place, row in enumerate(rows[:_TITLE_ROWS])
            if any(map(row.has, wanted)) and not _is_data(row, rows[:place])
        ]
        named.sort(key=lambda found: (found[1].line, -len(found[1].cells)))
        tables = [table for delimiter, rows in starts.items() if (table := _table(delimiter, rows))]
        if named and named[0][1].width > 1:
            return named[0]
        # A lone word may be a title above a table of several columns, or a cell within one.
        for delimiter, row, below in [*named, *tables]:
            fitting = sum(len(other.cells) >= row.width for other in below)
            if row.width > 1 and row.only_names and 2 * fitting > len(below):
                return delimiter, row, below
        if named or tables:
            return (named or tables)[0]
        rows = starts[","]
        if not rows:
            raise InputError(f"{self.path} is empty")
        if rows[0].width == 1 and rows[0].only_names and is_prose(row.cells[0] for row in rows[1:]):
            return ",", rows[0], rows[1:]
        needed = " and ".join(repr(names[0]) for names in wanted[0])
        first = ",".join(rows[0].cells)[:80]
        raise InputError(
            f"{self.path} has no header with {needed} (it starts {first!r}); add one, or set `column`"
        )

    def records(self, columns: Columns = None) -> Records:
        return self._parsed(islice(self.lines(), self._header_lines, None))

    def _from(self, start: int, stop: int, columns: Columns) -> Records:
        # A line may lie within a quoted cell, so this starts at the first one from which rows can be read.
        skip = 0 if start else self._header_lines
        for more in range(1000 if start else 0):
            with suppress(InputError):
                list(islice(self._parsed(islice(self.lines(start), more, None)), 8))
                skip = more
                break
        left = stop - start
        for place, record in self._parsed(islice(self.lines(start), skip, None)):
            if (left := left - sum(len(cell.encode()) + 1 for cell in record.values())) < 0:
                return
            yield place, record

    def _parsed(self, lines: Iterator[tuple[str, str]]) -> Records:
        places: list[str] = []

        def noting_places() -> Iterator[str]:
            for place, line in lines:
                places.append(place)
                yield line

        reader = csv.reader(
            noting_places(), delimiter=self._delimiter, strict=True, skipinitialspace=self._padded
        )
        try:
            for cells in reader:
                if cells == [""] or "".join(cells).strip():  # a lone "" is an empty text, written on purpose
                    self._check_width(cells)
                    record: dict[str, str] = {}
                    for name, cell in zip(self.names, cells, strict=False):
                        record.setdefault(name, cell)
                    yield places[0], record
                places.clear()
        except csv.Error as error:
            raise InputError(f"{self.path}, {places[0]}: {error}") from None

    def _check_width(self, cells: list[str]) -> None:
        if (
            len(cells) < self._width
            or len(cells) not in self._counts
            or "".join(cells[self._width :]).strip()
        ):
            cure = f"quote text that holds {self._delimiter!r} or a line break"
            raise csv.Error(f"{len(cells)} cells under a header of {self._width}; {cure}")


def _is_data(row: _Row, above: Sequence[_Row]) -> bool:
    """Whether a row with a wanted name in it only continues a table that began above it."""
    alike = [other for other in above if other.width > 1 and len(other.cells) == len(row.cells)]
    if row.width == 1 and len(row.cells) == 1:
        return len(above) > 1 and above[0].only_names and above[-1].line == row.line - 1
    if not alike:
        return False
    if not row.only_names:
        return row.has_number or alike[-1].line == row.line - 1
    return alike[-1].line == row.line - 1 and _could_be_header(alike[0]) and alike[0].width == row.width


def _could_be_header(row: _Row) -> bool:
    return not row.has_number and all(len(cell.split()) <= 2 and ":" not in cell for cell in row.cells)


def _table(delimiter: str, rows: list[_Row]) -> tuple[str, _Row, list[_Row]] | None:
    """The first row of several cells, if it reads as names and the rows under it have its shape."""
    place = next((place for place, row in enumerate(rows[:_TITLE_ROWS]) if row.width > 1), None)
    if place is None:
        return None
    header, below = rows[place], rows[place + 1 :]
    fitting = sum(len(row.cells) >= header.width for row in below)
    if _could_be_header(header) and 2 * fitting > len(below):
        return delimiter, header, below
    return None
