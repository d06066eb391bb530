"""Writes a schedule as a systemd timer or as a Kubernetes CronJob."""

import os
import re
from pathlib import Path

import yaml

from orchestrator.nightly.schedule import WEEKDAYS, Schedule, expand
from quant.errors import InputError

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
    name = _object_name(schedule)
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
    either = not any(field.startswith("*") for field in when.split()[2::2])
    dates = [("", day), (weekday, "*")] if either else [(weekday, day)]
    return [f"{names}*-{month}-{numbers} {hour}:{minute}:00" for names, numbers in dates]


def kubernetes_cronjob(schedule: Schedule, image: str, claim: str) -> dict[str, str]:
    """The volume is mounted at the folder that holds both the spec and the results, so paths stay valid."""
    mount = Path(os.path.commonpath([schedule.spec.parent, schedule.results]))
    if mount == mount.parent:
        raise InputError(
            "the spec and the results must lie under one folder, where the pod mounts its volume"
        )
    container = {
        "name": "nightly",
        "image": image,
        "command": ["quantsweep", *(argument.replace("$", "$$") for argument in schedule.arguments)],
        "envFrom": [{"secretRef": {"name": "quantsweep", "optional": True}}],
        "volumeMounts": [{"name": "work", "mountPath": str(mount)}],
    }
    pod = {
        "restartPolicy": "Never",
        "containers": [container],
        "volumes": [{"name": "work", "persistentVolumeClaim": {"claimName": claim}}],
    }
    # A pod that is cut off is retried, and goes on with its night. One that reached a verdict is not.
    verdict = {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [1, 2, 3]}}
    template = {"backoffLimit": 3, "podFailurePolicy": {"rules": [verdict]}, "template": {"spec": pod}}
    cronjob = {
        "apiVersion": "batch/v1",
        "kind": "CronJob",
        "metadata": {"name": _object_name(schedule)},
        "spec": {
            "schedule": _for_kubernetes(schedule.when),
            "concurrencyPolicy": "Forbid",
            "jobTemplate": {"spec": template},
        },
    }
    return {f"{_object_name(schedule)}.yaml": yaml.safe_dump(cronjob, sort_keys=False, allow_unicode=True)}


def _for_kubernetes(when: str) -> str:
    """Rewrites Sunday as 0, because the weekdays of Kubernetes end at 6 while cron also takes 7."""
    *fields, weekdays = when.split()
    if "7" in weekdays:
        weekdays = ",".join(map(str, expand(when)[4]))
    return " ".join([*fields, weekdays])


def _object_name(schedule: Schedule) -> str:
    """Returns a name that suits both systemd and Kubernetes, which wants a DNS label of at most 52 characters."""
    return re.sub(r"[^a-z0-9]+", "-", f"quantsweep-{schedule.name.lower()}")[:52].rstrip("-")


def _quote(word: str) -> str:
    word = word.replace("%", "%%")
    return word if re.fullmatch(r"[\w./=:%-]+", word, re.A) else '"' + word.replace('"', r"\"") + '"'
