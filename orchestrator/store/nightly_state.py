"""What a sweep remembers between nights: `nightly/<sweep>.json`."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel, Field

from orchestrator.store.files import StoreError, list_files, locked, replace_file, report_damage, safe_name


class Alarm(BaseModel):
    """One regression, as reports show it."""

    trial_key: str
    text: str


class Verdict(BaseModel):
    """How the last night that ran to its end compared with the baseline."""

    run_id: str
    started_at: datetime
    failed: int = 0
    uncompared: int = 0
    """How many trials have a baseline with rounded logits."""
    alarms: list[Alarm] = Field(default_factory=list)


class SweepState(BaseModel):
    sweep: str
    baseline: str | None = None
    """The run that every night is compared with."""
    night_started_at: datetime | None = None
    """This is set while a night is under way, and so stays set after one was cut off."""
    verdict: Verdict | None = None


def state_path(results: Path, sweep: str, suffix: str = ".json") -> Path:
    return results / "nightly" / f"{safe_name(sweep)}{suffix}"


def read_state(results: Path, sweep: str) -> SweepState:
    """Reads a sweep's state. A damaged file is an error, because starting anew would silently move the baseline."""
    path = state_path(results, sweep)
    try:
        return SweepState.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return SweepState(sweep=sweep)
    except (OSError, ValueError) as error:
        raise StoreError(
            f"{path}, which pins the baseline, is damaged or unreadable; restore it, or delete it and pin "
            "a run with `quantsweep accept RUN`"
        ) from error


def read_states(results: Path) -> list[SweepState]:
    """Every sweep's state that can be read."""
    states = []
    for path in list_files(results / "nightly", ".json"):
        try:
            states.append(SweepState.model_validate_json(path.read_bytes()))
        except (OSError, ValueError) as error:
            report_damage(path, error)
    return states


@contextmanager
def editing(results: Path, sweep: str) -> Iterator[SweepState]:
    """Changes the state under a lock, so that `accept` and a running night do not undo each other."""
    with locked(results / "nightly" / ".state.lock"):
        state = read_state(results, sweep)
        yield state
        replace_file(state_path(results, sweep), state.model_dump_json(indent=1).encode())
