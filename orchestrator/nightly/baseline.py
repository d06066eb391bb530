"""The run that a sweep's nights are compared with."""

from collections.abc import Sequence

from orchestrator.nightly.judgement import judge_run
from orchestrator.query.findings import texts, unhealthy_bases
from orchestrator.query.runs import WITH_SETTINGS, find_run, rows_of
from orchestrator.store import StoreError
from orchestrator.store.location import Location
from orchestrator.store.logits import has_rounded_logits
from orchestrator.store.manifest import Manifest
from orchestrator.store.nightly_state import editing, read_state
from orchestrator.store.schema import MEASURED
from quant.errors import InputError


def pinned(results: Location, manifests: Sequence[Manifest], sweep: str) -> Manifest | None:
    """The sweep's baseline, if it has one."""
    run_id = read_state(results, sweep).baseline
    found = next((run for run in manifests if run.run_id == run_id), None)
    if run_id and not found:
        raise StoreError(
            f"the baseline of {sweep} is run {run_id}, whose record in {results} is unreadable; "
            "restore it, or pin another run with `quantsweep accept RUN`"
        )
    return found


def pin_first(results: Location, manifests: Sequence[Manifest], tonight: Manifest) -> None:
    """If there is no baseline, pins the first run that had all of tonight's trials and a healthy `base` for each model.

    An earlier run with rounded logits is passed over, since tonight's run could not be compared with it.
    """
    keys = {row.trial_key for row in tonight.rows}
    with editing(results, tonight.sweep) as state:
        for run in manifests:
            if state.baseline or run.sweep != tonight.sweep or _objection(run):
                continue
            if not keys <= {row.trial_key for row in run.rows}:
                continue
            rows, lost = rows_of(results, run)
            rounded = run.run_id != tonight.run_id and any(map(has_rounded_logits, rows))
            if not (lost or rounded or unhealthy_bases(rows)):
                state.baseline = run.run_id


def rounded_rows(results: Location, run: Manifest) -> int:
    """How many of the run's rows were scored on 16-bit logits."""
    return sum(map(has_rounded_logits, rows_of(results, run)[0]))


def accept(results: Location, run: Manifest) -> str | None:
    """Makes the run its sweep's baseline, and returns the id of the previous baseline."""
    if objection := _objection(run):
        raise InputError(f"run {run.run_id} cannot be a baseline: {objection}")
    rows, lost = rows_of(results, run, WITH_SETTINGS)
    if lost:
        raise InputError(f"run {run.run_id} cannot be a baseline: {lost} of its rows are not in the store")
    if unhealthy := unhealthy_bases(rows):
        raise InputError(f"run {run.run_id} cannot be a baseline: {unhealthy[0].text}")
    own = judge_run(run, rows, None)
    with editing(results, run.sweep) as state:
        before, state.baseline = state.baseline, run.run_id
        if state.verdict and run.turn >= state.verdict.turn:
            state.verdict.alarms, state.verdict.uncompared = own.alarms, 0  # a baseline mends no gate
            state.verdict.unchecked, state.verdict.doubts = texts(own.unchecked), own.doubts
    return before


def runs_to_compare(
    results: Location, manifests: Sequence[Manifest], names: Sequence[str], sweep: str | None
) -> tuple[Manifest, Manifest]:
    """Finds the earlier and the later run from at most two names.

    A single run is compared with its sweep's baseline, or else with the run before it. No name means `latest`.
    """
    if len(names) > 2:
        raise InputError(f"compare takes two runs, not {len(names)}")
    after = find_run(manifests, names[-1] if names else "latest", sweep)
    if len(names) == 2 and names[0] != "baseline":
        return find_run(manifests, names[0], sweep), after
    baseline = pinned(results, manifests, after.sweep)
    if baseline:
        return baseline, after
    if len(names) == 2:
        raise InputError(f"{after.sweep} has no baseline yet; pin one with `quantsweep accept RUN`")
    earlier = [run for run in manifests if run.sweep == after.sweep and run.turn < after.turn]
    if not (earlier := [run for run in earlier if run.state == "done" and run.kind != "recheck"]):
        raise InputError(
            f"{after.run_id} is the first run of {after.sweep}, so there is nothing to compare it with"
        )
    return earlier[-1], after


def _objection(run: Manifest) -> str | None:
    if run.kind == "recheck":
        return "it only measured some trials' time again; accept the nightly run before it"
    if run.state != "done":
        return f"it did not finish (its state is {run.state})"
    if not any(row.status in MEASURED for row in run.rows):
        return "none of its trials was measured"
    return None
