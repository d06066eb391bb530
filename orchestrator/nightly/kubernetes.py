"""Writes a schedule as a Kubernetes CronJob."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zoneinfo import available_timezones

import yaml

from orchestrator.nightly.schedule import Schedule, expand, needs_both_days
from quant.errors import InputError, suggest

# A driver needs a Ray node beside it. If the node cannot start, `nightly` still runs, and reports that.
_JOIN = 'timeout 300 ray start --address "$0" --num-cpus 0 --num-gpus 0 --disable-usage-stats; exec "$@"'
_LATEST_START = 6 * 3600  # seconds; a start that the controller missed by more is dropped
_GRACE = 120  # seconds for a night that is ended to store its rows and tell the webhook


@dataclass(frozen=True)
class Pod:
    """What a CronJob needs to know beyond the schedule."""

    image: str
    claim: str
    time_zone: str
    gpus: int = 0

    def __post_init__(self) -> None:
        known = available_timezones() - {"localtime"}
        if self.time_zone not in known:
            raise InputError(
                f"--time-zone {self.time_zone!r} is unknown; {suggest(self.time_zone, known)}"[:200]
            )


def own_time_zone() -> str:
    """The name of the zone in which this machine's cron would read a time."""
    name = os.environ.get("TZ", "").lstrip(":") or os.path.realpath("/etc/localtime")
    return "Etc/UTC" if name == "/etc/localtime" else name.rpartition("zoneinfo/")[2]


def mount_point(schedule: Schedule) -> Path:
    """The folder that holds the spec and any local results. The volume is mounted there, so paths stay valid."""
    folders = [schedule.spec.parent, *([schedule.results] if isinstance(schedule.results, Path) else [])]
    mount = Path(os.path.commonpath(folders))
    if mount == mount.parent:
        raise InputError(
            "the spec and the results must lie under one folder, where the pod mounts its volume"
        )
    return mount


def cronjob(schedule: Schedule, pod: Pod) -> dict[str, str]:
    """The CronJob, by file name."""
    command = ["quantsweep", *schedule.arguments]
    if schedule.address == "auto":
        raise InputError("a pod has no cluster of its own to find; give --address as HOST:PORT of the head")
    if schedule.address not in (None, "local"):
        command = ["sh", "-c", _JOIN, str(schedule.address), *command]
    container: dict[str, Any] = {
        "name": "nightly",
        "image": pod.image,
        "command": [word if word == _JOIN else word.replace("$", "$$") for word in command],
        "envFrom": [{"secretRef": {"name": "quantsweep", "optional": True}}],
        "volumeMounts": [
            {"name": "work", "mountPath": str(mount_point(schedule))},
            {"name": "shared-memory", "mountPath": "/dev/shm"},  # for Ray's object store
        ],
    }
    if pod.gpus:
        container["resources"] = {"limits": {"nvidia.com/gpu": pod.gpus}}
    template = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": _GRACE,
        "containers": [container],
        "volumes": [
            {"name": "work", "persistentVolumeClaim": {"claimName": pod.claim}},
            {"name": "shared-memory", "emptyDir": {"medium": "Memory"}},
        ],
    }
    # A pod that is cut off is retried, and goes on with its night. One that reached a verdict is not.
    verdict = {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [1, 2, 3]}}
    job = {
        "activeDeadlineSeconds": math.ceil(schedule.timeout),  # or a hung night would forbid all later ones
        "backoffLimit": 3,
        "podFailurePolicy": {"rules": [verdict]},
        "template": {"spec": template},
    }
    manifest = {
        "apiVersion": "batch/v1",
        "kind": "CronJob",
        "metadata": {"name": schedule.object_name},
        "spec": {
            "schedule": kubernetes_schedule(schedule.when),
            "timeZone": pod.time_zone,
            "startingDeadlineSeconds": _LATEST_START,
            "concurrencyPolicy": "Forbid",
            "jobTemplate": {"spec": job},
        },
    }
    text = yaml.safe_dump(manifest, sort_keys=False, allow_unicode=True, width=200)
    return {f"{schedule.object_name}.yaml": text}


def kubernetes_schedule(when: str) -> str:
    """Rewrites cron fields so that Kubernetes fires when cron would.

    Its weekdays end at 6, and it takes a day that fits either of the day fields unless one is a bare star.

    >>> kubernetes_schedule("0 2 * * 6-7"), kubernetes_schedule("0 2 */10 * 0-7")
    ('0 2 * * 0,6', '0 2 1,11,21,31 * *')
    """
    minute, hour, _, month, _ = when.split()
    _, _, days, _, weekdays = expand(when)
    day = "*" if len(days) == 31 else ",".join(map(str, days))
    weekday = "*" if len(weekdays) == 7 else ",".join(map(str, weekdays))
    if needs_both_days(when) and "*" not in (day, weekday):
        raise InputError(
            f"cron runs {when!r} on the days that fit both the day and the weekday, and Kubernetes would run it "
            "on those that fit either; make one of the two fields *"
        )
    if not needs_both_days(when) and "*" in (day, weekday):
        day = weekday = "*"
    return " ".join([minute, hour, day, month, weekday])
