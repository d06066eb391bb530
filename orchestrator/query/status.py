"""Reads the status of running and past runs from the stored results alone."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from itertools import islice

from orchestrator.query.runs import find_run, rows_of_each
from orchestrator.store import StoreError, read_manifests
from orchestrator.store.files import RUN_ID
from orchestrator.store.location import Location, locate
from orchestrator.store.manifest import Manifest, newest_manifests
from orchestrator.store.reader import Row
from orchestrator.store.run_log import Heartbeat, RunLog, RunningTask

_COLUMNS = ["run_id", "trial_key", "trial_id", "status", "error", "node", "gpu_id", "attempts", "trial_s"]
_PHASES = ["load_s", "reference_s", "calibration_s", "quantize_s", "tune_s", "eval_s", "probe_s"]
_SUGGESTED = 5  # the newest runs, which an error about a name lists
_NAMING = ["model", "dataset", "method", "params", "bits", "clip", "settings"]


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


def run_statuses(results: Location, run: str | None = None, last: int = 10) -> list[RunStatus]:
    """The runs that are running and the last ones, or the one that `run` names. No other run's files are read."""
    history = newest_manifests(results)
    newest = list(islice(history, last if run is None else _SUGGESTED))
    if not newest:
        raise StoreError(f"there are no runs in {results}; start one, or name their folder with --results")
    if run is None:
        beating = {path.stem for path in (locate(results) / "logs").files(".json")}
        running = [m for m in read_manifests(results, beating.__contains__) if _heartbeat(results, m)]
        manifests = _in_order(running + newest)
    elif run == "last":
        manifests = newest[:1]
    else:
        if run == "latest":
            named = list(islice((m for m in history if m.state == "done" and m.kind != "recheck"), 1))
        else:
            named = read_manifests(
                results, lambda name: name.startswith(run) or name.endswith(run) or not RUN_ID.fullmatch(name)
            )
        manifests = [find_run(_in_order(named + newest), run)]
    found = rows_of_each(
        results, manifests, [*_NAMING, *_COLUMNS, *_PHASES, "streamed", "notes", "created_at"]
    )
    return [_status(results, manifest, rows) for manifest, (rows, _) in zip(manifests, found, strict=True)]


def _in_order(manifests: list[Manifest]) -> list[Manifest]:
    return sorted({m.run_id: m for m in manifests}.values(), key=lambda m: m.turn)


def _heartbeat(results: Location, manifest: Manifest) -> Heartbeat | None:
    heartbeat = RunLog(results, manifest.run_id).heartbeat() if manifest.state == "running" else None
    return heartbeat if heartbeat and heartbeat.alive else None


def _status(results: Location, manifest: Manifest, rows: list[Row]) -> RunStatus:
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
        log=log.where(),
        trials=[row | {"log": places[row["run_id"]].get(row["trial_id"])} for row in rows],
    )
