"""Adds the rows of another folder that the store lacks."""

from pathlib import Path

import pyarrow as pa

from orchestrator.importer.rows import free_name
from orchestrator.merge.outcome import Merged
from orchestrator.store.place import Lock, Place
from orchestrator.store.reader import Row, among, read_file, read_rows
from orchestrator.store.schema import SCHEMA, as_parquet
from orchestrator.store.writer import new_file_name

_IDENTITY = ("run_id", "trial_key", "trial_id", "created_at")


def merge_rows(source: Place, results: Place, merged: Merged, lock: Lock) -> None:
    """A measured row is known by its run, trial and time, and an imported table by its content."""
    index = read_rows(results, [*_IDENTITY, "imported_from"]).to_pylist()
    known = set(map(_identity, index))
    tables = {row["run_id"]: row["imported_from"] for row in index if row["imported_from"]}
    earlier = set(tables)
    for path in (source / "trials").files(".parquet"):
        try:
            content = path.read()  # once, since a running sweep may replace the file
            table = read_file(path, pa.BufferReader(content), SCHEMA, None)
        except (OSError, ValueError, pa.ArrowException) as error:
            cause = str(error).partition("\n")[0][:160]
            merged.unreconciled.append(
                f"{path} is damaged or unreadable ({cause}), so its rows are left out."
            )
            continue
        twin = results / "trials" / path.name
        if (taken := twin.exists()) and twin.read() == content:
            merged.known_rows += len(table)
            continue
        rows, new, repeated = table.to_pylist(), [], []
        for row in rows:
            if row["run_id"] in earlier:
                merged.known_rows += 1
            elif _identity(row) in known:
                repeated.append(row)
            else:
                known.add(_identity(row))
                new.append(_named(row, tables, merged) if row["imported_from"] else row)
        lock.confirm()
        if list(map(id, new)) == list(map(id, rows)) and not taken:
            twin.write(content)
        elif new:
            runs = {row["run_id"] for row in new}
            name = new_file_name(str(runs.pop()) if len(runs) == 1 else "merged")
            (results / "trials" / name).write(as_parquet(pa.Table.from_pylist(new, SCHEMA)))
        merged.rows += len(new)
        if repeated:
            _compare(path, repeated, results, merged)


def _identity(row: Row) -> tuple[object, ...]:
    return tuple(row[name] for name in _IDENTITY)


def _named(row: Row, tables: dict[str, str], merged: Merged) -> Row:
    """Gives an imported table another name if a different table has its own, as `import` does."""
    old = row["imported_from"]
    if row["run_id"] not in tables:
        taken = {name.casefold() for name in tables.values()}
        tables[row["run_id"]] = free_name(Path(old), taken) if old.casefold() in taken else old
        if tables[row["run_id"]] != old:
            merged.notes.append(f"Another table is called {old}, so this one is now {tables[row['run_id']]}.")
    if (name := tables[row["run_id"]]) == old:
        return row
    return row | {"imported_from": name, "function": row["function"] and f"{name}:{row['method']}"}


def _compare(path: Place, rows: list[Row], results: Place, merged: Merged) -> None:
    runs = {row["run_id"] for row in rows}
    # As text, NaN equals NaN.
    stored = set(map(repr, read_rows(results, filter=among("run_id", runs)).to_pylist()))
    differing = [row for row in rows if repr(row) not in stored]
    merged.known_rows += len(rows) - len(differing)
    if differing:
        merged.unreconciled.append(
            f"{len(differing)} of the rows in {path}, such as trial {differing[0]['trial_id']} of run "
            f"{differing[0]['run_id']}, have other values in {results}, whose rows are kept."
        )
