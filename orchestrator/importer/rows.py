"""Marks the rows of a table as imported, finds the broken models among them, and stores them once."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow.compute as pc

from orchestrator.importer.values import read_table
from orchestrator.methods import BASE
from orchestrator.query.tables import by_dataset
from orchestrator.spec.selector import FUNCTION_METHODS
from orchestrator.store import RunWriter, read_rows
from orchestrator.store.location import Location, locate
from orchestrator.store.reader import Row
from quant.config.trial import canonical_json, digest


@dataclass(frozen=True)
class Imported:
    """What became of one file."""

    file: str
    name: str
    """This is its `imported_from`. It is the file's name, with a number if another table already has that name."""
    rows: int
    collapsed: int
    added: bool
    """This is False if the store already held the table, under whatever name or format."""
    models: list[str]


def import_tables(paths: Sequence[Path], results: Location) -> list[Imported]:
    """Imports all the files, or none if any line of any is bad."""
    tables = [(path, read_table(path)) for path in paths]
    outcomes, new_rows = [], []
    with (locate(results) / ".import.lock").locked() as lock, RunWriter(results, "import") as writer:
        stored = read_rows(results, ["run_id", "imported_from"], pc.field("imported_from").is_valid())
        names = dict(zip(stored["run_id"].to_pylist(), stored["imported_from"].to_pylist(), strict=True))
        for path, values in tables:
            run_id = f"import-{digest(sorted(map(canonical_json, values)))}"
            added = run_id not in names
            if added:
                names[run_id] = free_name(path, {name.casefold() for name in names.values()})
            rows = _rows(values, run_id, names[run_id])
            collapsed = sum(row["status"] == "collapsed" for row in rows)
            models = sorted({row["model"] for row in rows})
            outcomes.append(Imported(str(path), names[run_id], len(rows), collapsed, added, models))
            new_rows += rows if added else []
        lock.confirm()
        writer.add_many(new_rows)
    return outcomes


def free_name(path: Path, taken: set[str]) -> str:
    """The file's name, with a number if it is among the case-folded names that are taken."""
    path = Path(path.name.encode(errors="replace").decode())
    name, number = path.name, 1
    while name.casefold() in taken:
        number += 1
        name = f"{path.stem}-{number}{path.suffix}"
    return name


def _rows(values: list[Row], run_id: str, name: str) -> list[Row]:
    rows = []
    for position, row in enumerate(values):
        key = digest([run_id, position])
        rows.append(
            {
                **row,
                "run_id": run_id,
                "trial_id": f"import-{key}",
                "trial_key": key,
                "imported_from": name,
                # Each file numbers its functions in its own way.
                "function": f"{name}:{row['method']}" if row["method"].startswith(FUNCTION_METHODS) else None,
                "settings": json.dumps({"position": position}),
            }
        )
    for group in by_dataset(rows).values():
        finite = [
            row for row in group if all(math.isfinite(row[c]) for c in ("accuracy", "perplexity", "wer"))
        ]
        bases = [row for row in finite if row["method"] == BASE]
        standard = max(bases or finite or group, key=lambda row: (row["accuracy"], -row["wer"]))
        for row in group:
            row["error"] = _collapse(row, standard, "the base row's" if bases else "the best row's")
            row["status"] = "collapsed" if row["error"] else "ok"
    return rows


def _collapse(row: Row, base: Row, whose: str) -> str | None:
    if not all(math.isfinite(row[column]) for column in ("accuracy", "perplexity", "wer")):
        return "a score is not finite"
    if row["accuracy"] < base["accuracy"] / 10:
        return f"accuracy is under a tenth of {whose}"
    if base["method"] != BASE and row["perplexity"] and not row["accuracy"]:
        return "accuracy is 0"
    if base["perplexity"] and row["perplexity"] > 100 * base["perplexity"]:
        return f"perplexity is over 100 times {whose}"
    if row["wer"] >= max(1.0, 2 * base["wer"]):
        return f"WER is 1 or more, and at least twice {whose}"
    return None
