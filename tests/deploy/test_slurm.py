"""Runs the Slurm script under bash, with stand-ins for the programs that it calls."""

import contextlib
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests.orchestrator.sweeps import until

SCRIPT = Path(__file__).parents[2] / "deploy" / "slurm.sbatch"
RECORD = '#!/bin/bash\nprintf "%s\\n" "$RAY_AUTH_TOKEN" "$@" > "$0.draft" && mv "$0.draft" "$0.called"\n'
DRIVER = """#!/bin/bash
trap 'sleep 0.2; touch "$0.stored"; exit ${ON_TERM:-130}' TERM
printf "%s\\n" "$RAY_AUTH_TOKEN" "$@" > "$0.draft" && mv "$0.draft" "$0.called"
while [[ -z $STATUS ]]; do sleep 0.05; done
exit $STATUS
"""


class Job:
    def __init__(self, folder):
        self.folder, self.process = folder, None
        programs = {
            "ray": RECORD,
            "srun": RECORD,
            "quantsweep": DRIVER,
            "hostname": "#!/bin/sh\necho n1.site\n",
        }
        programs["scontrol"] = RECORD.replace("printf", f'[[ -e "{folder}/quantsweep.stored" ]] && printf')
        for name, text in programs.items():
            (folder / name).write_text(text)
            (folder / name).chmod(0o755)

    def start(self, nodes=3, **more):
        slurm = {"SLURM_JOB_ID": "77", "SLURM_JOB_NUM_NODES": str(nodes), "SLURM_CPUS_ON_NODE": "96"}
        environment = {"PATH": f"{self.folder}:/usr/bin:/bin", "SLURMD_NODENAME": "n1", **slurm, **more}
        command = [SCRIPT, "run", "my sweep.yaml", "--results", "$HOME"]
        self.process = subprocess.Popen(command, env=environment, start_new_session=True)
        until(lambda: self.called("quantsweep"))
        return self.process

    def called(self, name):
        """The token that the program saw, and its arguments."""
        path = self.folder / f"{name}.called"
        return path.read_text().splitlines() if path.exists() else None


@pytest.fixture
def job(tmp_path):
    made = Job(tmp_path)
    yield made
    if made.process and made.process.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(made.process.pid, signal.SIGKILL)


def warning_signal():
    """Slurm reads directives only up to the first command."""
    header = re.match(r"(#.*\n|\n)*", SCRIPT.read_text())[0]
    assert header.count("#SBATCH") == SCRIPT.read_text().count("#SBATCH") and "#SBATCH --requeue\n" in header
    return signal.Signals["SIG" + re.search(r"^#SBATCH --signal=B:(\w+)@\d+$", header, re.M)[1]]


@pytest.mark.parametrize("status", [0, 3])
def test_every_node_joins_with_its_cores_and_the_job_ends_as_the_run_does(job, status):
    assert job.start(STATUS=str(status)).wait(30) == status and not job.called("scontrol")
    token, *driver = job.called("quantsweep")
    assert driver == ["run", "my sweep.yaml", "--results", "$HOME", "--address", "n1.site:6379", "--wait"]
    step = until(lambda: job.called("srun"))
    assert re.fullmatch("[0-9a-f]{64}", token) and token == job.called("ray")[0] == step[0]
    assert {"--nodes=2", "--ntasks=2", "--exclude=n1", "--cpus-per-task=96"} <= set(step)
    assert step[-5:] == ["ray", "start", "--address", "n1.site:6379", "--block"]

    from ray.scripts.scripts import start

    for arguments in (job.called("ray")[2:], step[-3:]):
        start.make_context("start", arguments)  # Ray's own parser takes them


def test_one_node_needs_no_step(job):
    assert job.start(nodes=1, STATUS="0").wait(30) == 0 and not job.called("srun")


def test_at_the_time_limit_the_run_stores_its_rows_and_then_the_job_is_requeued(job):
    job.start().send_signal(warning_signal())
    assert job.process.wait(30) == 130 and job.called("scontrol")[1:] == ["requeue", "77"]


@pytest.mark.parametrize(
    ("cancelled", "more", "status"),
    [(True, {}, 130), (False, {"SLURM_RESTART_COUNT": "10"}, 130), (False, {"ON_TERM": "0"}, 0)],
    ids=["scancel", "too often", "done just in time"],
)
def test_otherwise_it_is_not_requeued(job, cancelled, more, status):
    job.start(**more).send_signal(signal.SIGTERM if cancelled else warning_signal())
    assert job.process.wait(30) == status and not job.called("scontrol")
