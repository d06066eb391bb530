"""The texts or conversations of a table, and the parts of them that are scored and calibrated on."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from quant.data import tables
from quant.data.chats import Chat
from quant.data.columns import ChatColumns, choose_columns
from quant.data.corpus import ChatData, TextData, evenly_spaced
from quant.data.overlap import without_overlap
from quant.data.tables import Records, Table
from quant.errors import InputError

Row = str | Chat
HELD_OUT = 5
"""One row in so many is held out."""
WHOLE_CALIBRATION = 128 * 2**20
"""A calibration text up to this size is used whole. Of a longer one, a sample is read."""
_STRETCH, _FEWEST_STRETCHES = 64 * 2**10, 32
_CHARACTERS_PER_TOKEN = 64  # far more than any text has
_CHAT_CHARACTERS = 4096  # a conversation may be cut, so it is not relied on for more than these
_FIRST_ROWS = 100


class Rows:
    """A table with its columns chosen."""

    def __init__(self, table: Table, column: str | None) -> None:
        self.table, self.source = table, table.source
        first = [record for _, record in islice(table.records(), _FIRST_ROWS)]
        if not first:
            raise InputError(f"{self.source} is empty")
        self.columns = choose_columns(first, column, self.source)
        self.chats = isinstance(self.columns, ChatColumns)

    def __iter__(self) -> Iterator[Row]:
        return self._read(self.table.records(self.columns.names))

    def _read(self, records: Records) -> Iterator[Row]:
        for place, record in records:
            try:
                row = self.columns.read(record)
                _encoded(row or "")
            except InputError as error:
                raise InputError(f"{self.source}, {place}: {error}") from None
            except UnicodeEncodeError as error:  # JSON can hold half of a surrogate pair
                found = error.object[error.start]
                raise InputError(
                    f"{self.source}, {place} holds {found!r}, which is not a character"
                ) from None
            if row is not None:
                yield row

    def scored(self, hold_out: bool, max_tokens: int | None, max_samples: int | None) -> TextData | ChatData:
        """The rows that are scored. With `max_tokens`, only a start that surely holds them is kept."""
        rows = iter(self)
        if hold_out:
            first, cutoff = self._first_with_cutoff(rows)
            rows = (row for row in chain(first, rows) if _draw(row) >= cutoff)
        if self.chats:
            rows = islice(rows, max_samples)
        enough = max_tokens and max(_STRETCH * _FEWEST_STRETCHES, max_tokens * _CHARACTERS_PER_TOKEN)
        kept, size, counted = [], 0, 0
        if enough or self.chats or self.table.file_bytes <= tables.MAX_TEXT_BYTES:
            for row in rows:
                kept.append(row)
                size += len(row)
                counted += min(len(row), _CHAT_CHARACTERS) if self.chats else len(row)
                if enough and counted >= enough:
                    return self._data(kept) if self.chats else self._start(kept, rows, hold_out)
                if size > tables.MAX_TEXT_BYTES:
                    break
            else:
                return self._data(kept)
        raise InputError(
            f"{self.source} is over the limit of {tables.MAX_TEXT_BYTES >> 20} MiB for what is scored; "
            "set eval.max_tokens, or a lower one"
        )

    def _start(self, kept: Sequence[Row], rest: Iterator[Row], hold_out: bool) -> TextData:
        """A text that could be scored whole has one fingerprint, however much of it is scored."""
        text = self.table.separator.join(map(str, kept))
        if hold_out or self.table.file_bytes > tables.MAX_TEXT_BYTES:
            return TextData(text, cut_short=True)
        whole, size, more = hashlib.sha256(text.encode()), sum(map(len, kept)), False
        for row in rest:
            whole.update(f"{self.table.separator}{row}".encode())
            size, more = size + len(row), True
            if size > tables.MAX_TEXT_BYTES:
                return TextData(text, cut_short=True)
        return TextData(text, more, whole.digest())

    def calibration(self, windows: int) -> TextData | ChatData:
        """All rows, or of many a sample that is spread over the table and holds enough for these windows."""
        count = _stretches(windows)
        if self._within(count * _STRETCH if self.chats else WHOLE_CALIBRATION):
            return self._data(list(self))
        stretches = self.table.stretches(count, self.columns.names)
        found = [_take(self._read(records), _STRETCH) for records in stretches]
        if self.chats:
            return self._data(list(chain.from_iterable(found)))
        return self._data([self.table.separator.join(map(str, rows))[:_STRETCH] for rows in found], "\n\n")

    def _within(self, limit: int) -> bool:
        if self.table.file_bytes > tables.MAX_TEXT_BYTES:
            return False
        size = 0
        return all((size := size + len(row)) <= limit for row in self)

    def held_out(self, windows: int, scored: TextData | ChatData) -> TextData | ChatData:
        """The first held-out rows, as many as calibration reads, less any that repeat what is scored."""
        rows = iter(self)
        first, cutoff = self._first_with_cutoff(rows)
        held = _take(
            (row for row in chain(first, rows) if _draw(row) < cutoff), _stretches(windows) * _STRETCH
        )
        if not (apart := without_overlap(held, scored)):
            raise InputError(
                f"every held-out part of {self.source} repeats a part that is scored; "
                "give a more varied file or, in a spec, name other data, as in `calibration: {path: ./other.txt}`"
            )
        return self._data(apart)

    def _first_with_cutoff(self, rows: Iterator[Row]) -> tuple[list[Row], float]:
        first = _take(rows, _STRETCH * _FEWEST_STRETCHES // 4, _FIRST_ROWS)
        return first, cutoff([row for row in first if _encoded(row).strip()], self.source)

    def _data(self, rows: Sequence[Row], separator: str | None = None) -> TextData | ChatData:
        if chats := tuple(row for row in rows if isinstance(row, Chat)):
            return ChatData(chats)
        text = (self.table.separator if separator is None else separator).join(map(str, rows))
        if not text or text.isspace():
            raise InputError(f"{self.source} is empty")
        return TextData(text)


def cutoff(rows: Iterable[Row], source: object) -> float:
    """The draw below which a row is held out. It moves only where chance would hold out too few or too many."""
    draws = sorted(set(map(_draw, rows)))
    if len(draws) < 2:
        raise InputError(
            f"{source} is too small to hold a part of it out for calibration or search; "
            "give a longer file or, in a spec, name other data, as in `calibration: {path: ./other.txt}`"
        )
    return min(max(1 / HELD_OUT, draws[max(1, len(draws) // 8)]), draws[max(1, len(draws) // 3)])


def choose_clips(transcripts: Sequence[str], source: object, held: bool, count: int | None) -> list[int]:
    """The first `count` clips that are scored, or `count` evenly spaced ones of those that are held out."""
    below = cutoff(transcripts, source)
    part = [index for index, text in enumerate(transcripts) if (_draw(text) < below) == held]
    return [part[index] for index in evenly_spaced(len(part), count or 0)] if held else part[:count]


def _draw(row: Row) -> float:
    """A number from 0 to 1 that depends only on the row, so its side does not change as others come and go."""
    return int.from_bytes(hashlib.sha256(_encoded(row)).digest()[:6]) / 2**48


def _encoded(row: Row) -> bytes:
    return (row.encoded if isinstance(row, Chat) else row).encode()


def _stretches(windows: int) -> int:
    return min(max(_FEWEST_STRETCHES, windows), WHOLE_CALIBRATION // _STRETCH)


def _take(rows: Iterator[Row], characters: int, fewest: int = 1) -> list[Row]:
    taken = []
    for row in rows:
        taken.append(row)
        if (characters := characters - len(row)) <= 0 and len(taken) >= fewest:
            break
    return taken
