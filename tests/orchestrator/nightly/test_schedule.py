import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from orchestrator.nightly.schedule import parse_when
from orchestrator.nightly.units import on_calendar
from orchestrator.nightly.webhook import URL_VARIABLE
from quant.errors import InputError
from tests.orchestrator.command import quantsweep

THEIRS = (
    b"MAILTO = ''\n  # caf\xe9 \r\n\n00 05 * * MON   backup 100\\%  # mine\nnot a valid line\n@daily last"
)
needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")


@pytest.fixture
def spec(tmp_path, monkeypatch):
    folder = tmp_path / 'it\'s 100% "é" $HOME #1'
    folder.mkdir()
    (folder / "my spec.yaml").write_text(
        "name: night\nmodels: [phi]\ndatasets: [pydoc]\nmethods: [{method: woq, bits: 4}]"
    )
    monkeypatch.chdir(folder)
    return folder / "my spec.yaml"


def test_add_list_and_remove_leave_other_lines_alone(spec, tmp_path):
    def schedule(*arguments):
        return quantsweep("schedule", *arguments, "--crontab", crontab)

    def listed():
        return [(entry["name"], entry["when"]) for entry in json.loads(schedule("list", "--json").out)]

    crontab = tmp_path / "crontab"
    crontab.write_bytes(THEIRS)
    assert schedule("add", spec.name).code == 0
    assert "Rescheduled" in schedule("add", spec, "--at", "3:30", "--workers", 2).out
    assert "--name" in schedule("add", spec, "--results", "results2").err
    schedule("add", spec, "--results", "results2", "--name", "weekly", "--at", "0 4 * * sun")
    assert listed() == [("night", "30 3 * * *"), ("weekly", "0 4 * * sun")]
    assert crontab.read_bytes().startswith(THEIRS + b"\n")
    assert "the crontab has night, weekly" in schedule("remove", "nihgt").err
    assert schedule("remove", spec).code == schedule("remove", "weekly").code == 0
    assert listed() == [] and crontab.read_bytes() == THEIRS + b"\n"


def test_the_line_works_as_cron_runs_it(spec, tmp_path, monkeypatch, webhook):
    """The spec is broken after scheduling, so that the night ends early, and tells the webhook."""
    (spec.parent / "secrets").write_text(f"{URL_VARIABLE}='{os.environ[URL_VARIABLE]}'\n")
    monkeypatch.setenv("HF_HOME", "/some where/50%")
    line = quantsweep("schedule", "add", spec.name, "--env-file", "secrets", "--print", "cron").out
    assert "s3cr3t" not in line and r"HF_HOME='/some where/50\%'" in line
    spec.write_text("modles: []")
    # Cron ends the command at the first bare %, unescapes the others, and sets next to nothing for sh.
    command = re.split(r"(?<!\\)%", line.split(maxsplit=5)[5])[0].replace(r"\%", "%")
    done = subprocess.run(
        ["/bin/sh", "-c", command], cwd="/", env={"PATH": "/usr/bin:/bin", "HOME": str(tmp_path)}
    )
    assert done.returncode == 2
    assert str(spec) in (spec.parent / "results" / "nightly" / "night.log").read_text()
    assert "modles" in webhook.texts[0]


def test_an_unreadable_crontab_is_never_taken_for_an_empty_one(spec, tmp_path, monkeypatch):
    program = tmp_path / "bin" / "crontab"
    program.parent.mkdir()
    monkeypatch.setenv("PATH", str(program.parent))
    assert "install cron" in quantsweep("schedule", "add", spec).err
    for complaint, code in (("Permission denied", 2), ("no crontab for you", 0)):
        program.write_text(
            f'#!/bin/sh\n[ "$1" = -l ] && echo {complaint} >&2 && exit 1\n/bin/cat > "$0.new"\n'
        )
        program.chmod(0o755)
        assert quantsweep("schedule", "add", spec).code == code
        assert program.with_suffix(".new").exists() == (code == 0)


@pytest.mark.parametrize("results", ["a\nb", "a\\%b", "long/" * 100])
def test_what_cron_cannot_take_is_refused(spec, tmp_path, results):
    assert quantsweep("schedule", "add", spec, "--results", results, "--crontab", tmp_path / "tab").code == 2
    assert not (tmp_path / "tab").exists()


@pytest.mark.parametrize(
    "when",
    [
        "24:00",
        "2am",
        "",
        "* * * *",
        "60 * * * *",
        "*/0 * * * *",
        "5-1 * * * *",
        "0 2 30 2 *",
        "@reboot",
        "0 2 * * * ls",
    ],
)
def test_bad_times(when):
    with pytest.raises(InputError, match="--at is"):
        parse_when(when)


@needs_systemd
@pytest.mark.parametrize(
    ("when", "moments"),
    [
        ("02:00", ["01-01 02:00", "01-02 02:00", "01-03 02:00"]),
        ("*/40 5 * feb *", ["02-01 05:00", "02-01 05:40", "02-02 05:00"]),
        ("0 2 * * 1-7/2", ["01-01 02:00", "01-03 02:00", "01-05 02:00"]),  # 2025 began on a Wednesday
        ("0 2 7 * sat", ["01-04 02:00", "01-07 02:00", "01-11 02:00"]),
        ("0 2 */2 * sat", ["01-11 02:00", "01-25 02:00", "02-01 02:00"]),
    ],
)
def test_systemd_fires_when_cron_would(when, moments):
    command = [
        "systemd-analyze",
        "calendar",
        "--iterations=3",
        "--base-time=2025-01-01",
        *on_calendar(parse_when(when)),
    ]
    answer = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"TZ": "UTC"}, check=True
    )
    assert sorted(set(re.findall(r"2025-(\d\d-\d\d \d\d:\d\d)", answer.stdout)))[:3] == moments


@needs_systemd
def test_systemd_verifies_the_units(spec, tmp_path):
    done = quantsweep(
        "schedule", "add", spec, "--print", "systemd", "--env-file", spec, "--out", tmp_path / "units"
    )
    units = done.out.splitlines()
    verdict = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert (len(units), verdict.returncode) == (2, 0) and "quantsweep" not in verdict.stderr
    service = (tmp_path / "units" / "quantsweep-night.service").read_text()
    assert sys.executable in service and r"it's 100%% \"é\" $HOME #1/my spec.yaml" in service
    assert "TimeoutStartSec=72000" in service


def test_a_bucket_gets_its_settings_a_local_log_and_no_secret(spec, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("AWS_PROFILE", "research")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-long-secret")
    done = quantsweep("schedule", "add", spec, "--results", "s3://bucket/sweeps/", "--print", "cron")
    assert "--results s3://bucket/sweeps #" in done.out and "AWS_PROFILE=research" in done.out
    assert f">>{tmp_path}/quantsweep/night.log" in done.out
    assert "a-long-secret" not in done.out + done.err and "AWS_SECRET_ACCESS_KEY" in done.err
    assert "AWS_" not in quantsweep("schedule", "add", spec, "--print", "cron").out
