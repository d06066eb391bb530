"""Reads the records of text, JSON and Parquet files, from the start or from places spread over the file."""

import contextlib
import io
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, TextIO

from quant.data.columns import Record
from quant.errors import InputError

MAX_TEXT_BYTES = 256 * 2**20
BLOCK_CHARACTERS = 4096
Records = Iterator[tuple[str, Record]]
"""Each record comes with its place, such as "line 7"."""
Columns = Sequence[str] | None
"""The columns that are needed. A table may give others too."""


class Table(ABC):
    """Rows that are read only as far as they are asked for."""

    separator = "\n\n"
    """What stands between two rows in the text that they make."""
    source: object
    file_bytes = 0
    """The size of a file that is not compressed, which is known without reading it."""
    extent: int
    """Its length in the unit by which it can be entered: bytes, rows or groups of rows."""

    def records(self, columns: Columns = None) -> Records:
        """All records, in order."""
        return self._from(0, self.extent, columns)

    def stretches(self, count: int, columns: Columns) -> Iterator[Records]:
        """The records from each of `count` places on, spread as evenly as the format allows."""
        return (self._from(*ends, columns) for ends in equal_parts(self.extent, count))

    @abstractmethod
    def _from(self, start: int, stop: int, columns: Columns) -> Records:
        """The records between two places of its extent."""


class LineFile(Table):
    """A UTF-8 file, read without its byte-order mark and with every kind of line end as \\n."""

    def __init__(self, path: Path) -> None:
        self.path = self.source = path
        self.file_bytes = self.extent = path.stat().st_size

    def open(self) -> TextIO:
        return self.path.open(encoding="utf-8-sig", errors="surrogateescape")

    def checked(self, text: str, place: str) -> str:
        """Refuses what was not UTF-8."""
        if "\0" in text:
            raise InputError(f"{self.path} holds NUL bytes, as UTF-16 and binary files do; save it as UTF-8")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f"{self.path} is not UTF-8 ({place}); save it as UTF-8") from None
        return text

    def lines(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[str, str]]:
        """The lines that begin after the byte `start` and up to about the byte `stop`, each with its place."""
        with self.open() as file:
            at = start
            if start:
                file.buffer.seek(start)
                at += len(file.readline(MAX_TEXT_BYTES).encode(errors="surrogateescape"))
            for number, line in enumerate(iter(lambda: file.readline(MAX_TEXT_BYTES), ""), start=1):
                if stop is not None and at > stop:
                    return
                place = f"line {number}" + (f" after byte {start}" if start else "")
                yield place, self.checked(line, place)
                at += 0 if stop is None else len(line.encode())


class TextFile(LineFile):
    """One text. Its rows are blocks, which end with a line or else with a word."""

    separator = ""

    def records(self, columns: Columns = None) -> Records:
        line = 1
        with self.open() as file:
            for block in blocks(file, BLOCK_CHARACTERS):
                place = f"at or after line {line}"
                yield place, {"text": self.checked(block, place)}
                line += block.count("\n")

    def _from(self, start: int, stop: int, columns: Columns) -> Records:
        place, left = f"after byte {start}", stop - start
        with self.open() as file:
            file.buffer.seek(start)
            for number, block in enumerate(blocks(file, BLOCK_CHARACTERS)):
                if (left := left - len(block.encode(errors="surrogateescape"))) < 0:
                    return
                if number or not start:  # the first may begin within a character
                    yield place, {"text": self.checked(block, place)}


def blocks(file: TextIO | io.StringIO, size: int) -> Iterator[str]:
    """Cuts a text into pieces of about `size` characters, between lines or words where it has them."""
    carried = ""
    while block := carried + file.read(size) + (rest := file.readline(BLOCK_CHARACTERS)):
        within_line = len(rest) == BLOCK_CHARACTERS and not rest.endswith("\n")
        cut = len(block) - len(rest) + (rest.rfind(" ") + 1 or len(rest)) if within_line else len(block)
        yield block[:cut]
        carried = block[cut:]


class JsonLines(LineFile):
    """One object on each line."""

    def _from(self, start: int, stop: int, columns: Columns) -> Records:
        for place, line in self.lines(start, stop):
            if line.strip():
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError) as error:
                    raise InputError(f"{self.path}, {place} is not one JSON object: {error}") from None
                yield place, _as_record(record, self.path, place)


def _as_record(record: Any, source: object, place: str) -> Record:
    if not isinstance(record, dict):
        raise InputError(f'{source}, {place} is not an object such as {{"text": "..."}}')
    return record


class RecordList(Table):
    """Records that are in memory."""

    def __init__(self, source: object, rows: Sequence[Any]) -> None:
        self.source, self._rows, self.extent = source, rows, len(rows)

    def _from(self, start: int, stop: int, columns: Columns) -> Records:
        for index in range(start, stop):
            yield (place := f"item {index + 1}"), _as_record(self._rows[index], self.source, place)


def json_table(path: Path) -> Table:
    """People save both a list of objects and an object on each line under either suffix."""
    table = JsonLines(path)
    with table.open() as file:
        if not file.read(BLOCK_CHARACTERS).lstrip().startswith("["):
            return table
    if table.file_bytes > MAX_TEXT_BYTES:
        raise InputError(f"{path} is one JSON list of over {MAX_TEXT_BYTES >> 20} MiB; save it as JSON Lines")
    try:
        return RecordList(path, json.loads("".join(line for _, line in table.lines())))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is neither one JSON list nor an object on each line: {error}") from None


def equal_parts(size: int, count: int) -> Iterator[tuple[int, int]]:
    """The start and stop of each of `count` equal parts."""
    return pairwise(size * n // count for n in range(count + 1))


class ParquetFile(Table):
    """It can be entered only at the start of a row group."""

    def __init__(self, path: Path) -> None:
        import pyarrow.parquet as pq

        self.source = path
        with self._readable():
            self._file = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        self.extent = self._file.num_row_groups

    @contextlib.contextmanager
    def _readable(self) -> Iterator[None]:
        import pyarrow as pa

        try:
            yield
        except (pa.ArrowException, UnicodeDecodeError) as error:
            raise InputError(f"{self.source} is not a readable Parquet file: {error}") from None

    def stretches(self, count: int, columns: Columns) -> Iterator[Records]:
        entries = max(1, min(count, self.extent))
        groups = equal_parts(self.extent, entries)
        for (start, stop), (first, last) in zip(groups, equal_parts(count, entries), strict=True):
            yield from [self._from(start, stop, columns)] * (last - first)

    def _from(self, start: int, stop: int, columns: Columns) -> Records:
        names = columns and [name for name in self._file.schema_arrow.names if name in columns]
        number = sum(self._file.metadata.row_group(group).num_rows for group in range(start))
        with self._readable():
            for group in range(start, stop):
                for batch in self._file.iter_batches(128, [group], names, use_threads=False):
                    for record in batch.to_pylist():
                        number += 1
                        yield f"row {number}", record
