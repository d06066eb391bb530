"""Puts the error that ended a night into the reports, which would otherwise go on showing the night before."""

from datetime import UTC, datetime
from pathlib import Path

from orchestrator.redact import redact
from orchestrator.report import write_reports
from orchestrator.spec.sweep import read_named
from orchestrator.store.location import Location
from orchestrator.store.nightly_state import NightError, SweepState, editing, read_states
from quant.errors import InputError


def report_error(results: Location, spec_file: Path, cause: str) -> None:
    """Does nothing where no night of the file's sweep has begun in these results."""
    if sweep := _sweep_of(spec_file, read_states(results)):
        with editing(results, sweep) as state:
            state.night_error = NightError(at=datetime.now(UTC), text=redact(cause))
        write_reports(results)


def _sweep_of(spec_file: Path, states: list[SweepState]) -> str | None:
    """Goes by the name in the file, even if the rest is refused, and otherwise by the file's path."""
    try:
        data = read_named(spec_file).data
    except InputError:
        data = None
    if isinstance(data, dict):
        found = [state for state in states if state.sweep == data["name"]]
    else:
        found = [state for state in states if state.spec_file == str(spec_file.absolute())]
    return found[0].sweep if len(found) == 1 else None
