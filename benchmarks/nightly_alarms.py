"""Nightly runs raise no false alarm, and miss no real one.

    python -m benchmarks.nightly_alarms [--nights 20]

Runs `quantsweep nightly` on an unchanged sweep of a tiny random model night after night, in this process and
with the default tolerances. Then it brings in faults, one at a time. Exits 1 if any night's verdict is wrong.
"""

import argparse
import json
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from orchestrator.nightly.webhook import URL_VARIABLE
from orchestrator.store import read_manifests
from tests.orchestrator.command import quantsweep
from tests.orchestrator.nightly import faults
from tests.tiny import tiny_model, write_text


@contextmanager
def together(first: AbstractContextManager[object], second: AbstractContextManager[object]) -> Iterator[None]:
    with first, second:
        yield


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--nights", type=int, default=20)
    nights = parser.parse_args().nights
    os.environ.pop(URL_VARIABLE, None)  # these alarms are for nobody
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, text = tiny_model(folder / "tiny"), write_text(folder / "notes.txt")
        spec, results = folder / "s.json", folder / "results"
        usual = {"models": [str(model)], "datasets": [str(text)], "eval": {"window": 64}}
        methods = [{"method": "woq", "bits": [4, 8]}, {"method": "comb", "function": "asinh", "bits": 4}]
        spec.write_text(json.dumps(usual | {"methods": methods}))

        def night() -> tuple[int, str]:
            done = quantsweep("nightly", spec, "--results", results, "--in-process")
            return done.code, done.out or done.err

        def respecified(**changes: object) -> AbstractContextManager[None]:
            return faults.edited(spec, json.dumps(usual | {"methods": methods} | changes).encode())

        alarms = [told for code, told in (night() for _ in range(1 + nights)) if code]
        rechecks = sum(run.kind == "recheck" for run in read_manifests(results))
        print(f"{nights} unchanged nights: {len(alarms)} alarms; times were measured again on {rechecks}")
        print(*(f"{told}\n" for told in alarms), sep="", end="", flush=True)
        right = not alarms

        cases: list[tuple[str, AbstractContextManager[object], int, str]] = [
            ("KL rises while perplexity stays", faults.noisier(8, 0.15), 3, "woq, 8 bits: KL"),
            (
                "one word changes, and the model breaks",
                together(faults.one_word_changed(text), faults.scaled_checkpoint(model, 10)),
                3,
                "base: perplexity",
            ),
            (
                "the quantized trials are replaced",
                respecified(methods=[{"method": "woq", "bits": 3}]),
                2,
                "3 bits: not compared",
            ),
            (
                "a first night's model is NaN",
                together(respecified(name="new"), faults.scaled_checkpoint(model, math.nan)),
                2,
                "base is not healthy",
            ),
            ("a hung run holds the lock", faults.lock_held(results, "s", 24), 2, "has held the lock"),
            ("a checkpoint 1% worse", faults.worse_checkpoint(model, text, 64, 0.01), 3, "base: perplexity"),
            ("a trial starts failing", faults.failing(bits=8), 3, "woq, 8 bits: status ok → failed"),
            ("10% more memory", faults.heavier(bits=8, share=0.1), 3, "woq, 8 bits: peak memory"),
        ]
        for label, fault, expected, cause in cases:
            with fault:
                code, told = night()
            causes = [line.strip() for line in told.splitlines() if cause in line]
            print(f"{label}: exit {code}", *(causes[:1] or [told]), sep="\n  ", flush=True)
            right &= code == expected and bool(causes)
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
