"""Adds rows. Each writer owns its files, so runs that share a folder need no lock."""

import re
import secrets
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.store.files import RUN_ID, check_format, list_files, replace_file, safe_name, writing
from orchestrator.store.schema import FORMAT_VERSION, SCHEMA

# The current file is rewritten for each row: these bound that cost, and keep the files few.
ROWS_PER_FILE = 256
BYTES_PER_FILE = 4_000_000

# pandas takes its columns from the first file by name, so names count down as formats go up.
_COUNTDOWN = 1000
_RUN_FILE = re.compile(rf"f(\d{{3}})-({RUN_ID.pattern})-[0-9a-f]{{8}}\.parquet")
_FILTERED = ["run_id", "sweep", "model", "dataset", "method", "params", "bits", "status", "created_at"]
_COLUMNS = frozenset(SCHEMA.names)


def new_file_name(run_id: str) -> str:
    """A name for a file that holds only this run's rows."""
    return f"f{_COUNTDOWN - FORMAT_VERSION:03}-{safe_name(run_id)}-{secrets.token_hex(4)}.parquet"


def run_of_file(name: str) -> str | None:
    """The one run whose rows a file holds. It is None for imported tables, later formats and files from elsewhere."""
    match = _RUN_FILE.fullmatch(name)
    return match[2] if match and _COUNTDOWN - int(match[1]) <= FORMAT_VERSION else None


def as_parquet(table: pa.Table) -> bytes:
    """The content of a file of rows."""
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, write_statistics=_FILTERED, write_page_checksum=True)
    return sink.getvalue().to_pybytes()


class RunWriter:
    """Writes one run's rows. Entering it checks that the folder can take them."""

    _path: Path
    _rows: pa.Table

    def __init__(self, results: Path, run_id: str) -> None:
        self._folder = Path(results) / "trials"
        self._run_id = run_id
        self._start_file()

    def __enter__(self) -> Self:
        for path in list_files(self._folder, ".parquet")[:1]:
            prefix = path.name.partition("-")[0]
            if len(prefix) == 4 and prefix[0] == "f" and prefix[1:].isdecimal():
                check_format(path, _COUNTDOWN - int(prefix[1:]))
        probe = self._folder / f".{secrets.token_hex(8)}.tmp"
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                probe.write_bytes(bytes(4096))
            finally:
                probe.unlink(missing_ok=True)
        return self

    def __exit__(self, *exception: object) -> None:
        """Nothing is pending: every row was on disk when `add` returned."""

    def add(self, row: Mapping[str, Any]) -> None:
        """Stores a row, which is readable at once.

        `run_id` and `created_at` are filled in, and the rest may be null.
        """
        self.add_many([row])

    def add_many(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Stores all the rows or none, at the cost of one write."""
        now = datetime.now(UTC)
        complete = [self._complete(row, now) for row in rows]
        if not complete:
            return
        table = pa.concat_tables([self._rows, pa.Table.from_pylist(complete, SCHEMA)]).combine_chunks()
        replace_file(self._path, as_parquet(table))
        self._rows = table
        if table.num_rows >= ROWS_PER_FILE or table.nbytes >= BYTES_PER_FILE:
            self._start_file()

    def _start_file(self) -> None:
        self._path = self._folder / new_file_name(self._run_id)
        self._rows = SCHEMA.empty_table()

    def _complete(self, row: Mapping[str, Any], now: datetime) -> dict[str, Any]:
        if unknown := row.keys() - _COLUMNS:
            raise KeyError(f"the store has no column {', '.join(sorted(unknown))}")
        # An error message may quote a file name that is not valid Unicode.
        error = row.get("error") and row["error"].encode(errors="backslashreplace").decode()
        run_id, created_at = row.get("run_id") or self._run_id, row.get("created_at") or now
        return {**row, "run_id": run_id, "created_at": created_at, "error": error}
