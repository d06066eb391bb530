"""The files that a run keeps in `logs/`: a log with a section for each attempt, and a heartbeat."""

import contextlib
import os
import re
import socket
from datetime import UTC, datetime, timedelta
from itertools import chain

import psutil
from pydantic import BaseModel, Field

from orchestrator.redact import redact
from orchestrator.store.files import StoreError, logger, safe_name
from orchestrator.store.location import Location, locate
from orchestrator.store.place import Place
from orchestrator.tasks import Outcome, Task
from orchestrator.text import describe, describe_progress, printable

SILENCE = timedelta(minutes=5)
"""A run on another machine that has not written for this long counts as killed."""
_HEADING = re.compile(rb"== \S+ run ([0-9a-f]+) ")


class RunningTask(BaseModel):
    """A task that a worker is running."""

    trial: str
    call: str
    node: str
    gpu_id: str | None
    pid: int
    seconds: float
    log: str
    """This file on the worker's node holds the worker's own output."""
    phase: str | None = None
    done: int = 0
    total: int = 0
    """The phase has this many steps. It is 0 for a phase that counts none."""

    @property
    def progress(self) -> str:
        """The phase and its steps, for people."""
        return describe_progress(self.phase, self.done, self.total)


class Heartbeat(BaseModel):
    """What a run is doing now. `logs/<run_id>.json` is rewritten every few seconds, and removed when the run ends."""

    host: str = Field(default_factory=socket.gethostname)
    pid: int = Field(default_factory=os.getpid)
    process_started: float = Field(default_factory=lambda: psutil.Process().create_time())
    updated_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    seconds_left: float | None = None
    workers: int = 0
    running: list[RunningTask] = Field(default_factory=list)

    @property
    def alive(self) -> bool:
        """Whether the driver that wrote this still runs."""
        if self.host != socket.gethostname():
            return datetime.now(UTC) - self.updated_at < SILENCE
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            same = abs(process.create_time() - self.process_started) < 5  # the clock may have been set
            return same and process.status() != psutil.STATUS_ZOMBIE
        return False


class RunLog:
    """The log and the heartbeat of one run."""

    def __init__(self, results: Location, run_id: str) -> None:
        self._results, self._name = locate(results), safe_name(run_id)
        self._folder = self._results / "logs"
        self.path = self._folder / f"{self._name}.log"
        self._heartbeat = self._folder / f"{self._name}.json"
        self._unwritten: list[str] = []

    def note(self, text: str) -> None:
        """Adds a message."""
        self._unwritten.append(f"== {_now()} note: {printable(redact(text))}\n")

    def attempt(self, task: Task, outcome: Outcome, verdict: str) -> None:
        """Adds a heading, and under it all that the task logged or printed."""
        worker = outcome.worker
        place = f" on {worker.node}, pid {worker.pid}" if worker else ""
        place += f", GPU {worker.gpu_id}" if worker and worker.gpu_id else ""
        heading = f"== {_now()} {task.call} {task.trial.trial_id} {describe(task.trial)}"
        self._unwritten.append(f"{heading}: attempt {task.attempts}{place}: {printable(verdict)}\n")
        self._unwritten += [f"   {line}\n" for line in outcome.log.splitlines()]

    def flush(self) -> None:
        """Writes what was added."""
        lines, self._unwritten = self._unwritten, []
        if lines:
            self.path.append("".join(lines))

    def beat(self, heartbeat: Heartbeat) -> None:
        """Writes the heartbeat, which shows that the run is alive and what it is doing."""
        self._heartbeat.write(heartbeat.model_dump_json().encode(), durable=False)

    def end(self) -> None:
        """Removes the heartbeat."""
        self._folder.discard(self._heartbeat.name)

    def compact(self) -> None:
        """Joins the parts of the run's log and of its search journal. Nothing can be added to either afterwards."""
        try:
            self._folder.compact([self.path.name])
            (self._results / "searches").compact([f"{self._name}.jsonl"])
        except StoreError as error:
            logger.warning("%s The next run that ends will compact this run's log.", error)

    def heartbeat(self) -> Heartbeat | None:
        """Reads the last heartbeat, if there is one."""
        with contextlib.suppress(OSError, ValueError):
            return Heartbeat.model_validate_json(self._heartbeat.read())
        return None

    def where(self) -> str:
        """The log's path, or a pattern for its parts."""
        in_parts = any(part.name != self.path.name for part in self.path.parts())
        return str(self._folder / f"{self._name}.*.log" if in_parts else self.path)

    def places(self) -> dict[str, str]:
        """Returns the `path:line` of each trial's last attempt, by `trial_id`."""
        return dict(chain.from_iterable(self._folder.map(_headings, self.path.parts())))


def _headings(part: Place) -> list[tuple[str, str]]:
    with contextlib.suppress(OSError):
        found = enumerate(map(_HEADING.match, part.read().splitlines()), 1)
        return [(match[1].decode(), f"{part}:{number}") for number, match in found if match]
    return []


def _now() -> str:
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
