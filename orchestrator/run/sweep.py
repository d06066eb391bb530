"""One run of a sweep, from its spec to its reports."""

import contextlib
import os
import platform
import socket
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.cluster.cluster import Cluster
from orchestrator.cluster.joined import refuse_job_folder
from orchestrator.dispatch.interrupts import Interrupts
from orchestrator.options import RunOptions
from orchestrator.planning.plan import Plan, make_plan
from orchestrator.planning.reuse import ReuseIndex
from orchestrator.planning.workload import Workload
from orchestrator.redact import redact
from orchestrator.run.coordinator import Coordinator
from orchestrator.run.display import Display
from orchestrator.run.monitor import Monitor
from orchestrator.run.recorder import Recorder
from orchestrator.run.rows import own_version
from orchestrator.run.search.kinds import begin_searches, foresee_contests
from orchestrator.run.search.loop import Loop
from orchestrator.spec import SweepSpec
from orchestrator.store import RunWriter, StoreError, load_results, read_rows, write_manifest
from orchestrator.store.location import locate
from orchestrator.store.manifest import Manifest
from orchestrator.store.order import new_run_id
from orchestrator.store.reader import among
from orchestrator.store.run_log import Heartbeat, RunLog
from orchestrator.text import count
from quant.config.hardware import library_versions
from quant.config.trial import Trial
from quant.errors import InputError
from quant.models.own_code import remember_trust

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
    folder = locate(results).location
    if not isinstance(spec, SweepSpec):
        spec = SweepSpec.from_dict(spec) if isinstance(spec, Mapping) else SweepSpec.from_file(spec)
    manifest = execute(spec, RunOptions(folder, address, workers, force, only, in_process, wait))
    ours = {(row.run_id, row.trial_key) for row in manifest.rows}
    frame = load_results(
        folder, latest=False, run_id={run for run, _ in ours}, trial_key={key for _, key in ours}
    )
    chosen = [pair in ours for pair in zip(frame["run_id"], frame["trial_key"], strict=True)]
    return frame[chosen].reset_index(drop=True)


def execute(spec: SweepSpec, options: RunOptions, workload: Workload | None = None) -> Manifest:
    """Runs the trials that have no stored row, and writes the reports. After a signal, it raises KeyboardInterrupt.

    `workload` is what the caller expects of the spec's search with a goal.
    """
    if options.in_process and (options.address or (options.workers or 1) > 1):
        raise InputError("--in-process runs one trial at a time, here: leave out --address and --workers")
    if options.workers is not None and options.workers < 1:
        raise InputError(f"workers is {options.workers}; it must be at least 1")
    if isinstance(folder := locate(options.results).location, Path):
        refuse_job_folder(folder)
    now = datetime.now(UTC)
    run_id = new_run_id(options.results, now)
    manifest = Manifest(
        run_id=run_id, sweep=spec.name, kind=options.kind, started_at=now, spec=spec.model_dump(mode="json")
    )
    with Interrupts() as interrupts, Display() as display:
        display.waiting("reading models and data")
        plan = make_plan(spec, options.only)
        for model in plan.models:
            remember_trust(model)
        monitor = Monitor(RunLog(options.results, run_id), display)
        try:
            with contextlib.ExitStack() as stack:
                _run(plan, options, manifest, monitor, interrupts, stack, workload)
            manifest.state = "done"
        except BaseException as error:
            # While Ray starts, it turns SIGTERM into SystemExit.
            manifest.state = "interrupted" if isinstance(error, KeyboardInterrupt | SystemExit) else "error"
            if manifest.state == "error":
                manifest.environment["error"] = redact(str(error))
                with contextlib.suppress(StoreError):  # the first error is the one to tell
                    _finish(manifest, options, monitor, interrupts)
                raise
        display.waiting("writing reports")
        _finish(manifest, options, monitor, interrupts)
        if manifest.state == "interrupted":
            kept = f"{len(manifest.rows):,} of {count(manifest.planned, 'row')} are stored"
            if monitor.agenda.candidates:  # most of a search's rows come at its end
                kept = "every finished task is stored"
            display.say(
                f"interrupted: {kept}; the same command runs the rest" if manifest.planned else "interrupted"
            )
            raise KeyboardInterrupt
    return manifest


def _run(
    plan: Plan,
    options: RunOptions,
    manifest: Manifest,
    monitor: Monitor,
    interrupts: Interrupts,
    stack: contextlib.ExitStack,
    workload: Workload | None,
) -> None:
    cluster = Cluster(plan, options, stack, monitor.note)
    interrupts.install()
    trials = cluster.trials if options.trial_keys is None else _with_keys(cluster.trials, options)
    writer = stack.enter_context(RunWriter(options.results, manifest.run_id))
    reusable = None
    if not options.force:
        reusable = ReuseIndex(options.results, trials, options.fresh_since, options.fresh_runs)
    manifest.planned, manifest.environment = len(trials), _environment(cluster, options)
    with interrupts.held():
        recorder = monitor.recorder = Recorder(options.results, manifest, writer, trials, reusable)
        recorder.reuse(trials, cluster.hardware)
        recorder.flush()
        monitor.log.beat(Heartbeat())
        write_manifest(options.results, manifest)
    interrupts.check()
    search = plan.spec.search if options.trial_keys is None else None
    if search:
        foresee_contests(monitor.agenda, trials, search, max(1, int(cluster.request.cpus)), workload)
    amount = f"{count(len(trials), 'trial')}, {recorder.reused:,} stored"
    if candidates := monitor.agenda.candidates:
        amount = count(candidates, "candidate")
    monitor.say(f"{manifest.sweep}: {amount}; run {manifest.run_id}")

    coordinator = Coordinator(cluster, recorder, monitor, interrupts)
    direct = recorder.open_trials
    if search:
        direct = begin_searches(Loop(coordinator, search, options, manifest), trials)
    coordinator.submit(map(coordinator.measure, direct))
    if recorder.open_trials:
        monitor.say(f"running on {cluster}")
    coordinator.run(stack)
    if candidates and not monitor.agenda.stages:
        monitor.say("the whole search is stored")


def _finish(manifest: Manifest, options: RunOptions, monitor: Monitor, interrupts: Interrupts) -> None:
    if monitor.recorder is None:
        return  # refused before it began
    with interrupts.held():
        try:
            monitor.recorder.flush()
            manifest.finished_at = datetime.now(UTC)
            manifest.environment |= {"warnings": monitor.notes, "worker_seconds": monitor.worker_seconds}
            write_manifest(options.results, manifest)
            monitor.log.flush()
        finally:
            monitor.log.end()
        monitor.log.compact()
    if manifest.rows:
        from orchestrator.report import write_reports

        write_reports(options.results, sorted(monitor.recorder.models))


def _with_keys(trials: list[Trial], options: RunOptions) -> list[Trial]:
    """Selects trials by their keys. A key includes a device's name, which is read from the rows with that key."""
    keys = set(options.trial_keys or ())
    rows = read_rows(options.results, ["device_name"], among("trial_key", keys))
    names = set(rows["device_name"].to_pylist())
    return [trial for trial in trials if any(trial.trial_key(name) in keys for name in names)]


def _environment(cluster: Cluster, options: RunOptions) -> dict[str, Any]:
    return {
        "host": socket.gethostname(),
        "python": platform.python_version(),
        "quantsweep_version": own_version(),
        **library_versions(),
        "address": cluster.address and redact(cluster.address),
        "joined": not cluster.local,
        "only": options.only,
        "device": cluster.device,
        "gpu_bytes": sorted(set(cluster.gpu_sizes)),
        "hardware": [vars(hardware) for hardware in sorted(cluster.hardware, key=repr)],
    }
