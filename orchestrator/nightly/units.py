"""Writes a schedule as a systemd timer."""

import math
import re

from orchestrator.nightly.schedule import WEEKDAYS, Schedule, expand, needs_both_days

_SIZES = (60, 24, 31, 12, 7)


def systemd_units(schedule: Schedule) -> dict[str, str]:
    """A user's service and its timer, by file name."""
    service = [
        "[Unit]",
        f"Description=quantsweep nightly sweep {schedule.name}",
        "",
        "[Service]",
        "Type=oneshot",
        *(f"Environment={_quote(f'{name}={value}')}" for name, value in schedule.environment.items()),
        *([f"EnvironmentFile={str(schedule.env_file).replace('%', '%%')}"] if schedule.env_file else []),
        f"ExecStart=:{' '.join(map(_quote, schedule.command))}",  # the colon keeps $ in a path as it is
        f"TimeoutStartSec={math.ceil(schedule.timeout)}",  # or a hung night would keep the timer from firing
        "KillMode=mixed",
    ]
    timer = [
        "[Unit]",
        f"Description=Schedule of the quantsweep sweep {schedule.name}",
        "",
        "[Timer]",
        *(f"OnCalendar={moment}" for moment in on_calendar(schedule.when)),
        "Persistent=true",
        "",
        "[Install]",
        "WantedBy=timers.target",
    ]
    name = schedule.object_name
    return {f"{name}.service": "\n".join(service) + "\n", f"{name}.timer": "\n".join(timer) + "\n"}


def on_calendar(when: str) -> list[str]:
    """Cron fields as calendar events. Given both a day and a weekday, cron runs on either.

    >>> on_calendar("0 2 1 * sat,sun")
    ['*-*-01 02:00:00', 'Sun,Sat *-*-* 02:00:00']
    """
    fields = expand(when)
    minute, hour, day, month, _ = (
        "*" if len(values) >= size else ",".join(f"{value:02}" for value in values)
        for values, size in zip(fields, _SIZES, strict=True)
    )
    days = fields[4]
    weekday = "" if len(days) == 7 else ",".join(WEEKDAYS[value].title() for value in days) + " "
    dates = [(weekday, day)] if needs_both_days(when) else [("", day), (weekday, "*")]
    return [f"{names}*-{month}-{numbers} {hour}:{minute}:00" for names, numbers in dates]


def _quote(word: str) -> str:
    word = word.replace("%", "%%")
    return word if re.fullmatch(r"[\w./=:%-]+", word, re.A) else '"' + word.replace('"', r"\"") + '"'
