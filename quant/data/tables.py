"""Reads named columns from text, CSV, JSON Lines and Parquet files."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

from quant.errors import InputError, suggest

MAX_TEXT_BYTES = 256 * 2**20
TEXT_COLUMNS = ("text", "content", "sentence", "transcription", "transcript")
_DELIMITERS = ",;\t|"
_TITLE_LINES = 20


def read_text(path: Path) -> str:
    """Reads a UTF-8 file, drops its byte-order mark, and turns every kind of line end into \\n."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB; use a part of it")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 (at byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, as UTF-16 and binary files do; save it as UTF-8")
    return text


def _match(names: Iterable[str], wanted: Sequence[str]) -> str | None:
    names = list(names)
    folded = {name.strip().casefold(): name for name in reversed(names)}
    found = (want if want in names else folded.get(want.casefold()) for want in wanted)
    return next((name for name in found if name is not None), None)


def pick_column(names: Sequence[str], column: str | None, source: object) -> str:
    """Picks the text column that was asked for, or else one with a usual name, or else the only one."""
    found = _match(names, [column] if column else TEXT_COLUMNS)
    if found is not None:
        return found
    if not names:
        raise InputError(f"{source} has no column of text")
    if column:
        raise InputError(f"{source} has no text column {column!r}; {suggest(column, names)}")
    if len(names) > 1:
        raise InputError(f"{source} has no column named 'text'; set `column` to one of {', '.join(names)}")
    return names[0]


def read_csv(path: Path, columns: Sequence[Sequence[str]]) -> list[list[str]]:
    """Reads the wanted cells of each row. Each entry of `columns` lists the names that one column may have.

    The header is the first line that has all the columns, and the separator is the one that reveals them.
    """
    text = read_text(path)
    csv.field_size_limit(MAX_TEXT_BYTES)
    problems = []
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        header = next((row for row in islice(reader, _TITLE_LINES) if _has(row, columns)), None)
        if header is None:
            continue
        places = [header.index(_match(header, names) or "") for names in columns]
        *_, header_line, body = f"{text}\n".split("\n", reader.line_num)
        padded = f"{delimiter} " in header_line  # else a space after a separator belongs to the text
        try:
            return _cells(body, delimiter, padded, len(header), places, reader.line_num)
        except csv.Error as error:
            problems.append(error)  # a header of one column does not show the separator, so try the next
    if problems:
        raise InputError(f"{path}, {problems[0]}")
    needed = " and ".join(repr(names[0]) for names in columns)
    first = text.strip().partition("\n")[0][:80]
    raise InputError(f"{path} has no header with {needed} (it starts {first!r}); add one, or set `column`")


def _has(row: list[str], columns: Sequence[Sequence[str]]) -> bool:
    return all(_match(row, names) is not None for names in columns)


def _cells(
    body: str, delimiter: str, padded: bool, width: int, places: list[int], offset: int
) -> list[list[str]]:
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, strict=True, skipinitialspace=padded)
    rows = []
    try:
        for row in reader:
            if row != [""] and not "".join(row).strip():  # a lone "" is an empty text, written on purpose
                continue
            if len(row) <= max(places) or "".join(row[width:]).strip():
                raise csv.Error(
                    f"{len(row)} cells under a header of {width}; quote text that holds {delimiter!r}"
                )
            rows.append([row[place] for place in places])
    except csv.Error as error:
        raise csv.Error(f"line {offset + reader.line_num}: {error}") from None
    return rows


def read_jsonl(path: Path, column: str | None) -> list[str | None]:
    """Reads one field from the object on each line."""
    texts = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where} is not one JSON object: {error}") from None
        if not isinstance(record, dict):
            raise InputError(f'{where} is not an object such as {{"text": "..."}}')
        fields = [key for key, value in record.items() if isinstance(value, str | None)]
        column = pick_column(fields, column, where)  # so every line must have the first line's field
        texts.append(record[column])
    return texts


def read_parquet(path: Path, column: str | None) -> list[str | None]:
    """Reads one column of strings."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(path)
        strings = [field.name for field in file.schema_arrow if "string" in str(field.type).split("<")[0]]
        column = pick_column(strings, column, path)
        return collect_text(
            text for batch in file.iter_batches(1024, columns=[column]) for text in batch[0].to_pylist()
        )
    except pa.ArrowException as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None


def collect_text(texts: Iterable[str | None]) -> list[str | None]:
    """Collects rows of text, and raises an error as soon as they pass the size limit."""
    rows, size = [], 0
    for text in texts:
        size += len(text or "")
        if size > MAX_TEXT_BYTES:
            raise InputError(f"the text is over the limit of {MAX_TEXT_BYTES >> 20} MiB; use a part of it")
        rows.append(text)
    return rows
