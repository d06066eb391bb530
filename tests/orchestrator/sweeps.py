"""A folder with a spec, a stand-in model and results, and ways to run it."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.standin import write_model
from orchestrator.run import RunOptions, execute
from orchestrator.spec import SweepSpec
from orchestrator.store import read_rows
from tests.orchestrator.standin import SESSION
from tests.tiny import write_text

ROOT = Path(__file__).parents[2]
# The tests' folder is on the driver's path only, so a worker on another node has it only if it was sent.
DRIVER = f"""import runpy, sys
sys.path.append({str(ROOT)!r})
runpy.run_module("tests.orchestrator.driver", run_name="__main__")"""


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


class Sweep:
    def __init__(self, folder, **spec):
        self.folder, self.results, self.path = folder, folder / "results", folder / "spec.json"
        write_model(folder / "model")
        write_text(folder / "notes.txt")
        write_text(folder / "other.txt", seed=1)
        self.spec = {
            "models": ["./model"],
            "datasets": ["./notes.txt"],
            "methods": [{"method": "woq", "bits": [4, 8]}],
        }
        self.change(**spec)
        self.started = []

    def change(self, **spec):
        self.spec |= spec
        self.path.write_text(json.dumps(self.spec))

    def script(self, actions):
        draft = self.folder / "script.draft"
        draft.write_text(json.dumps(actions))
        draft.replace(self.folder / "script.json")

    def open_gate(self):
        (self.folder / "open").touch()

    def execute(self, in_process=True, **options):
        spec = SweepSpec.from_file(self.path)
        return execute(spec, RunOptions(self.results, in_process=in_process, session=SESSION, **options))

    def start(self, *arguments, env=None, prefix=()):
        """Starts `quantsweep run` in a process group of its own, as a shell does."""
        command = [
            *prefix,
            sys.executable,
            "-c",
            DRIVER,
            "run",
            self.path,
            "--results",
            self.results,
            *arguments,
        ]
        output = self.folder / f"output-{len(self.started)}.txt"
        with open(output, "w") as file:
            process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=os.environ | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        process.output = output.read_text
        self.started.append(process)
        return process

    def run(self, *arguments, expect=0, **how):
        return self.finish(self.start(*arguments, **how), expect)

    def finish(self, process, expect=0):
        assert process.wait(240) == expect, process.output()
        assert "Traceback" not in process.output()
        assert "(raylet)" not in process.output()
        return process.output()

    def close(self):
        for process in self.started:
            process.kill()
            process.wait()

    def events(self, name="run"):
        path = self.folder / "events.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [event for event in map(json.loads, lines) if f"{event['name']} ".startswith(f"{name} ")]

    def rows(self):
        return read_rows(self.results).sort_by("created_at").to_pylist()

    def by_bits(self):
        rows = self.rows()
        assert len({row["bits"] for row in rows}) == len(rows), "a trial has two rows"
        return {row["bits"]: row for row in rows}
