"""When and how a nightly sweep starts, whether cron, systemd or Kubernetes starts it."""

import calendar
import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.redact import redact
from quant.errors import InputError

# What a sweep needs of today's shell and would not find in cron's. None of these is a secret.
CARRIED = (
    "CUDA_VISIBLE_DEVICES",
    "HF_DATASETS_CACHE",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_HUB_OFFLINE",
    "LD_LIBRARY_PATH",
    "QUANTSWEEP_CACHE",
    "RAY_ADDRESS",
    "XDG_CACHE_HOME",
)
CARRIED_FOR_A_BUCKET = (
    "AWS_CONFIG_FILE",
    "AWS_DEFAULT_REGION",
    "AWS_ENDPOINT_URL",
    "AWS_MAX_ATTEMPTS",
    "AWS_PROFILE",
    "AWS_REGION",
    "AWS_SHARED_CREDENTIALS_FILE",
    "QUANTSWEEP_BUCKET_TIMEOUT",
    "GOOGLE_APPLICATION_CREDENTIALS",
)
WEEKDAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_FIELDS = ((0, 59, ()), (0, 23, ()), (1, 31, ()), (1, 12, _MONTHS), (0, 7, WEEKDAYS))
_PART = re.compile(r"(?:\*|([a-z0-9]+)-([a-z0-9]+))(?:/([0-9]+))?|([a-z0-9]+)")
_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


@dataclass(frozen=True)
class Schedule:
    name: str
    when: str
    """Five cron fields."""
    spec: Path
    results: Path | str
    """An absolute folder, or the URL of a bucket."""
    log: Path
    """Cron appends the output to this file."""
    timeout: float
    """The seconds after which a night counts as hung."""
    address: str | None = None
    options: list[str] = field(default_factory=list)
    """Further options of `quantsweep nightly`."""
    env_file: Path | None = None
    """This is the user's own file of secrets, which is read each time the sweep starts."""
    environment: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for text in (*self.command, str(self.env_file), str(self.log), *self.environment.values()):
            if not text.isprintable() or "\\" in text:  # crons differ in what they make of a backslash
                raise InputError(f"cannot schedule {text!r}: it holds a backslash, a line break or the like")

    @property
    def arguments(self) -> list[str]:
        address = ["--address", self.address] if self.address else []
        return ["nightly", str(self.spec), "--results", str(self.results), *address, *self.options]

    @property
    def object_name(self) -> str:
        """A name that suits both systemd and Kubernetes, which wants a DNS label of at most 52 characters."""
        return re.sub(r"[^a-z0-9]+", "-", f"quantsweep-{self.name.lower()}")[:52].rstrip("-")

    @property
    def command(self) -> list[str]:
        """The command needs no PATH and no activated environment, and imports nothing from the folder it starts in."""
        return [sys.executable, "-P", "-m", "orchestrator.cli", *self.arguments]


def carried_environment(in_a_bucket: bool) -> dict[str, str]:
    return {
        name: value
        for name in (*CARRIED, *(CARRIED_FOR_A_BUCKET if in_a_bucket else ()))
        if (value := os.environ.get(name)) is not None and redact(value) == value
    }


def parse_when(text: str) -> str:
    """Five cron fields, from a time of day or a cron expression.

    >>> parse_when("02:00"), parse_when("@weekly"), parse_when("30 1 * * mon-fri")
    ('0 2 * * *', '0 0 * * 0', '30 1 * * mon-fri')
    """
    when = " ".join(text.lower().split())
    if clock := re.fullmatch(r"([01]?[0-9]|2[0-3]):([0-5][0-9])", when):
        return f"{int(clock[2])} {int(clock[1])} * * *"
    when = _SHORTHANDS.get(when, when)
    try:
        _, _, days, months, _ = expand(when)
    except ValueError:
        raise InputError(
            f"--at is {text!r}; give a time such as 02:00, or five cron fields such as '0 2 * * 1-5'"
        ) from None
    longest = max(calendar.monthrange(2000, month)[1] for month in months)
    if min(days) > longest and when.split()[4].startswith("*"):
        raise InputError(f"--at is {text!r}, a date that never comes")
    return when


def needs_both_days(when: str) -> bool:
    """Whether cron wants a day to fit both the day and the weekday. It does if either starts with a star."""
    return any(field.startswith("*") for field in when.split()[2::2])


def expand(when: str) -> list[list[int]]:
    """The minutes, hours, days, months and weekdays (0 is Sunday) that the fields allow.

    >>> expand("*/20 1,3 1 jan-feb 1-7/2")
    [[0, 20, 40], [1, 3], [1], [1, 2], [0, 1, 3, 5]]
    """
    fields = []
    for text, (low, high, names) in zip(when.split(), _FIELDS, strict=True):
        values: set[int] = set()
        for part in text.split(","):
            if not (found := _PART.fullmatch(part)):
                raise ValueError(part)
            ends = (found[1] or found[4] or str(low), found[2] or found[4] or str(high))
            first, last = (names.index(end) + low if end in names else int(end) for end in ends)
            if not low <= first <= last <= high:
                raise ValueError(part)
            values.update(range(first, last + 1, int(found[3] or 1)))
        fields.append(sorted({value % 7 for value in values} if names is WEEKDAYS else values))
    return fields
