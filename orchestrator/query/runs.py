"""Finds runs by name, and the rows that a run made or reused."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.store import read_rows
from orchestrator.store.location import Location
from orchestrator.store.manifest import Manifest
from orchestrator.store.order import in_order
from orchestrator.store.reader import Row
from orchestrator.store.schema import SCHEMA
from quant.errors import InputError

_COLUMNS = [name for name in SCHEMA.names if name not in ("layer_errors", "settings")]
WITH_SETTINGS = [*_COLUMNS, "settings"]


def find_run(manifests: Sequence[Manifest], name: str, sweep: str | None = None) -> Manifest:
    """Finds a run by its id, or by a start or end that only its id has. `latest` is the newest finished run."""
    runs = [run for run in manifests if sweep in (None, run.sweep)]
    if not runs:
        sweeps = ", ".join(sorted({run.sweep for run in manifests}))
        raise InputError(
            f"there is no run of sweep {sweep!r}; choose from {sweeps}" if sweeps else "there are no runs yet"
        )
    if name == "latest":
        found = [run for run in runs if run.state == "done" and run.kind != "recheck"][-1:]
        if not found:
            raise InputError("no run has finished yet; `quantsweep status` shows how far they got")
    else:
        found = [run for run in runs if run.run_id == name]
        found = found or [
            run for run in runs if name and (run.run_id.startswith(name) or run.run_id.endswith(name))
        ]
    if len(found) != 1:
        problem = f"{name!r} fits {len(found)} runs" if found else f"there is no run {name!r}"
        raise InputError(f"{problem}; the newest are {', '.join(run.run_id for run in (found or runs)[-5:])}")
    return found[0]


def rechecks_of(manifests: Sequence[Manifest], run: Manifest) -> list[Manifest]:
    """The second measurements that were taken after a nightly run, before the next."""
    found = []
    for later in manifests:
        if run.kind == "nightly" and later.sweep == run.sweep and later.turn > run.turn:
            if later.kind == "nightly":
                break
            found += [later] if later.kind == "recheck" else []
    return found


def rows_of(results: Location, run: Manifest, columns: Sequence[str] = _COLUMNS) -> tuple[list[Row], int]:
    """Returns a run's rows, and how many of the rows that its manifest names are missing from the store."""
    return rows_of_each(results, [run], columns)[0]


def rows_of_each(
    results: Location, runs: Sequence[Manifest], columns: Sequence[str]
) -> list[tuple[list[Row], int]]:
    """`rows_of` for several runs, with one reading of the store."""
    sources = {run.run_id for run in runs} | {row.run_id for run in runs for row in run.rows}
    table = read_rows(results, columns, pc.field("run_id").isin(pa.array(sources, pa.string())))
    stored = in_order(table).to_pylist()
    return [_select(run, stored) for run in runs]


def _select(run: Manifest, stored: list[Row]) -> tuple[list[Row], int]:
    named = {(reference.run_id, reference.trial_key) for reference in run.rows}
    # A run that was killed has rows that its manifest never came to name.
    rows = {
        row["trial_key"]: row
        for row in stored
        if row["run_id"] == run.run_id or (row["run_id"], row["trial_key"]) in named
    }
    return list(rows.values()), len({key for _, key in named} - rows.keys())
