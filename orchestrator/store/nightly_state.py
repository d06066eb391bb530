"""What a sweep remembers between nights, in `nightly/<sweep>.json`, and the lock that a night holds."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel, Field

from orchestrator.store.files import StoreError, report_damage, safe_name
from orchestrator.store.location import Location, locate
from orchestrator.store.order import Turn, turn
from orchestrator.store.place import Place


class Alarm(BaseModel):
    """One thing that a night found wrong, as reports show it."""

    trial_key: str
    text: str
    gate: bool = False
    """Whether it is an absolute limit that was broken, which a new baseline does not mend."""
    goal: bool = False
    """Whether it is a search's goal that was missed, which a new baseline does not mend either."""


class Verdict(BaseModel):
    """How the last night that ran to its end compared with the baseline."""

    run_id: str
    started_at: datetime
    failed: int = 0
    uncompared: int = 0
    """How many trials have a baseline with rounded logits."""
    alarms: list[Alarm] = Field(default_factory=list)
    unchecked: list[str] = Field(default_factory=list)
    """The reasons why the night could not check quality."""
    doubts: list[Alarm] = Field(default_factory=list)
    """The trials that failed or could not be checked."""

    @property
    def turn(self) -> Turn:
        """Its run's place among the runs."""
        return turn(self.run_id, self.started_at)


class Holder(BaseModel):
    """The process that holds a sweep's lock. An earlier release leaves no record of its host and id."""

    since: datetime
    host: str | None = None
    pid: int | None = None


class NightError(BaseModel):
    """What stopped a night before its verdict, or kept it from beginning."""

    at: datetime
    text: str


class SweepState(BaseModel):
    sweep: str
    spec_file: str | None = None
    """The file that the last night read, by which the sweep is known when that file can no longer be read."""
    baseline: str | None = None
    """The run that every night is compared with."""
    night_started_at: datetime | None = None
    """This is set while a night is under way, and so stays set after one was cut off."""
    night_follows: str | None = None
    """That night's runs have greater ids than this."""
    night_error: NightError | None = None
    """This is set until a later night begins or gives a verdict."""
    verdict: Verdict | None = None
    holder: Holder | None = None
    """This is set while the lock is held, and so stays set after its holder was killed outright."""


@dataclass(frozen=True)
class Attempt:
    """What came of trying to take a sweep's lock."""

    held_by: Holder | None = None
    """Another process has the lock, so this one did not get it."""
    killed: Holder | None = None
    """This process got the lock, and its last holder never gave it back."""


def scheduled_log(results: Location, name: str) -> Path:
    """The file on this machine to which cron appends a schedule's output."""
    log = state_path(results, name, ".log")
    if isinstance(path := log.resolved(), Path):
        return path
    return Path(
        os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "quantsweep", log.name
    ).resolve()


def state_path(results: Location, sweep: str, suffix: str = ".json") -> Place:
    return locate(results) / "nightly" / f"{safe_name(sweep)}{suffix}"


def read_state(results: Location, sweep: str) -> SweepState:
    """Reads a sweep's state. A damaged file is an error, because starting anew would silently move the baseline."""
    path = state_path(results, sweep)
    try:
        return SweepState.model_validate_json(path.read())
    except (FileNotFoundError, NotADirectoryError):
        return SweepState(sweep=sweep)
    except (OSError, ValueError) as error:
        raise StoreError(
            f"{path}, which pins the baseline, is damaged or unreadable; restore it, or delete it and pin "
            "a run with `quantsweep accept RUN`"
        ) from error


def read_states(results: Location) -> list[SweepState]:
    """Every sweep's state that can be read."""
    states = []
    for path in (locate(results) / "nightly").files(".json"):
        try:
            states.append(SweepState.model_validate_json(path.read()))
        except (OSError, ValueError) as error:
            report_damage(path, error)
    return states


@contextmanager
def editing(results: Location, sweep: str) -> Iterator[SweepState]:
    """Changes the state under a lock, so that `accept` and a running night do not undo each other."""
    with (locate(results) / "nightly" / ".state.lock").locked() as lock:
        state = read_state(results, sweep)
        yield state
        lock.confirm()
        state_path(results, sweep).write(state.model_dump_json(indent=1).encode())


@contextmanager
def night_lock(results: Location, sweep: str) -> Iterator[Attempt]:
    """Tries once to take the sweep's lock for the block, and records who has it since when."""
    lock = state_path(results, sweep, ".lock").lock()
    with ExitStack() as stack:
        stack.callback(lock.release)
        # The lock and the record of its holder change together, as far as another start can see.
        with editing(results, sweep) as state:
            taken = lock.acquire(wait=False)
            now, last = datetime.now(UTC), state.holder
            if taken:
                attempt = Attempt(killed=last if last and last.pid else None)
                state.holder = Holder(since=now, host=socket.gethostname(), pid=os.getpid())
            else:
                state.holder = last or Holder(since=state.night_started_at or now)
                state.holder.since = min(state.holder.since, now)  # or a fast clock would hide a hang
                attempt = Attempt(held_by=state.holder)
        try:
            yield attempt
        finally:
            if not attempt.held_by:
                with (
                    suppress(StoreError),
                    editing(results, sweep) as state,
                ):  # the night's own error comes first
                    lock.confirm()  # or the record is another night's by now
                    state.holder = None
                    lock.release()
