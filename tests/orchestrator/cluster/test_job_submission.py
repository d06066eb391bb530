import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.loopback_cluster import loopback_cluster
from tests.orchestrator.sweeps import DRIVER


@pytest.mark.slow
def test_the_same_command_works_under_ray_job_submit(sweep):
    job = sweep.folder / "job"
    (job / "helpers").mkdir(parents=True)
    (job / "helpers" / "__init__.py").touch()
    (sweep.folder / "notes.txt").rename(job / "notes.txt")
    sweep.change(models=[str(sweep.folder / "model")])
    sweep.path.rename(job / "spec.json")
    # One node: a second on this machine would unpack the job's folder over the driver's own.
    with loopback_cluster(include_dashboard=True, num_cpus=1) as cluster:

        def submit(*arguments):
            command = [Path(sys.executable).with_name("ray"), "job", "submit", "--working-dir", job]
            command += ["--runtime-env-json", f'{{"py_modules": ["{job / "helpers"}"]}}']
            command += ["--address", f"http://{cluster.head.webui_url}", "--"]
            entry = [sys.executable, "driver.py", "run", "spec.json", *map(shlex.quote, arguments)]
            return subprocess.run([*command, *entry], capture_output=True, text=True, timeout=240)

        (job / "driver.py").write_text(DRIVER)
        refused = submit()
        assert refused.returncode != 0
        assert "inside the Ray job's temporary folder" in refused.stdout
        done = submit("--results", str(sweep.results))
        assert done.returncode == 0, done.stdout + done.stderr
    assert [row["status"] for row in sweep.rows()] == ["ok"] * 3
