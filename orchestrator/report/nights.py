"""What the reports say of each sweep's last night: whether it failed, and why."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.query.findings import Finding
from orchestrator.query.labels import full_name
from orchestrator.query.tables import Table
from orchestrator.store.nightly_state import Alarm, SweepState, Verdict
from orchestrator.store.reader import Row
from orchestrator.text import count


@dataclass(frozen=True)
class Notice:
    state: SweepState
    outcome: Literal["passed", "failed", "unfinished"]
    headline: str
    started_at: datetime
    reasons: list[Finding]
    run_id: str | None = None


def kind_of(alarm: Alarm) -> str:
    return "broken gate" if alarm.gate else "missed goal" if alarm.goal else "regression"


def all_notices(states: list[SweepState]) -> list[Notice]:
    return [notice for state in states for notice in _notices(state, [])]


def table_notices(table: Table, states: list[SweepState], past: pa.Table) -> list[Notice]:
    """The notices of the sweeps that have measured the table's trials."""
    rows = [*table.rows, *table.unmeasured]
    keys = pa.array([row["trial_key"] for row in rows], pa.string())
    sweeps = past.filter(pc.field("trial_key").isin(keys))["sweep"].unique().to_pylist()
    # A later attempt takes the name that the table gives its trial.
    attempts = [{**table.failed_since.get(row["trial_key"], row), "params": row["params"]} for row in rows]
    return [notice for state in states if state.sweep in sweeps for notice in _notices(state, attempts)]


def _notices(state: SweepState, rows: Sequence[Row]) -> list[Notice]:
    """A night without a verdict hides an earlier pass, but not an earlier failure."""
    last = [_judged(state, state.verdict, rows)] if state.verdict else []
    failures = [notice for notice in last if notice.outcome == "failed"]
    if error := state.night_error:
        headline = "The newest nightly run stopped with an error"
        return [Notice(state, "failed", headline, error.at, [Finding(error.text)]), *failures]
    if not state.night_started_at:
        return last
    why = "It was still at work when this page was written, or it was" if state.holder else "It was"
    reasons = [Finding(f"{why} cut short. `quantsweep status` says how far it got.")]
    headline = "The newest nightly run has no verdict"
    unfinished = Notice(state, "unfinished", headline, state.night_started_at, reasons)
    return [unfinished, *failures]


def _judged(state: SweepState, verdict: Verdict, rows: Sequence[Row]) -> Notice:
    """The reasons that concern `rows` come first, since a sweep can hold several models."""
    keys = {row["trial_key"] for row in rows}
    alarms = sorted(verdict.alarms, key=lambda alarm: alarm.trial_key not in keys)
    kinds = Counter(map(kind_of, verdict.alarms))
    kinds += Counter({"failed trial": verdict.failed})
    counted = ", ".join(count(amount, kind) for kind, amount in kinds.items())
    findings = [f"{counted} in the last nightly run"] if counted else []
    reasons = [Finding(alarm.text, alarm.trial_key) for alarm in alarms]

    failed = [row for row in rows if (row["status"], row["run_id"]) == ("failed", verdict.run_id)]
    reasons += [Finding(f"{full_name(row)}: {row['error']}", row["trial_key"]) for row in failed]
    if (others := verdict.failed - len(failed)) > 0:
        text = (
            f"{count(others, 'other trial' if failed else 'trial')} failed. Each model's page gives its "
            "trials' errors, and so does `quantsweep status`."
        )
        reasons.append(Finding(text))
    if verdict.unchecked:
        findings.append("quality was not checked" + ("" if counted else " in the last nightly run"))
        doubted = {doubt.text: doubt.trial_key for doubt in verdict.doubts}
        reasons += [Finding(text, doubted.get(text, "")) for text in verdict.unchecked]
    if verdict.uncompared:
        findings.append("the sweep needs a new baseline")
        text = (
            f"For {count(verdict.uncompared, 'trial')} the baseline has only scores from logits that an earlier "
            f"release rounded to 16 bits. Pin a newer run with `quantsweep accept {verdict.run_id}`."
        )
        reasons.append(Finding(text))
    # `accept` clears a night's regressions, so such a night cannot be said to have found none.
    quiet = "is the baseline" if state.baseline == verdict.run_id else "found no regression"
    headline = "; ".join(findings) or f"the last nightly run {quiet}"
    outcome: Literal["passed", "failed"] = "failed" if findings else "passed"
    return Notice(state, outcome, headline, verdict.started_at, reasons, verdict.run_id)
