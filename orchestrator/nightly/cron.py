"""Edits quantsweep's lines in a crontab. Every other line is kept byte for byte."""

import os
import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

from orchestrator.nightly.schedule import Schedule
from orchestrator.store.files import writing
from quant.errors import InputError

LONGEST_COMMAND = 998  # bytes; Debian's cron refuses more
_OURS = re.compile(r"\s*(@\w+|[^#\s]\S*(?:\s+\S+){4})\s+(.*) # quantsweep:(\S+)\s*")


@dataclass(frozen=True)
class Entry:
    name: str
    when: str
    command: str
    """This is the command as the shell receives it."""


def cron_line(schedule: Schedule) -> str:
    log = schedule.log
    settings = [f"{name}={shlex.quote(value)}" for name, value in schedule.environment.items()]
    steps = [f"mkdir -p {shlex.quote(str(log.parent))}", f"exec >>{shlex.quote(str(log))} 2>&1"]
    if settings:
        steps.append(f"export {' '.join(settings)}")
    if schedule.env_file:
        steps += ["set -a", f". {shlex.quote(str(schedule.env_file))}"]
    command = f"{' && '.join([*steps, shlex.join(schedule.command)])} # quantsweep:{schedule.name}"
    command = command.replace("%", r"\%")  # To cron, a bare % is a line break.
    if len(command.encode()) > LONGEST_COMMAND:
        raise InputError(
            f"the command is {len(command.encode())} bytes long, and cron takes {LONGEST_COMMAND}; use "
            f"shorter paths, or move {', '.join(schedule.environment) or 'variables'} to an --env-file"
        )
    return f"{schedule.when} {command}"


class Crontab:
    """The user's crontab, or a file in its format."""

    def __init__(self, file: Path | None = None) -> None:
        self._file = file
        self._lines = re.findall(r"[^\n]*\n|[^\n]+", os.fsdecode(self._read()))

    @property
    def entries(self) -> list[Entry]:
        return [entry for line in self._lines if (entry := _entry(line))]

    def add(self, schedule: Schedule) -> bool:
        """Adds the schedule, and returns whether it replaced one.

        It replaces only one with the same spec and results.
        """
        line = cron_line(schedule) + "\n"
        earlier = [entry for entry in self.entries if entry.name == schedule.name]
        if any(f"{shlex.join(schedule.arguments[:4])} " not in f"{entry.command} " for entry in earlier):
            raise InputError(
                f"{schedule.name} is already scheduled with another spec or results folder; remove it first, or "
                "give this one a --name"
            )
        kept = self._without(schedule.name)
        self._write([*kept, *(["\n"] if kept and not kept[-1].endswith("\n") else []), line])
        return bool(earlier)

    def remove(self, name: str) -> None:
        names = [entry.name for entry in self.entries]
        if name not in names:
            others = f"the crontab has {', '.join(names)}" if names else "the crontab has no sweeps"
            raise InputError(f"nothing is scheduled as {name!r}; {others}")
        self._write(self._without(name))

    def _without(self, name: str) -> list[str]:
        return [line for line in self._lines if (entry := _entry(line)) is None or entry.name != name]

    def _read(self) -> bytes:
        if self._file is None:
            return _crontab("-l")
        try:
            return self._file.read_bytes() if self._file.exists() else b""
        except OSError as error:
            raise InputError(f"cannot read {self._file}: {error.strerror}") from error

    def _write(self, lines: list[str]) -> None:
        content = os.fsencode("".join(lines))
        if self._file is None:
            _crontab("-", content)
        else:
            with writing(self._file):
                self._file.write_bytes(content)  # in place, to keep its owner, mode and links
        self._lines = lines


def _entry(line: str) -> Entry | None:
    found = _OURS.fullmatch(line)
    return found and Entry(found[3], found[1], found[2].replace(r"\%", "%"))


def _crontab(argument: str, content: bytes = b"") -> bytes:
    try:
        done = subprocess.run(
            ["crontab", argument], input=content, capture_output=True, env={**os.environ, "LC_ALL": "C"}
        )
    except FileNotFoundError:
        raise InputError("there is no `crontab` here; install cron, or use --print systemd") from None
    complaint = done.stderr.decode(errors="replace").strip()
    # Any other failure to read must not pass for an empty crontab, which we would then write back.
    if done.returncode and not (argument == "-l" and "no crontab for" in complaint):
        raise InputError(f"crontab refused: {complaint or f'exit status {done.returncode}'}")
    return done.stdout
