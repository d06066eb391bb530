"""How runs stand, running or past, from the results folder alone."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.activity import Activity, Busy, RunLog
from orchestrator.manifest import Manifest
from orchestrator.rows import Row
from orchestrator.store import StoreError, read_manifests, read_rows
from quant.errors import InputError

_COLUMNS = ["run_id", "trial_key", "trial_id", "status", "error", "node", "gpu_id", "attempts", "trial_s"]
_NAMING = ["model", "dataset", "method", "params", "bits", "clip"]


@dataclass(frozen=True)
class RunStatus:
    """One run."""

    run_id: str
    sweep: str
    kind: str
    state: str
    """The manifest's, or `killed` where it says `running` and the driver is gone."""
    error: str | None
    started_at: datetime
    finished_at: datetime | None
    planned: int
    counts: dict[str, int]
    seconds_left: float | None
    running: list[Busy]
    log: str
    trials: list[Row]
    """Those that this run wrote rows for, each with the place of its log."""


def run_statuses(results: Path, run: str | None = None, last: int = 10) -> list[RunStatus]:
    """The runs that are running and the last ones, or the one whose id starts or ends with `run`."""
    manifests = read_manifests(results)
    if not manifests:
        raise StoreError(f"there are no runs in {results}; start one, or name their folder with --results")
    if run is None:
        manifests = [m for m in manifests[:-last] if _activity(results, m)] + manifests[-last:]
    elif run == "last":
        manifests = manifests[-1:]
    else:
        manifests = [m for m in manifests if m.run_id.startswith(run) or m.run_id.endswith(run)]
        if len(manifests) != 1:
            raise InputError(
                f"{len(manifests) or 'no'} runs in {results} match {run!r}; `quantsweep status` lists them"
            )
    ours = pc.field("run_id").isin(pa.array([manifest.run_id for manifest in manifests]))
    rows = read_rows(results, [*_NAMING, *_COLUMNS, "created_at"], ours).sort_by("created_at").to_pylist()
    return [_status(results, m, [row for row in rows if row["run_id"] == m.run_id]) for m in manifests]


def _activity(results: Path, manifest: Manifest) -> Activity | None:
    activity = RunLog(results, manifest.run_id).activity() if manifest.state == "running" else None
    return activity if activity and activity.alive else None


def _status(results: Path, manifest: Manifest, rows: list[Row]) -> RunStatus:
    log, activity = RunLog(results, manifest.run_id), _activity(results, manifest)
    # A manifest lists all of its rows only once the run has ended.
    statuses = {row.trial_key: row.status for row in manifest.rows} | {
        r["trial_key"]: r["status"] for r in rows
    }
    places = log.places()
    return RunStatus(
        run_id=manifest.run_id,
        sweep=manifest.sweep,
        kind=manifest.kind,
        state="killed" if manifest.state == "running" and not activity else manifest.state,
        error=manifest.environment.get("error"),
        started_at=manifest.started_at,
        finished_at=manifest.finished_at,
        planned=manifest.planned,
        counts=dict(Counter(statuses.values())),
        seconds_left=activity.seconds_left if activity else None,
        running=activity.running if activity else [],
        log=str(log.path),
        trials=[row | {"log": places.get(row["trial_id"])} for row in rows],
    )
