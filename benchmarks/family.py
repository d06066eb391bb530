"""The time of `quantsweep auto` for five sizes against that for the middle one, and a chat with each file.

Both start with an empty cache and empty results, and neither runs llama-bench. The ratio is that of the CPU time,
which other programs on the machine do not change. Further flags go to both commands.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

from benchmarks.auto import quantsweep
from benchmarks.llama_server import chat

TARGET = 2.0


def seconds(folder: Path, name: str, model: str, bits: list[float], flags: list[str]) -> tuple[float, float]:
    """The wall time and the CPU time of one command."""
    sizes, before = [word for each in bits for word in ("--max-bits", each)], sum(os.times()[2:4])
    places = ["--out", name, "--results", f"results-{name}"]
    wall = quantsweep(folder, f"cache-{name}", "auto", model, *sizes, *places, "--no-timing", *flags)
    return wall, sum(os.times()[2:4]) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--bits", nargs="+", type=float, default=[4.5, 5.0, 5.5, 6.5, 8.5])
    parser.add_argument("--keep", type=Path, help="Work in this folder, and leave the results there.")
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (options.keep or Path(scratch)).absolute()).mkdir(parents=True, exist_ok=True)
        middle = sorted(options.bits)[len(options.bits) // 2]
        one = seconds(folder, "one", options.model, [middle], flags)
        several = seconds(folder, "family", options.model, options.bits, flags)
        replies = {
            path.name: chat(["-m", path, "--ctx-size", 256], "What is the capital of France?", 16)
            for path in sorted((folder / "family").glob("*.gguf"))
        }
    times = {
        "one_wall_s": one[0],
        "one_cpu_s": one[1],
        "family_wall_s": several[0],
        "family_cpu_s": several[1],
    }
    ratio = several[1] / one[1]
    print(json.dumps({"model": options.model, **times, "ratio": ratio, "replies": replies}, indent=1))
    if ratio > TARGET or sum(map(bool, replies.values())) != len(options.bits):
        raise SystemExit(f"it must take at most {TARGET:g} times as long, and each size must give a reply")


if __name__ == "__main__":
    main()
