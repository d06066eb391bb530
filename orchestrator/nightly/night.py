"""A night measures a sweep afresh, compares it with the baseline, confirms what got slower, and reports."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.nightly.baseline import pin_first, pinned
from orchestrator.nightly.judgement import Judgement, judge_run
from orchestrator.options import RunOptions
from orchestrator.query.compare import compare_runs
from orchestrator.query.findings import Finding, texts
from orchestrator.query.labels import full_name
from orchestrator.query.runs import WITH_SETTINGS, rows_of
from orchestrator.redact import redact
from orchestrator.report import write_reports
from orchestrator.run import execute
from orchestrator.spec import SweepSpec
from orchestrator.store import read_manifests, read_rows
from orchestrator.store.location import Location
from orchestrator.store.nightly_state import Holder, Verdict, editing, night_lock
from orchestrator.store.order import last_run_id
from orchestrator.store.reader import Row
from orchestrator.text import count, duration, printable
from quant.errors import QuantsweepError

# A night that was cut off goes on if it began, or stored a row, this recently. The next day's starts anew.
SINCE_START = timedelta(hours=20)
SINCE_LAST_ROW = timedelta(hours=6)
WAIT_SECONDS = 7200.0
"""How long a night waits for a cluster, unless `resources.wait_timeout` says otherwise."""


@dataclass
class Night:
    judgement: Judgement
    is_baseline: bool

    @property
    def headline(self) -> str:
        judgement, run, comparison = self.judgement, self.judgement.run, self.judgement.comparison
        if comparison is None:
            outcome = "this run is the baseline" if self.is_baseline else "it cannot be the first baseline"
        elif not comparison.matched and judgement.uncompared:
            outcome = f"nothing was compared with {comparison.before}"
        elif not comparison.matched:
            outcome = f"none of its trials is in the baseline {comparison.before}, so nothing was compared"
        else:
            amount = len(comparison.regressions)
            outcome = count(amount, "regression") if amount else "no regression"
            outcome += f" against {comparison.before}"
        headline = f"Nightly sweep {run.sweep}, run {run.run_id}: {outcome}{judgement.other_outcomes}"
        if judgement.uncompared:
            headline += (
                f". For {count(judgement.uncompared, 'trial')} the baseline has only scores from logits that "
                "an earlier release rounded to 16 bits; pin a newer run with `quantsweep accept`"
            )
        return printable(headline)


def run_night(spec_file: Path, options: RunOptions, alert: Callable[[str], None]) -> Night | None:
    """Runs one night, or returns None if another process is at it. `alert` is told at once of a killed night."""
    spec = SweepSpec.from_file(spec_file)
    with night_lock(options.results, spec.name) as attempt:
        if attempt.held_by:
            _refuse_hung(spec, attempt.held_by)
            return None
        if attempt.killed:
            alert(
                f"The last nightly run of {spec.name} ({_describe(attempt.killed)}) was killed without a verdict."
            )
        resources = spec.resources.model_copy(
            update={"wait_timeout": spec.resources.wait_timeout or WAIT_SECONDS}
        )
        with editing(options.results, spec.name) as state:
            state.spec_file = str(spec_file.absolute())
        return _run(spec.model_copy(update={"resources": resources}), options)


def _refuse_hung(spec: SweepSpec, holder: Holder) -> None:
    held = (datetime.now(UTC) - holder.since).total_seconds()
    if held > spec.resources.night_timeout:
        raise QuantsweepError(
            f"another nightly run of {spec.name} ({_describe(holder)}) has held the lock for {duration(held)}, "
            "so nothing was checked. End it if it hangs, or raise resources.night_timeout"
        )


def _describe(holder: Holder) -> str:
    process = f"process {holder.pid} on {holder.host}, " if holder.pid else ""
    return f"{process}at work since {holder.since:%Y-%m-%d %H:%M} UTC"


def _run(spec: SweepSpec, options: RunOptions) -> Night:
    results = options.results
    run = execute(spec, replace(options, kind="nightly", fresh_runs=_begin(spec, results)))
    manifests = read_manifests(results)
    pin_first(results, manifests, run)
    baseline = pinned(results, manifests, spec.name)
    rows = rows_of(results, run, WITH_SETTINGS)[0]
    comparison = None
    if baseline and baseline.run_id != run.run_id:
        comparison = compare_runs(results, manifests, baseline, run)
        if slower := {change.trial_key for change in comparison.having("unconfirmed")}:
            _measure_again(spec, options, [row for row in rows if row["trial_key"] in slower])
            comparison = compare_runs(results, read_manifests(results), baseline, run)
    judgement = judge_run(run, rows, comparison)
    judgement.failed = [
        Finding(printable(f"{full_name(row)}: {row['error']}"), row["trial_key"])
        for row in judgement.rows
        if row["status"] == "failed"
    ]
    if baseline is None and not judgement.unchecked:
        judgement.unchecked.append(Finding("no trial was measured, or its row cannot be read"))
    with editing(results, spec.name) as state:
        state.night_started_at = state.night_follows = state.night_error = None
        state.verdict = Verdict(
            run_id=run.run_id,
            started_at=run.started_at,
            failed=len(judgement.failed),
            alarms=judgement.alarms,
            uncompared=judgement.uncompared,
            unchecked=texts(judgement.unchecked),
            doubts=judgement.doubts,
        )
    write_reports(results)  # of every model, since the verdict can concern one that has left the sweep
    return Night(judgement, is_baseline=baseline is not None and comparison is None)


def _begin(spec: SweepSpec, results: Location) -> list[str]:
    """Returns the runs that this night has made so far. There are none unless it continues one that was cut off."""
    now = datetime.now(UTC)
    with editing(results, spec.name) as state:
        state.night_error = None
        if (began := state.night_started_at) and (follows := state.night_follows) is not None:
            since = read_manifests(results, lambda run_id: run_id > follows)
            runs = [run.run_id for run in since if (run.sweep, run.kind) == (spec.name, "nightly")]
            if timedelta(0) <= now - began < SINCE_START or _stored_lately(results, runs, now):
                return runs
        state.night_started_at, state.night_follows = now, last_run_id(results) or ""
    return []


def _stored_lately(results: Location, runs: list[str], now: datetime) -> bool:
    rows = read_rows(results, ["created_at"], pc.field("run_id").isin(pa.array(runs, pa.string())))
    return any(timedelta(0) <= now - moment < SINCE_LAST_ROW for moment in rows["created_at"].to_pylist())


def _measure_again(spec: SweepSpec, options: RunOptions, rows: list[Row]) -> None:
    if rows[0]["device"] == "cpu":  # alone on the machine, and with as many threads as the first time
        spec = spec.model_copy(
            update={"resources": spec.resources.model_copy(update={"cpus": rows[0]["threads"]})}
        )
        options = replace(options, workers=1)
    keys = {row["trial_key"] for row in rows}
    try:
        execute(spec, replace(options, kind="recheck", force=True, trial_keys=keys))
    except QuantsweepError as error:  # the night's other findings still stand
        print(f"warning: the slower trials were not measured again: {redact(str(error))}", file=sys.stderr)
