"""100 faults strike sweeps on a folder and on a bucket, and no stored row may be lost or doubled.

    python -m benchmarks.chaos [--seed 0] [--scale 1] [--only bucket]

Drivers, workers and compactions are killed, the folder's own small disk is filled, and the S3 server is killed. Ray,
the store and the server are real, and a stand-in sleeps in place of each trial. It moves itself into a network
namespace with only loopback.
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import psutil

from benchmarks.loopback_cluster import LoopbackCluster, loopback_cluster
from benchmarks.s3_server import BUCKET, S3Server, is_isolated, isolated, s3_server, why_unavailable
from benchmarks.standin import write_model
from orchestrator.cluster.embedded import environment
from orchestrator.store import RunWriter, StoreError, read_rows
from orchestrator.store.parts import layouts
from orchestrator.store.writer import compact_rows

FAULTS = {
    "folder": {"driver": 14, "ending driver": 4, "worker": 16, "disk": 16},
    "bucket": {"driver": 14, "ending driver": 4, "compaction": 4, "worker": 16, "server": 12},
}
METHOD = {"method": "woq", "bits": list(range(2, 9)), "clip": [0, 0.01, 0.02], "group_size": [None, 16, 32]}
TRIALS = 64  # of each sweep, with `base`
COMPARED = ["run_id", "model", "trial_id", "status", "window_nll"]  # the stand-in puts its times in the last
PATIENCE = 300.0  # seconds


def drive(receipts: str, *arguments: str) -> None:
    """`quantsweep` with the stand-in. It notes each row that the store has accepted, in a file on another disk."""
    import orchestrator.run
    from orchestrator.cli import main

    execute, add_many = orchestrator.run.execute, RunWriter.add_many

    def add_and_note(writer: RunWriter, rows: Iterable[Mapping[str, Any]]) -> None:
        add_many(writer, rows := list(rows))
        with open(receipts, "a") as file:
            file.write("".join(_facts(row) + "\n" for row in rows))

    RunWriter.add_many = add_and_note
    session = "benchmarks.standin:SleepingSession"
    orchestrator.run.execute = lambda spec, options: execute(spec, replace(options, session=session))
    main(list(arguments))


def _facts(row: Mapping[str, Any]) -> str:
    return json.dumps([row[name] for name in COMPARED])


def until(condition: Callable[[], object], pause: float = 0.02) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"nothing happened for {PATIENCE:g} s")
        time.sleep(pause)


@contextlib.contextmanager
def small_disk(path: Path) -> Iterator[Path]:
    """A file system of 32 MB, which only this namespace sees."""
    path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "chaos", path], check=True)
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


class Campaign:
    """One sweep after another into the same results. After a fault, the same command is run again."""

    def __init__(
        self,
        folder: Path,
        results: str,
        faults: list[str],
        cluster: LoopbackCluster,
        server: S3Server,
        rng: random.Random,
    ) -> None:
        self.folder, self.results, self.cluster, self.server, self.rng = folder, results, cluster, server, rng
        self.faults, self.to_come = faults, list(faults)
        folder.mkdir()
        (folder / "text.txt").write_text("the stand-in reads none of this\n" * 500)
        (folder / "receipts").touch()
        self.sweeps = self.starts = self.on_ray = self.in_compaction = 0
        self.known: set[str] = set()
        """Every row that a driver was told is stored, or that a reader has seen."""
        self.lost: set[str] = set()
        self.doubled: set[str] = set()
        self.next_sweep()

    def next_sweep(self) -> None:
        self.sweeps += 1
        model = write_model(self.folder / f"model-{self.sweeps}", seconds=0.1, weight=self.sweeps)
        spec = {"models": [str(model)], "datasets": ["./text.txt"], "methods": [METHOD]}
        resources = {"device": "cpu", "cpus": 1, "retries": 20}
        (self.folder / "spec.json").write_text(json.dumps(spec | {"resources": resources}))
        self.start()

    def start(self) -> None:
        """Workers are slow to start, so a driver uses Ray only if one of them is to be killed before it is."""
        on_ray = "worker" in takewhile(("worker", "server", "compaction").__contains__, self.to_come)
        where = ["--address", self.cluster.address] if on_ray else ["--in-process"]
        code = "import sys; from benchmarks.chaos import drive; drive(*sys.argv[1:])"
        command = [sys.executable, "-c", code, self.folder / "receipts", "run", self.folder / "spec.json"]
        with (self.folder / "output.txt").open("wb") as log:
            self.driver = subprocess.Popen(
                [*command, "--results", self.results, *where],
                stdout=log,
                stderr=log,
            )
        self.starts += 1
        self.on_ray += on_ray

    def receipts(self) -> list[str]:
        return (self.folder / "receipts").read_text().split("\n")[:-1]

    def ended(self, complaint: str | None = None) -> int:
        """Waits for the driver, which must succeed, or else exit 2 with the complaint."""
        code, output = self.driver.wait(PATIENCE), (self.folder / "output.txt").read_text()
        excused = code == 2 and complaint is not None and complaint in output
        if (code and not excused) or "Traceback" in output or "damaged" in output:
            raise SystemExit(f"the driver exited with {code}:\n{output[-4000:]}")
        return code

    def running_until(self, condition: Callable[[], object]) -> None:
        """Starts sweep after sweep, until a driver is at work while the condition holds."""

        def reached() -> object:
            if self.driver.poll() is None:
                return condition()
            self.ended()
            self.check()
            self.next_sweep()
            return False

        until(reached)

    def strike(self, fault: str) -> None:
        rows = len(self.receipts()) + self.rng.randint(1, 12)
        self.running_until(lambda: len(self.receipts()) >= rows)
        time.sleep(self.rng.uniform(0, 0.1))
        if fault == "worker":
            self.running_until(self.kill_a_worker)
        else:
            self.running_until(self.is_ending if fault == "ending driver" else lambda: True)
        self.to_come.pop(0)
        if fault == "disk":
            self.fill_the_disk()
        elif fault == "server":
            self.drop_the_server()
        elif fault == "compaction":
            self.kill_a_compaction()
        elif fault != "worker":
            self.kill_the_driver()

    def kill_the_driver(self) -> None:
        self.driver.kill()
        self.driver.wait()
        self.check()
        self.start()

    def kill_a_compaction(self) -> None:
        """It runs beside the driver, and dies between writing a file and deleting the last of its parts."""
        command = [sys.executable, "-m", "orchestrator.cli", "compact", "--results", self.results]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as compaction:
            until(lambda: compaction.poll() is not None or self.is_compacting())
            compaction.kill()
        self.in_compaction += self.is_compacting()
        self.check()
        compact_rows(self.results)
        self.check()

    def kill_a_worker(self) -> bool:
        for process in self.cluster.processes(self.cluster.nodes[0]):
            with contextlib.suppress(psutil.Error):
                if "Worker.perform" in " ".join(process.cmdline()):
                    process.kill()
                    self.check()
                    return True
        return False

    def fill_the_disk(self) -> None:
        filler = Path(self.results).with_name("filler")
        with filler.open("wb", buffering=0) as file, contextlib.suppress(OSError):
            while True:
                file.write(bytes(2**20))
        self.ended("the disk is full")
        self.check()
        filler.unlink()
        self.start()

    def drop_the_server(self) -> None:
        self.server.kill()
        time.sleep(self.rng.uniform(0, 3))
        self.server.start()
        rows = len(self.receipts())
        until(lambda: self.driver.poll() is not None or len(self.receipts()) > rows)
        until(self.check_if_reachable, pause=1)
        if self.driver.poll() is not None and self.ended("s3://"):
            self.start()

    def is_ending(self) -> bool:
        model = f'"model-{self.sweeps}"'
        rows = sum(model in row for row in self.known.union(self.receipts()))
        return rows >= TRIALS - 1

    def is_compacting(self) -> bool:
        keys = self.server.files.find(f"{self.results}/trials")
        return any(layout.covered for layout in layouts(keys).values())

    def check(self) -> int:
        self.known.update(self.receipts())
        rows = read_rows(self.results, COMPARED).to_pylist()
        found = set(map(_facts, rows))
        self.lost |= self.known - found
        self.doubled |= {
            trial for trial, times in Counter(row["trial_id"] for row in rows).items() if times > 1
        }
        self.known |= found
        return sum(row["status"] == "ok" for row in rows)

    def check_if_reachable(self) -> bool:
        with contextlib.suppress(StoreError):
            self.check()
            return True
        return False

    def run(self) -> bool:
        """Prints what came of the faults, and returns whether all is well."""
        try:
            for number, fault in enumerate(self.faults, 1):
                self.strike(fault)
                print(f"{number}: {fault}; {len(self.known)} rows, {len(self.lost)} lost", file=sys.stderr)
            self.ended()
        finally:
            self.driver.kill()
        import pandas as pd  # not at the top, where each driver would pay for it

        rows, plain = self.check(), pd.read_parquet(f"{self.results}/trials")["trial_id"]
        print(
            f"{self.folder.name}: {', '.join(f'{n} × {fault}' for fault, n in sorted(Counter(self.faults).items()))}"
        )
        print(f"  {self.starts} drivers ({self.on_ray} on Ray) ran {self.sweeps} sweeps")
        print(f"  {self.in_compaction} compactions were killed halfway")
        print(
            f"  {rows} rows of {self.sweeps * TRIALS} trials: {len(self.lost)} lost, {len(self.doubled)} doubled"
        )
        print(f"  pandas reads {len(plain)} rows of {plain.nunique()} trials", flush=True)
        return rows == len(plain) == plain.nunique() == self.sweeps * TRIALS and not self.lost | self.doubled


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of faults")
    parser.add_argument("--only", choices=FAULTS)
    args = parser.parse_args()
    if reason := why_unavailable():
        raise SystemExit(f"the benchmark {reason}")
    if not is_isolated():
        os.execvp("unshare", isolated(sys.executable, "-m", "benchmarks.chaos", *sys.argv[1:]))
    rng, passed = random.Random(args.seed), True
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(environment({"RAY_worker_niceness": "0"}))  # or other programs starve the workers
        server = stack.enter_context(s3_server(folder / "server"))
        cluster = stack.enter_context(loopback_cluster())
        cluster.add_node(num_cpus=2)
        disk = stack.enter_context(small_disk(folder / "disk"))
        for name, results in (("bucket", f"s3://{BUCKET}/results"), ("folder", str(disk / "results"))):
            if args.only not in (None, name):
                continue
            faults = [
                fault for fault, times in FAULTS[name].items() for _ in range(round(times * args.scale))
            ]
            rng.shuffle(faults)
            passed &= Campaign(folder / name, results, faults, cluster, server, rng).run()
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
