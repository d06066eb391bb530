"""`quantsweep auto`."""

import os
import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from orchestrator.cli.common import DEFAULT_RESULTS, Address, Results, Wait, Workers, runtime_names, say
from orchestrator.cli.export import DistinctName
from orchestrator.cli.spec_flags import TEMPLATE_HELP
from orchestrator.text import count, describe_row, rough_duration
from quant.errors import InputError
from quant.targets.registry import CONTAINERS, DEFAULT_RUNTIME, RUNTIME_CHOICES

if TYPE_CHECKING:
    from orchestrator.auto.evidence import Evidence
    from orchestrator.auto.proposal import Proposal
    from orchestrator.planning.machine import Node

NOT_MET = 3
_CORES_PER_WORKER = 8  # each worker on the CPU holds a copy of the model


def auto(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hub id, a preset, a folder or a LoRA adapter.")
    ],
    runtime: Annotated[
        str,
        typer.Option("--for", metavar="RUNTIME", autocompletion=runtime_names, help=f"{RUNTIME_CHOICES}."),
    ] = DEFAULT_RUNTIME,
    max_size_mb: Annotated[
        list[float] | None,
        typer.Option(
            metavar="N",
            help="Find the lowest KL that fits. Repeat it for several sizes. Default: the size of the usual choice.",
        ),
    ] = None,
    max_bits: Annotated[
        list[float] | None,
        typer.Option(
            metavar="N", help="The same, with the file's size in bits for each of the model's weights."
        ),
    ] = None,
    family: Annotated[
        bool, typer.Option("--family", help="Make the usual sizes from 2 to 8 bits, in one folder.")
    ] = False,
    fit: Annotated[
        str | None,
        typer.Option(metavar="MEMORY", help="Find the lowest KL that is served in this memory, such as 8GB."),
    ] = None,
    context: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=2**30, help="The tokens that the memory must hold. Default: 8192."
        ),
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="NAME", help="The GPU that will serve it, such as H100 or SM90.")
    ] = None,
    prefer: Annotated[
        Literal["quality", "throughput"],
        typer.Option(help="throughput finds the fastest scheme for --gpu that is good enough."),
    ] = "quality",
    max_kl: Annotated[
        float | None, typer.Option(metavar="X", help="Find the smallest file with at most this KL.")
    ] = None,
    data: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="Text or chats like those it will serve. Default: text that the model writes.",
        ),
    ] = None,
    only_data: Annotated[
        bool, typer.Option("--only-data", help="Use --data alone, and blend none of the model's own text in.")
    ] = False,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="A new or empty folder. Default: named after the model and the goal."
        ),
    ] = None,
    effort: Annotated[
        Literal["low", "medium", "high", "max"] | None,
        typer.Option(help="How much text and tuning to spend. Default: high on GPUs, and low on the CPU."),
    ] = None,
    no_timing: Annotated[
        bool, typer.Option("--no-timing", help="Do not time the files with llama-bench.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what it would do and save the spec, but run nothing.")
    ] = False,
    results: Results = DEFAULT_RESULTS,
    address: Address = None,
    workers: Workers = None,
    wait: Wait = False,
    in_process: Annotated[
        bool, typer.Option("--in-process", help="Run without Ray, for a debugger.")
    ] = False,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the model's own code.")
    ] = False,
    gguf_template: Annotated[str | None, typer.Option(metavar="FILE", help=TEMPLATE_HELP)] = None,
    distinct_name: DistinctName = False,
    answers: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=0,
            max=4096,
            help="Compare replies to so many prompts; 0 skips it. Default: by effort.",
        ),
    ] = None,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        typer.Option(help="The type to compute in. Default: float32 on the CPU, and 16 bits on a GPU."),
    ] = None,
) -> None:
    """Find the best quantization of a model for a runtime, and write the file to serve."""
    from orchestrator.auto.request import Request
    from orchestrator.choice.goal import OutOfReachError
    from orchestrator.query.runtimes import runtime_name
    from quant.targets.registry import RUNTIMES

    sizes = max_size_mb or [], max_bits or []
    request = Request.of_flags(
        runtime_name(runtime), *sizes, max_kl, family, fit, context, gpu, prefer == "throughput"
    )
    goal = request.goal
    if only_data and data is None:
        raise InputError("--only-data goes with --data FILE")
    if gguf_template is not None and not CONTAINERS[RUNTIMES[goal.runtime].container].takes_gguf_template:
        raise InputError(
            f"--gguf-template is for llama.cpp's files, and does not go with --for {goal.runtime}"
        )
    say(f"Reading {model}.")

    from quant.models.loading import silence_libraries

    silence_libraries()  # before the imports that would warn

    from orchestrator.auto.advice import own_advice
    from orchestrator.auto.evidence import Evidence
    from orchestrator.auto.family import Family
    from orchestrator.auto.proposal import folder_name, propose, save_spec
    from orchestrator.cli.auto_export import Destination
    from orchestrator.cluster.joined import joined_address
    from orchestrator.planning.machine import local_node
    from orchestrator.query.runs import rows_of
    from orchestrator.run import RunOptions, execute
    from orchestrator.store.files import safe_name
    from orchestrator.store.schema import SCHEMA
    from quant.data.mixed import MIXED
    from quant.runtime.weight_cache import make_room

    node = local_node()
    export_device = None if node.gpus else "cpu"  # in case the pick's weights are gone
    if joined := bool(joined_address(address)):  # a cluster is taken to have GPUs
        node = replace(node, gpus=node.gpus or 1)
    try:
        with own_advice():
            proposal = propose(
                model,
                data or MIXED,
                request,
                effort,
                node,
                trust_remote_code,
                only_data,
                not joined,
                gguf_template,
                answers,
                dtype,
            )
    except OutOfReachError as error:
        print(error)
        raise typer.Exit(NOT_MET) from None
    folder = out.expanduser() if out else Path(safe_name(folder_name(proposal.model.name, request)))
    destination = Destination.claim(folder, proposal, request, str(results), export_device, trust_remote_code)
    destination = replace(
        destination, distinct_name=distinct_name, address="local" if in_process else address
    )
    spec_path = save_spec(proposal, folder)
    _announce(proposal, not request.is_plain, node, joined, spec_path)
    if dry_run:
        return

    if workers is None and not node.gpus:
        workers = 1 if in_process else max(1, int(node.cpus) // _CORES_PER_WORKER)
    make_room(proposal.weight_bytes)
    with own_advice():
        manifest = execute(
            proposal.spec,
            RunOptions(results, address, workers, in_process=in_process, wait=wait),
            proposal.workload,
        )
    (pick, *_), (rows, _) = manifest.picks, rows_of(results, manifest, SCHEMA.names)
    if request.several and (sizes_made := Family.of(proposal, manifest.picks, rows)).members:
        destination.deliver(sizes_made, not no_timing)
        return
    evidence = Evidence.of(proposal, pick, rows)
    if request.several or not evidence.finalists or evidence.finalists[0]["status"] != "ok":
        broken = [row for row in (*evidence.finalists, *rows) if row["status"] not in ("ok", "pruned")]
        cause = f"{describe_row(broken[0])} is {broken[0]['status']}: {broken[0]['error']}" if broken else ""
        say(
            f"error: the search found no working model. {cause or ' '.join(manifest.environment['warnings'])}"
        )
        elsewhere = ["--results", results] * (results != DEFAULT_RESULTS)
        say(
            f"`{shlex.join(['quantsweep', 'status', manifest.run_id, *elsewhere])}` lists every trial with its log."
        )
        raise typer.Exit(1)
    if not pick.met:
        _print_miss(evidence, results)
        raise typer.Exit(NOT_MET)
    destination.deliver(evidence, not no_timing)


def _announce(proposal: "Proposal", limited: bool, node: "Node", joined: bool, spec_path: Path) -> None:
    from quant.data.mixed import MIXED

    candidates, effort = proposal.candidates, proposal.effort
    goal = candidates.goal
    default = (
        ""
        if limited
        else f", the size of {candidates.usual_name}; --max-size-mb, --max-bits or --max-kl sets another goal"
    )
    say(f"Looking for {candidates.aim} for {proposal.model.name} under {goal.runtime}{default}.")
    for sentence in [*proposal.notes, *candidates.notes]:
        say(sentence)
    tuned = (
        "the finalists that may gain by it"
        if effort.quick
        else f"up to {count(effort.finalists, 'finalist')}"
    )
    steps = proposal.workload.steps
    tuning = f"tunes {tuned} for {'up to ' * effort.quick}{count(steps, 'step')}, " if steps else ""
    entries = count(len(candidates.entries), "candidate")
    if candidates.sizes_mb:
        say(
            f"It quantizes and scores {entries} with the same text and statistics, and exports one for each size."
        )
    elif goal.fastest:
        say(
            f"It races {entries} on held-out text, and exports the one that is fastest by rule. Nothing is timed."
        )
    else:
        say(
            f"It forecasts {entries}, races the promising ones on held-out text, {tuning}and exports the best."
        )
    if prompts := proposal.spec.eval.answers:
        say(f"It compares replies to {count(prompts, 'prompt')} with the original's. --answers 0 skips that.")
    (dataset,) = proposal.spec.datasets
    if dataset.path == MIXED:
        say("It uses text of many kinds that the model writes itself. --data FILE adds your own.")
    elif dataset.blend:
        say(
            f"It blends {dataset.name} with text of many kinds that the model writes. --only-data turns that off."
        )
    where = count(int(node.gpus), "GPU") if node.gpus else count(int(node.cpus), "core")
    say(
        f"At {proposal.effort_name} effort that takes about {rough_duration(proposal.seconds)} on {where}"
        f"{', and less on a larger cluster' * joined}. If it is interrupted, the same command resumes it."
    )
    say(f"The spec is in {os.path.relpath(spec_path)}.")


def _print_miss(evidence: "Evidence", results: Results) -> None:
    from orchestrator.cli.auto_export import print_evidence
    from orchestrator.query.labels import size_text
    from orchestrator.query.runtimes import export_command

    goal, closest = evidence.proposal.candidates.goal, evidence.finalists[0]
    size = size_text(closest["file_size_mb"])
    print_evidence(evidence)
    print(
        f"No candidate meets the goal, so nothing was written. The closest takes {size} MB, "
        f"with a KL of {evidence.pick.finalists[0].kl:.4g} on the validation text. To export it anyway:"
    )
    print(f"  {export_command(closest, goal.runtime, results)}")
