"""Our GGUF files against llama-quantize's and auto-round's at their sizes, under llama.cpp and on four unseen texts.

Ours is the candidate that `auto` makes to fill a size, and all are calibrated on the text that the model wrote for it.
The first size's time includes the statistics that the others share. The exit status is 1 if a target is missed. A step
that `--keep` already holds is not run again.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import transformers
from tabulate import tabulate

from benchmarks import headline, llama_cpp, real
from benchmarks.unraced import Candidate
from benchmarks.watched import calibration_tokens
from orchestrator.report.page import asset
from orchestrator.report.svg import Plot, Scale, mark
from quant import save_quantized

AUTO_ROUND = "auto-round"
# The most that the mean ratio and the worst one may be.
TARGETS = {"IQ3_XXS": (0.5, 0.7), "IQ2_M": (0.5, 0.7), "Q4_K_M": (0.5, 1.0)}
OURS = {"method": "gguf", "fold_scales": True}


def auto_round(options: argparse.Namespace, folder: Path, name: str, *flags: object) -> llama_cpp.Made:
    """Runs benchmarks/auto_round_peer.py on our calibration text."""
    (tokens := folder / "tokens.json").write_text(json.dumps(calibration_tokens(folder)))
    script, model = Path(__file__).with_name("auto_round_peer.py"), llama_cpp.model_folder(options.model)
    command = [options.auto_round, "-P", script, model, tokens]
    return llama_cpp.once(
        folder / name,
        lambda path: subprocess.run(
            [*command, path, *map(str, flags)], check=True, cwd=folder, stdout=sys.stderr
        ),
    )


def theirs(options: argparse.Namespace, folder: Path, peer: str) -> tuple[Path, float]:
    if peer == AUTO_ROUND:
        return auto_round(options, folder, f"auto-round-{options.bits}.gguf", "--bits", options.bits)
    return headline.peer(options.model, folder, peer)


def ours(options: argparse.Namespace, folder: Path, size_mb: float) -> tuple[Path, float]:
    def make(path: Path) -> None:
        candidate = Candidate(options.model, folder, OURS | {"target_mb": size_mb}, options.effort)
        save_quantized(candidate.quantized(), path, format="gguf")

    made = llama_cpp.once(folder / f"ours-{options.effort}-{size_mb}", make)
    return next(made.path.glob("*.gguf")), made.seconds


class Compared(NamedTuple):
    size_mb: float
    their_kl: float
    """The mean over the texts, as `kl` is."""
    kl: float
    met: bool


def chart(found: dict[str, Compared]) -> str:
    """KL against size, as an SVG file."""
    names = sorted(found, key=lambda name: found[name].size_mb)
    sizes, their_kls, kls, _ = zip(*map(found.__getitem__, names), strict=True)
    titles = "file, MB", "mean KL on four unseen texts (log scale)"
    legend = [("quantsweep", 0), ("llama-quantize with an importance matrix", 1)]
    plot = Plot(Scale.around(sizes), Scale.around(kls + their_kls, log=True), titles, legend=legend)
    for series, values in enumerate((kls, their_kls)):
        points = [(plot.x(size), plot.y(kl)) for size, kl in zip(sizes, values, strict=True)]
        plot.line(points, f"trend s{series}")
        plot.parts += [mark(x, y, series) for x, y in points]
    for name, (x, y) in zip(names, points, strict=True):
        last = name == names[-1]
        plot.text(
            x + (0 if last else 10), y - (14 if last else 6), name, "legend", "middle" if last else "start"
        )
    return str(plot.svg("KL against the size of the file", str(asset("chart.css"))))


def compare(options: argparse.Namespace, folder: Path, peer: str) -> Compared:
    other, their_seconds = theirs(options, folder, peer)
    file, seconds = ours(options, folder, other.stat().st_size // 1000 / 1000)
    expected = headline.references(options, folder)
    found, against = (headline.scores(each, expected) for each in (file, other))
    ratios, cells = headline.side_by_side(found, against)
    cells.append(["MB", *(f"{each.stat().st_size / 1e6:.3f}" for each in (other, file)), None])
    cells.append(["CPU minutes", f"{their_seconds / 60:.1f}", f"{seconds / 60:.1f}", None])
    print(tabulate(cells, ["", peer, f"ours, {options.effort}", "ratio"], floatfmt=".2f"))
    figures = statistics.fmean(ratios.values()), max(ratios.values())
    targets = TARGETS.get(peer, (1.0, 1.0))
    for name, value, target in zip(("mean", "worst"), figures, targets, strict=True):
        print(
            f"{name} ratio: {value:.2f} (target: at most {target:g}){' MISSED' * (value > target)}",
            flush=True,
        )
    means = (statistics.fmean(kl.mean for kl in each.values()) for each in (against, found))
    met = all(value <= target for value, target in zip(figures, targets, strict=True))
    return Compared(file.stat().st_size / 1e6, *means, met)


def parser(description: str | None, model: str) -> argparse.ArgumentParser:
    found = real.parser(description)
    found.set_defaults(model=model)
    found.add_argument("--effort", default="low")
    found.add_argument(
        "--auto-round", default=Path.home() / "auto-round/bin/python", help="a Python that has it"
    )
    found.add_argument("--windows", type=int, default=3, help="of each text")
    found.add_argument("--keep", type=Path, help="Work in this folder, and leave the results there.")
    return found


def main() -> None:
    arguments = parser(__doc__, headline.MODEL)
    arguments.add_argument("--peers", nargs="+", default=list(TARGETS), help=f"types, or {AUTO_ROUND}")
    arguments.add_argument("--bits", type=float, default=4.5, help="of auto-round's mixed scheme")
    arguments.add_argument("--chart", type=Path, help="Draw KL against size into this SVG file.")
    options = arguments.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute() / Path(options.model).name
        Candidate(options.model, folder, OURS | {"target_mb": 1}, options.effort)  # writes the text
        found = {peer: compare(options, folder, peer) for peer in options.peers}
    if options.chart:
        options.chart.write_text(chart({name: each for name, each in found.items() if name != AUTO_ROUND}))
    sys.exit(0 if all(each.met for each in found.values()) else 1)


if __name__ == "__main__":
    main()
