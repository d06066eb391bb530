"""`quantsweep auto`."""

import enum
import math
import os
import re
import shlex
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.common import DEFAULT_RESULTS, Address, Results, Workers, print_table, runtime_names
from orchestrator.cli.spec_flags import DEFAULT_DATA
from orchestrator.text import count, describe_row, printable
from quant.errors import InputError, QuantsweepError

if TYPE_CHECKING:
    from orchestrator.auto.evidence import Evidence
    from orchestrator.auto.proposal import Proposal
    from orchestrator.planning.machine import Node

NOT_MET = 3
_CORES_PER_WORKER = 8  # most of a search is one task after another, so a worker on the CPU gets many cores


class EffortName(enum.StrEnum):
    LOW = "low"
    MEDIUM = "medium"
    HIGH = "high"


def auto(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hub id, a preset, a folder or a LoRA adapter.")
    ],
    runtime: Annotated[
        str,
        typer.Option(
            "--for", metavar="RUNTIME", autocompletion=runtime_names, help="llama.cpp, vllm or transformers."
        ),
    ] = "llama.cpp",
    max_size_mb: Annotated[
        float | None,
        typer.Option(
            metavar="N", help="Find the lowest KL that fits. Default: the size of the usual choice."
        ),
    ] = None,
    max_kl: Annotated[
        float | None, typer.Option(metavar="X", help="Find the smallest file with at most this KL.")
    ] = None,
    data: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Text or chats like those it will serve. Default: the built-in text."
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="A new or empty folder. Default: named after the model and the goal."
        ),
    ] = None,
    effort: Annotated[
        EffortName | None,
        typer.Option(help="How much text and tuning to spend. Default: high on GPUs, and low on the CPU."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what it would do and save the spec, but run nothing.")
    ] = False,
    results: Results = DEFAULT_RESULTS,
    address: Address = None,
    workers: Workers = None,
    in_process: Annotated[
        bool, typer.Option("--in-process", help="Run without Ray, for a debugger.")
    ] = False,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the model's own code.")
    ] = False,
) -> None:
    """Find the best quantization of a model for a runtime, and write the file to serve."""
    from orchestrator.auto.goal import Goal, OutOfReachError
    from orchestrator.query.runtimes import runtime_name

    for flag, limit in (("--max-size-mb", max_size_mb), ("--max-kl", max_kl)):
        if limit is not None and not 0 < limit < math.inf:
            raise InputError(f"{flag} is {limit:g}; it must be a number above 0")
    goal = Goal(runtime_name(runtime), max_size_mb, max_kl)
    _say(f"Reading {model}.")

    from orchestrator.auto.evidence import Evidence
    from orchestrator.auto.proposal import propose, save_spec
    from orchestrator.planning.machine import local_node
    from orchestrator.query.runs import rows_of
    from orchestrator.run import RunOptions, execute
    from orchestrator.store.files import safe_name
    from orchestrator.store.schema import SCHEMA
    from quant.models.loading import silence_libraries
    from quant.runtime.weight_cache import make_room

    silence_libraries()
    node = local_node()
    export_device = None if node.gpus else "cpu"  # in case the pick's weights stay on another node
    if joined := bool(address or os.environ.get("RAY_ADDRESS")):  # a cluster is taken to have GPUs
        node = replace(node, gpus=node.gpus or 1)
    try:
        proposal = propose(
            model, data or DEFAULT_DATA, goal, effort and effort.value, node, trust_remote_code
        )
    except OutOfReachError as error:
        print(error)
        raise typer.Exit(NOT_MET) from None
    folder = out.expanduser() if out else Path(safe_name(goal.folder_name(proposal.model.name)))
    _check_folder(folder, str(results), proposal)
    spec_path = save_spec(proposal, folder)
    _announce(proposal, goal.has_limit, data is None, node, joined, spec_path)
    if dry_run:
        return

    if workers is None and not node.gpus:
        workers = 1 if in_process else max(1, int(node.cpus) // _CORES_PER_WORKER)
    make_room(proposal.weight_bytes)
    manifest = execute(proposal.spec, RunOptions(results, address, workers, in_process=in_process))
    (pick,), (rows, _) = manifest.picks, rows_of(results, manifest, SCHEMA.names)
    evidence = Evidence.of(proposal, pick, rows)
    if not evidence.finalists or evidence.finalists[0]["status"] != "ok":
        broken = [row for row in (*evidence.finalists, *rows) if row["status"] not in ("ok", "pruned")]
        cause = f"{describe_row(broken[0])} is {broken[0]['status']}: {broken[0]['error']}" if broken else ""
        _say(
            f"error: the search found no working model. {cause or ' '.join(manifest.environment['warnings'])}"
        )
        _say(f"`quantsweep status {manifest.run_id}` lists every trial with its log.")
        raise typer.Exit(1)
    if not pick.met:
        _print_miss(evidence, results)
        raise typer.Exit(NOT_MET)
    if not _holds(folder, evidence.finalists[0]["trial_id"]):
        _write(evidence, results, folder, export_device, trust_remote_code)
    _print_evidence(evidence)
    _print_file(evidence, folder)


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr)


def _holds(folder: Path, mark: str) -> bool:
    """Whether the folder's model card has this text."""
    return (card := folder / "README.md").is_file() and mark.encode() in card.read_bytes()


def _check_folder(folder: Path, results: str, proposal: "Proposal") -> None:
    """Refuses a folder that cannot take the export, unless this very search has filled it."""
    from quant.export.folder import check_empty

    if Path(results).resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{folder} would hold the results too; give --out or --results another folder")
    if not _holds(folder, proposal.digest):
        check_empty(folder)


def _announce(
    proposal: "Proposal", limited: bool, built_in: bool, node: "Node", joined: bool, spec_path: Path
) -> None:
    from orchestrator.text import rough_duration

    candidates, effort = proposal.candidates, proposal.effort
    goal = candidates.goal
    default = (
        ""
        if limited
        else f", the size of {candidates.usual_name}; --max-size-mb or --max-kl sets another goal"
    )
    _say(f"Looking for {goal} for {proposal.model.name} under {goal.runtime}{default}.")
    _say(
        f"It forecasts {count(len(candidates.entries), 'candidate')}, races the promising ones on held-out text, "
        f"tunes up to {count(effort.finalists, 'finalist')} for {count(effort.tune, 'step')}, and exports the best."
    )
    if built_in:
        _say("It uses the built-in text, Python's documentation. Your own would be better: give --data FILE.")
    where = count(int(node.gpus), "GPU") if node.gpus else count(int(node.cpus), "core")
    _say(
        f"At {proposal.effort_name} effort that takes about {rough_duration(proposal.seconds)} on {where}"
        f"{', and less on a larger cluster' * joined}. If it is interrupted, the same command resumes it."
    )
    _say(f"The spec is in {os.path.relpath(spec_path)}.")


def _write(
    evidence: "Evidence", results: Results, folder: Path, device: str | None, trust_remote_code: bool
) -> None:
    """Exports the pick, times the finalists if it can, and adds the evidence to the model card."""
    from orchestrator.auto.llama_bench import find_llama_bench, time_file
    from orchestrator.cli.export import export_row
    from orchestrator.query.runtimes import EXPORT_FORMATS
    from quant.export.card import append_section
    from quant.export.folder import staged

    format, pick = EXPORT_FORMATS[evidence.proposal.candidates.goal.runtime], evidence.finalists[0]
    with staged(folder) as staging:
        export_row(results, pick, staging, format, device, trust_remote_code)
        if format == "gguf" and (program := find_llama_bench()):
            _say(f"Timing {count(len(evidence.timed), 'file')} with llama-bench.")
            try:
                for row in evidence.timed:
                    with tempfile.TemporaryDirectory(dir=staging) as other:
                        where = staging if row is pick else Path(other)
                        if row is not pick:
                            export_row(results, row, where, format, device, trust_remote_code)
                        evidence.speeds[row["trial_id"]] = time_file(program, next(where.glob("*.gguf")))
            except QuantsweepError as cause:
                _say(f"warning: not every file was timed: {cause}")
        sentences = [*evidence.sentences(), f"The search's spec has the hash {evidence.proposal.digest}."]
        append_section(staging, "Why this file", *evidence.table(), sentences)


def _print_evidence(evidence: "Evidence") -> None:
    from orchestrator.auto.evidence import LEFT_COLUMNS

    headings, cells = evidence.table()
    print()
    print_table(headings, cells, right=headings[LEFT_COLUMNS:])
    print("", *map(printable, evidence.sentences()), "", sep="\n")


def _print_miss(evidence: "Evidence", results: Results) -> None:
    from orchestrator.query.runtimes import export_command

    goal, closest = evidence.proposal.candidates.goal, evidence.finalists[0]
    _print_evidence(evidence)
    print(
        f"No candidate meets the goal, so nothing was written. The closest takes {closest['file_size_mb']:,.1f} MB, "
        f"with a KL of {evidence.pick.finalists[0].kl:.4g} on the validation text. To export it anyway:"
    )
    print(f"  {export_command(closest, goal.runtime, results)}")


def _print_file(evidence: "Evidence", folder: Path) -> None:
    from orchestrator.query.runtimes import runtimes_of

    pick, runtime = evidence.finalists[0], evidence.proposal.candidates.goal.runtime
    conditions = runtimes_of(pick)[runtime]
    path = next(folder.glob("*.gguf")) if runtime == "llama.cpp" else folder
    # A bare name could be taken for a Hub id, and one that starts with a dash for an option.
    name = str(path) if path.is_absolute() or path.parts[0] == ".." else f"./{path}"
    command = {
        "llama.cpp": ["llama-server", "-m", name],
        "vllm": ["vllm", "serve", name, *" ".join(re.findall(r"--[^,]+", conditions)).split()],
        "transformers": [
            "transformers",
            "serve",
            name,
            *["--dtype", "bfloat16"] * ("bfloat16" in conditions),
        ],
    }[runtime]
    needs = f" It needs {conditions}." if conditions else ""
    figures = f"{pick['file_size_mb']:,.1f} MB, at a KL of {pick['kl_divergence']:.4g}"
    print(printable(f"{path} takes {figures}.{needs} Serve it with:"))
    print(printable(f"  {shlex.join(command)}"))
