"""Reads the status of running and past runs from the results folder alone."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from orchestrator.query.runs import find_run, rows_of
from orchestrator.store import StoreError, read_manifests
from orchestrator.store.manifest import Manifest
from orchestrator.store.reader import Row
from orchestrator.store.run_log import Heartbeat, RunLog, RunningTask

_COLUMNS = ["run_id", "trial_key", "trial_id", "status", "error", "node", "gpu_id", "attempts", "trial_s"]
_PHASES = ["load_s", "reference_s", "calibration_s", "quantize_s", "tune_s", "eval_s", "probe_s"]
_NAMING = ["model", "dataset", "method", "params", "bits", "clip"]


@dataclass(frozen=True)
class RunStatus:
    """One run."""

    run_id: str
    sweep: str
    kind: str
    state: str
    """This is the manifest's state, or `killed` if that says `running` and the driver is gone."""
    error: str | None
    started_at: datetime
    finished_at: datetime | None
    planned: int
    counts: dict[str, int]
    seconds_left: float | None
    running: list[RunningTask]
    log: str
    trials: list[Row]
    """The rows that this run made or reused, each with the place of its log."""


def run_statuses(results: Path, run: str | None = None, last: int = 10) -> list[RunStatus]:
    """The runs that are running and the last ones, or the one that `run` names."""
    manifests = read_manifests(results)
    if not manifests:
        raise StoreError(f"there are no runs in {results}; start one, or name their folder with --results")
    if run is None:
        manifests = [m for m in manifests[:-last] if _heartbeat(results, m)] + manifests[-last:]
    else:
        manifests = [manifests[-1] if run == "last" else find_run(manifests, run)]
    return [_status(results, manifest) for manifest in manifests]


def _heartbeat(results: Path, manifest: Manifest) -> Heartbeat | None:
    heartbeat = RunLog(results, manifest.run_id).heartbeat() if manifest.state == "running" else None
    return heartbeat if heartbeat and heartbeat.alive else None


def _status(results: Path, manifest: Manifest) -> RunStatus:
    rows = rows_of(results, manifest, [*_NAMING, *_COLUMNS, *_PHASES, "streamed", "notes", "created_at"])[0]
    log, heartbeat = RunLog(results, manifest.run_id), _heartbeat(results, manifest)
    # A manifest lists all of its rows only once the run has ended.
    statuses = {row.trial_key: row.status for row in manifest.rows} | {
        r["trial_key"]: r["status"] for r in rows
    }
    places = {run_id: RunLog(results, run_id).places() for run_id in {row["run_id"] for row in rows}}
    return RunStatus(
        run_id=manifest.run_id,
        sweep=manifest.sweep,
        kind=manifest.kind,
        state="killed" if manifest.state == "running" and not heartbeat else manifest.state,
        error=manifest.environment.get("error"),
        started_at=manifest.started_at,
        finished_at=manifest.finished_at,
        planned=manifest.planned,
        counts=dict(Counter(statuses.values())),
        seconds_left=heartbeat.seconds_left if heartbeat else None,
        running=heartbeat.running if heartbeat else [],
        log=str(log.path),
        trials=[row | {"log": places[row["run_id"]].get(row["trial_id"])} for row in rows],
    )
