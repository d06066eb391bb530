"""One run of a sweep, from its spec to its reports."""

import contextlib
import os
import platform
import secrets
import socket
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.cluster.cluster import Site
from orchestrator.cluster.joined import refuse_job_folder
from orchestrator.dispatch.interrupts import Interrupts
from orchestrator.options import RunOptions
from orchestrator.planning.plan import Plan, make_plan
from orchestrator.planning.reuse import Stored
from orchestrator.redact import redact
from orchestrator.run.coordinator import Schedule
from orchestrator.run.display import Progress
from orchestrator.run.monitor import Monitor
from orchestrator.run.recorder import Ledger
from orchestrator.run.rows import own_version
from orchestrator.run.search.searcher import Searcher
from orchestrator.spec import SweepSpec
from orchestrator.store import RunWriter, StoreError, load_results, read_rows, write_manifest
from orchestrator.store.manifest import Manifest
from orchestrator.store.run_log import Activity, RunLog
from orchestrator.text import count
from quant.config.hardware import library_versions
from quant.config.trial import Trial
from quant.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


def run_sweep(
    spec: SweepSpec | Mapping[str, Any] | str | os.PathLike[str],
    results: str | os.PathLike[str] = "results",
    *,
    address: str | None = None,
    workers: int | None = None,
    force: bool = False,
    only: str | None = None,
    in_process: bool = False,
    wait: bool = False,
) -> "pd.DataFrame":
    """Does what `quantsweep run` does, and returns one row for each trial, reused ones included.

    `spec` is a `SweepSpec`, a mapping or a file. A trial that fails is a row with the status `failed`; bad
    input raises `quant.errors.QuantsweepError`. If this process has called `ray.init`, that cluster is used.
    """
    if not isinstance(spec, SweepSpec):
        spec = SweepSpec.from_dict(spec) if isinstance(spec, Mapping) else SweepSpec.from_file(spec)
    folder = Path(results).expanduser()
    manifest = execute(spec, RunOptions(folder, address, workers, force, only, in_process, wait))
    ours = {(row.run_id, row.trial_key) for row in manifest.rows}
    frame = load_results(
        folder, latest=False, run_id={run for run, _ in ours}, trial_key={key for _, key in ours}
    )
    chosen = [pair in ours for pair in zip(frame["run_id"], frame["trial_key"], strict=True)]
    return frame[chosen].reset_index(drop=True)


def execute(spec: SweepSpec, options: RunOptions) -> Manifest:
    """Runs what is not stored, and writes the reports. After a signal, it ends with KeyboardInterrupt."""
    if options.in_process and (options.address or (options.workers or 1) > 1):
        raise InputError("--in-process runs one trial at a time, here: leave out --address and --workers")
    if options.workers is not None and options.workers < 1:
        raise InputError(f"workers is {options.workers}; it must be at least 1")
    refuse_job_folder(options.results)
    now = datetime.now(UTC)
    run_id = f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
    manifest = Manifest(
        run_id=run_id, sweep=spec.name, kind=options.kind, started_at=now, spec=spec.model_dump(mode="json")
    )
    log = RunLog(options.results, run_id)
    with Interrupts() as interrupts, Progress() as progress:
        progress.waiting("reading models and data")
        plan = make_plan(spec, options.only)
        monitor = Monitor(log, progress)
        try:
            with contextlib.ExitStack() as stack:
                _run(plan, options, manifest, log, monitor, interrupts, stack)
            manifest.state = "done"
        except BaseException as error:
            # While Ray starts, it turns SIGTERM into SystemExit.
            manifest.state = "interrupted" if isinstance(error, KeyboardInterrupt | SystemExit) else "error"
            if manifest.state == "error":
                manifest.environment["error"] = redact(str(error))
                with contextlib.suppress(StoreError):  # the first error is the one to tell
                    _finish(manifest, options, log, monitor, interrupts)
                raise
        progress.waiting("writing reports")
        _finish(manifest, options, log, monitor, interrupts)
        if manifest.state == "interrupted":
            kept = f"{len(manifest.rows):,} of {count(manifest.planned, 'row')} are stored"
            progress.say(
                f"interrupted: {kept}; the same command runs the rest" if manifest.planned else "interrupted"
            )
            raise KeyboardInterrupt
    return manifest


def _run(
    plan: Plan,
    options: RunOptions,
    manifest: Manifest,
    log: RunLog,
    monitor: Monitor,
    interrupts: Interrupts,
    stack: contextlib.ExitStack,
) -> None:
    site = Site(plan, options, stack, monitor.note)
    interrupts.install()
    trials = site.trials if options.trial_keys is None else _with_keys(site.trials, options)
    writer = stack.enter_context(RunWriter(options.results, manifest.run_id))
    stored = None if options.force else Stored(options.results, trials, options.fresh_since)
    manifest.planned, manifest.environment = len(trials), _environment(site, options)
    with interrupts.held():
        ledger = monitor.ledger = Ledger(options.results, manifest, writer, trials, stored)
        ledger.reuse(trials, site.hardware)
        ledger.flush()
        log.beat(Activity())
        write_manifest(options.results, manifest)
    interrupts.check()
    monitor.say(
        f"{manifest.sweep}: {count(len(trials), 'trial')}, {ledger.reused:,} stored; run {manifest.run_id}"
    )

    schedule = Schedule(plan, site, ledger, monitor, interrupts, options)
    direct = ledger.open_trials
    if plan.spec.search and options.trial_keys is None:
        direct = Searcher(schedule, plan.spec.search, options, manifest.run_id).begin(trials)
    schedule.submit(map(schedule.measure, direct))
    if ledger.open_trials:
        monitor.say(f"running on {site}")
    schedule.run(stack)


def _finish(
    manifest: Manifest, options: RunOptions, log: RunLog, monitor: Monitor, interrupts: Interrupts
) -> None:
    if monitor.ledger is None:
        return  # refused before it began
    with interrupts.held():
        try:
            monitor.ledger.flush()
            manifest.finished_at = datetime.now(UTC)
            manifest.environment |= {"warnings": monitor.notes, "worker_seconds": monitor.worker_seconds}
            write_manifest(options.results, manifest)
            log.flush()
        finally:
            log.end()
    if manifest.rows:
        from orchestrator.report import write_reports

        write_reports(options.results, sorted(monitor.ledger.models))


def _with_keys(trials: list[Trial], options: RunOptions) -> list[Trial]:
    """A key holds a device's name, which the rows that carry it tell."""
    keys = set(options.trial_keys or ())
    rows = read_rows(
        options.results, ["device_name"], pc.field("trial_key").isin(pa.array(keys, pa.string()))
    )
    names = set(rows["device_name"].to_pylist())
    return [trial for trial in trials if any(trial.trial_key(name) in keys for name in names)]


def _environment(site: Site, options: RunOptions) -> dict[str, Any]:
    return {
        "host": socket.gethostname(),
        "python": platform.python_version(),
        "quantsweep_version": own_version(),
        **library_versions(),
        "address": site.address and redact(site.address),
        "joined": not site.local,
        "only": options.only,
        "device": site.device,
        "gpu_bytes": sorted(set(site.gpu_sizes)),
        "hardware": [vars(hardware) for hardware in sorted(site.hardware, key=repr)],
    }
