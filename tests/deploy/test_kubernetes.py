"""The CronJob, the RayJob and the Dockerfile, as far as they can be checked without a cluster."""

import itertools
import re
import shlex
import subprocess
import tomllib
from datetime import date, timedelta
from pathlib import Path

import pytest
import typer
import yaml

from orchestrator.cli import build_app
from orchestrator.nightly.kubernetes import Pod, cronjob, kubernetes_schedule
from orchestrator.nightly.schedule import Schedule
from quant.errors import InputError
from tests.orchestrator.command import quantsweep

ROOT = Path(__file__).parents[2]
RAYJOB = yaml.safe_load((ROOT / "deploy" / "rayjob.yaml").read_text())


@pytest.fixture
def printed(tmp_path, monkeypatch):
    folder = tmp_path / "it's $(HOME) $1"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TZ", "Europe/Berlin")

    def run(*options, datasets="pydoc"):
        Path("s.yaml").write_text(
            f"models: [phi]\ndatasets: [{datasets}]\nmethods: [nf4]\nresources: {{device: cuda, night_timeout: 3h}}"
        )
        return quantsweep("schedule", "add", "s.yaml", "--print", "kubernetes", *options)

    return run


def pod_of(manifest):
    return manifest["spec"]["jobTemplate"]["spec"]["template"]["spec"]


def validate(manifest):
    pytest.importorskip("kubernetes_validate").validate(manifest, "1.37", strict=True)


def test_the_cronjob_has_a_zone_deadlines_and_a_gpu(printed):
    manifest = yaml.safe_load(printed("--name", "My Sweep/" * 9).out)
    assert re.fullmatch(r"[a-z0-9][a-z0-9-]{,50}[a-z0-9]", manifest["metadata"]["name"])
    spec, (container,) = manifest["spec"], pod_of(manifest)["containers"]
    assert (spec["schedule"], spec["timeZone"]) == ("0 2 * * *", "Europe/Berlin")
    assert spec["jobTemplate"]["spec"]["activeDeadlineSeconds"] == 3 * 3600
    assert container["resources"] == {"limits": {"nvidia.com/gpu": 1}}
    assert container["command"][0] == "quantsweep" and container["volumeMounts"][0]["mountPath"] == str(
        Path.cwd()
    )
    validate(manifest)


@pytest.mark.parametrize("node_starts", [True, False])
def test_with_an_address_the_pod_starts_a_ray_node_and_then_the_night(printed, tmp_path, node_starts):
    manifest = yaml.safe_load(printed("--address", "head:6379").out)
    (container,) = pod_of(manifest)["containers"]
    for name, status in (("ray", 0 if node_starts else 1), ("quantsweep", 3)):
        (tmp_path / name).write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" ---\nexit {status}\n')
        (tmp_path / name).chmod(0o755)
    # The kubelet turns $$ into $, and $(NAME) into a variable's value.
    expand = lambda found: "$" if found[0] == "$$" else "expanded"  # noqa: E731
    command = [re.sub(r"\$\$|\$\(\w+\)", expand, word) for word in container["command"]]
    done = subprocess.run(command, env={"PATH": f"{tmp_path}:/usr/bin:/bin"}, capture_output=True, text=True)
    node, night, _ = (part.splitlines() for part in done.stdout.split("---\n"))
    here = Path.cwd()
    assert night == ["nightly", f"{here}/s.yaml", "--results", f"{here}/results", "--address", "head:6379"]
    assert done.returncode == 3 and "resources" not in container

    from ray.scripts.scripts import start

    asked = start.make_context("start", node[1:]).params
    assert (asked["address"], asked["num_cpus"], asked["num_gpus"]) == ("head:6379", 0, 0)


@pytest.mark.parametrize(
    ("options", "told"),
    [
        (["--address", "auto"], "HOST:PORT"),
        (["--time-zone", "Europe/Berlim"], "Europe/Berlin"),
        (["--at", "0 2 */2 * sat"], "fit either"),
    ],
)
def test_a_cronjob_that_could_not_work_is_refused(printed, options, told):
    done = printed(*options)
    assert done.code == 2 and told in done.err


def test_data_outside_the_volume_is_named(printed, text_file):
    assert f"{text_file} is outside" in printed(datasets=text_file).err


def firing_days(day, weekday, kubernetes):
    """The days of three years on which the fields fire, by the rules of Vixie cron or of robfig/cron."""

    def allowed(field, low, high):
        values = set()
        for part in field.split(","):
            span, _, step = part.partition("/")
            ends = [low, high] if span == "*" else [int(end) for end in span.split("-")]
            assert low <= ends[0] <= ends[-1] <= high
            values |= set(range(ends[0], ends[-1] + 1, int(step or 1)))
        return values

    days = allowed(day, 1, 31)
    weekdays = {value % 7 for value in allowed(weekday, 0, 6 if kubernetes else 7)}
    if kubernetes:
        both = any(part in ("*", "*/1") for part in f"{day},{weekday}".split(","))
    else:
        both = "*" in (day[0], weekday[0])
    dates = (date(2025, 1, 1) + timedelta(n) for n in range(3 * 365))
    return [d for d in dates if (all if both else any)([d.day in days, d.isoweekday() % 7 in weekdays])]


def test_kubernetes_fires_when_cron_would_or_the_schedule_is_refused():
    days, weekdays = (
        ["*", "*/1", "*/2", "1-31", "1,15", "5,*"],
        ["*", "*/2", "0-7", "6-7", "1-7/2", "3", "1,*"],
    )
    refused = []
    for day, weekday in itertools.product(days, weekdays):
        try:
            fields = kubernetes_schedule(f"0 2 {day} * {weekday}").split()
        except InputError:
            refused.append((day, weekday))
        else:
            assert firing_days(fields[2], fields[4], True) == firing_days(day, weekday, False), (day, weekday)
    assert refused == [*(("*/2", weekday) for weekday in ("*/2", "6-7", "1-7/2", "3")), ("1,15", "*/2")]


def test_the_shipped_cronjob_is_what_the_command_prints():
    spec, address = Path("/data/sweep.yaml"), "raycluster-head-svc:6379"
    schedule = Schedule("sweep", "0 2 * * *", spec, Path("/data/results"), Path(), 72000, address, ["--wait"])
    (text,) = cronjob(
        schedule, Pod("registry.example.com/quantsweep:0.1.0", "quantsweep", "Etc/UTC")
    ).values()
    shipped = yaml.safe_load((ROOT / "deploy" / "cronjob.yaml").read_text())
    assert shipped == yaml.safe_load(text)
    validate(shipped)


def test_the_rayjob_names_the_images_ray_and_every_pod_sees_the_models():
    cluster = RAYJOB["spec"]["rayClusterSpec"]
    assert f"\nray=={cluster['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()
    _, name, *arguments = shlex.split(RAYJOB["spec"]["entrypoint"])
    typer.main.get_command(build_app()).commands[name].make_context(name, arguments)
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        (mount,), (volume,) = pod["containers"][0]["volumeMounts"], pod["volumes"]
        assert (mount["name"], mount["mountPath"]) == (volume["name"], "/data")
        assert volume["persistentVolumeClaim"] == {"claimName": "quantsweep"}
        validate({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, "spec": pod})


def test_the_dockerfile_copies_all_that_the_package_is_built_from():
    lines = re.findall(r"^COPY (.*)", (ROOT / "deploy" / "Dockerfile").read_text(), re.M)
    copied = {source for line in lines for source in line.split()[:-1]}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = {name.rstrip(".*") for name in project["tool"]["setuptools"]["packages"]["find"]["include"]}
    assert copied == {"pyproject.toml", "constraints.txt", project["project"]["readme"], *packages}
