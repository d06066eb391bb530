"""Nightly runs raise no false alarm, and miss no real one.

    python -m benchmarks.nightly_alarms [--nights 20]

Measures an unchanged sweep of a tiny random model night after night, in this process and with the default
tolerances. Then it brings in three faults, one at a time. Exits 1 if any night's verdict is wrong.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from unittest import mock

from orchestrator.nightly.night import Night, run_night
from orchestrator.options import RunOptions
from orchestrator.spec import SweepSpec
from orchestrator.store import read_manifests
from tests.orchestrator.nightly.faults import failing, heavier, worse_checkpoint
from tests.tiny import tiny_model, write_text


@contextmanager
def quietly() -> Iterator[None]:
    with tempfile.TemporaryFile("w") as log, mock.patch("sys.stderr", log):
        yield


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--nights", type=int, default=20)
    nights = parser.parse_args().nights
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, text = tiny_model(folder / "tiny"), write_text(folder / "notes.txt")
        methods = [{"method": "woq", "bits": [4, 8]}, {"method": "comb", "function": "asinh", "bits": 4}]
        spec = SweepSpec.from_dict(
            {"models": [str(model)], "datasets": [str(text)], "eval": {"window": 64}, "methods": methods}
        )
        options = RunOptions(results=folder / "results", in_process=True)

        def night() -> Night:
            with quietly():
                result = run_night(spec, options)
            assert result is not None
            return result

        alarms = [text for _ in range(nights) for text in regressions(night())]
        rechecks = sum(run.kind == "recheck" for run in read_manifests(options.results))
        print(f"{nights} unchanged nights: {len(alarms)} alarms; times were measured again on {rechecks}")
        print(*(f"  {text}\n" for text in alarms), sep="", end="")
        right = not alarms

        faults: list[tuple[str, AbstractContextManager[object], str]] = [
            ("a checkpoint 1% worse", worse_checkpoint(model, text, 64, 0.01), "base: perplexity"),
            ("a trial that starts failing", failing(bits=8), "woq, 8 bits: status ok → failed"),
            ("10% more memory", heavier(bits=8, share=0.1), "woq, 8 bits: peak memory"),
        ]
        for label, fault, expected in faults:
            with fault:
                result = night()
            print(f"{label}: exit {result.exit_code}", *regressions(result), sep="\n  ")
            right &= result.exit_code == 3 and any(expected in text for text in regressions(result))
    return 0 if right else 1


def regressions(night: Night) -> list[str]:
    return [change.text for change in night.comparison.regressions] if night.comparison else []


if __name__ == "__main__":
    sys.exit(main())
