"""Adds rows. Each writer owns its files, so runs that share their results need no lock."""

import re
import secrets
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, Self

import pyarrow as pa

from orchestrator.store.files import RUN_ID, StoreError, check_format, safe_name
from orchestrator.store.location import Location, locate
from orchestrator.store.place import Compacted, Place
from orchestrator.store.schema import FORMAT_VERSION, SCHEMA, as_parquet

# In a folder, the current file is rewritten for each row: these bound that cost, and keep the files few.
ROWS_PER_FILE = 256
BYTES_PER_FILE = 4_000_000

# pandas takes its columns from the first file by name, so names count down as formats go up.
_COUNTDOWN = 1000
_RUN_FILE = re.compile(rf"f(\d{{3}})-({RUN_ID.pattern})-[0-9a-f]{{8}}\.parquet")
_COLUMNS = frozenset(SCHEMA.names)


def new_file_name(run_id: str) -> str:
    """A name for a file that holds only this run's rows."""
    return f"f{_COUNTDOWN - FORMAT_VERSION:03}-{safe_name(run_id)}-{secrets.token_hex(4)}.parquet"


def run_of_file(name: str) -> str | None:
    """The one run whose rows a file holds. It is None for imported tables, later formats and files from elsewhere."""
    match = _RUN_FILE.fullmatch(name)
    return match[2] if match and _COUNTDOWN - int(match[1]) <= FORMAT_VERSION else None


def compact_rows(results: Location) -> Compacted:
    """Joins the parts of a bucket's rows. Runs and our own readers may go on meanwhile, but plain readers may not."""
    folder = locate(results) / "trials"
    _check_newest_format(folder)
    return folder.compact()


def _check_newest_format(folder: Place) -> None:
    for path in folder.files(".parquet")[:1]:
        prefix = path.name.partition("-")[0]
        if len(prefix) == 4 and prefix[0] == "f" and prefix[1:].isdecimal():
            check_format(path, _COUNTDOWN - int(prefix[1:]))


class RunWriter:
    """Writes one run's rows. Entering it checks that the folder can take them."""

    _path: Place
    _rows: pa.Table

    def __init__(self, results: Location, run_id: str) -> None:
        self._folder = locate(results) / "trials"
        self._run_id = run_id
        self._start_file()

    def __enter__(self) -> Self:
        _check_newest_format(self._folder)
        self._folder.check_writable()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Seals the last file. Nothing is pending, since every row was stored when `add` returned."""
        last = self._path
        self._start_file()  # for a row that comes late
        if not isinstance(error, StoreError):
            last.seal()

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
        added = pa.Table.from_pylist(complete, SCHEMA)
        table = pa.concat_tables([self._rows, added]).combine_chunks()
        self._path.extend(lambda: as_parquet(added), lambda: as_parquet(table))
        self._rows = table
        if table.num_rows >= ROWS_PER_FILE or table.nbytes >= BYTES_PER_FILE:
            full = self._path
            self._start_file()
            full.seal()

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
