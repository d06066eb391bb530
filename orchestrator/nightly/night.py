"""A night measures a sweep afresh, compares it with the baseline, confirms what got slower, and reports."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import pyarrow.compute as pc
from filelock import FileLock, Timeout

from orchestrator.nightly.baseline import pin_first, pinned
from orchestrator.options import RunOptions
from orchestrator.query.compare import Comparison, compare_runs
from orchestrator.query.labels import full_name
from orchestrator.query.runs import rows_of
from orchestrator.redact import redact
from orchestrator.report import write_reports
from orchestrator.run import execute
from orchestrator.spec import SweepSpec
from orchestrator.store import read_manifests, read_rows
from orchestrator.store.files import writing
from orchestrator.store.manifest import Manifest
from orchestrator.store.nightly_state import Alarm, Verdict, editing, state_path
from orchestrator.store.reader import Row
from orchestrator.text import count
from quant.errors import QuantsweepError

# A night that was cut off goes on if it began, or stored a row, this recently. The next day's starts anew.
SINCE_START = timedelta(hours=20)
SINCE_LAST_ROW = timedelta(hours=6)


@dataclass
class Night:
    run: Manifest
    failures: list[str]
    comparison: Comparison | None
    """This is None if the run is itself the baseline, or if there is no baseline."""
    is_baseline: bool

    @property
    def unwatched(self) -> bool:
        """Whether no trial is in the baseline, so that the absence of a regression says nothing."""
        return self.comparison is not None and not self.comparison.matched

    @property
    def uncompared(self) -> int:
        """How many trials have a baseline with rounded logits. They are unwatched until a run is accepted."""
        return len(self.comparison.rounded_logits) if self.comparison else 0

    @property
    def exit_code(self) -> int:
        if self.comparison and self.comparison.regressions:
            return 3
        return 2 if self.unwatched or self.uncompared else 1 if self.failures else 0

    @property
    def headline(self) -> str:
        if self.comparison is None:
            outcome = (
                "this run is the baseline"
                if self.is_baseline
                else "nothing was measured, so there is no baseline yet"
            )
        elif self.unwatched and self.uncompared:
            outcome = f"nothing was compared with {self.comparison.before}"
        elif self.unwatched:
            outcome = (
                f"none of its trials is in the baseline {self.comparison.before}, so nothing was compared"
            )
        else:
            amount = len(self.comparison.regressions)
            outcome = count(amount, "regression") if amount else "no regression"
            outcome += f" against {self.comparison.before}"
        failed = f"; {count(len(self.failures), 'trial')} failed" if self.failures else ""
        headline = f"Nightly sweep {self.run.sweep}, run {self.run.run_id}: {outcome}{failed}"
        if self.uncompared:
            headline += (
                f". For {count(self.uncompared, 'trial')} the baseline has only scores from logits that an "
                "earlier release rounded to 16 bits; pin a newer run with `quantsweep accept`"
            )
        return headline


def run_night(spec: SweepSpec, options: RunOptions) -> Night | None:
    """Runs one night. It returns None if another process is already running this sweep's night."""
    results = options.results
    with _alone(spec, options) as alone:
        if not alone:
            return None
        run = execute(spec, replace(options, kind="nightly", fresh_since=_begin(spec, options)))
        manifests = read_manifests(results)
        pin_first(results, manifests, run)
        baseline = pinned(results, manifests, spec.name)
        rows = rows_of(results, run)[0]
        comparison = None
        if baseline and baseline.run_id != run.run_id:
            comparison = compare_runs(results, manifests, baseline, run)
            if slower := {change.trial_key for change in comparison.having("unconfirmed")}:
                _measure_again(spec, options, [row for row in rows if row["trial_key"] in slower])
                comparison = compare_runs(results, read_manifests(results), baseline, run)
        failures = sorted(f"{full_name(row)}: {row['error']}" for row in rows if row["status"] == "failed")
        alarms = [
            Alarm(trial_key=c.trial_key, text=c.text) for c in (comparison.regressions if comparison else ())
        ]
        night = Night(run, failures, comparison, is_baseline=baseline is not None and comparison is None)
        with editing(results, spec.name) as state:
            state.night_started_at = None
            state.verdict = Verdict(
                run_id=run.run_id,
                started_at=run.started_at,
                failed=len(failures),
                alarms=alarms,
                uncompared=night.uncompared,
            )
        write_reports(results, [model.name for model in spec.models])
        return night


@contextmanager
def _alone(spec: SweepSpec, options: RunOptions) -> Iterator[bool]:
    path = state_path(options.results, spec.name, ".lock")
    lock = FileLock(path, blocking=False)
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(Timeout):
            lock.acquire()
    try:
        yield lock.is_locked
    finally:
        lock.release()


def _begin(spec: SweepSpec, options: RunOptions) -> datetime:
    """Returns when this night began, which is now unless it continues a night that was cut off."""
    now = datetime.now(UTC)
    with editing(options.results, spec.name) as state:
        began = state.night_started_at
        if began and not timedelta(0) <= now - began < SINCE_START:
            recent = (pc.field("sweep") == spec.name) & (
                pc.field("created_at") > max(began, now - SINCE_LAST_ROW)
            )
            began = began if read_rows(options.results, ["run_id"], recent).num_rows else None
        state.night_started_at = began = began or now
    return began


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
