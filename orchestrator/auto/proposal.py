"""Turns a model and a goal into the spec that `auto` runs."""

import io
import math
import os
import statistics
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from orchestrator.auto.behaviour import answer_settings
from orchestrator.auto.candidates import Candidates, Entry, choose_candidates
from orchestrator.auto.effort import EFFORTS, Effort
from orchestrator.auto.request import Request
from orchestrator.planning.machine import Node
from orchestrator.planning.plan import Plan, make_plan
from orchestrator.planning.sizing import fits_alone, gpu_sizes
from orchestrator.planning.workload import Workload
from orchestrator.spec import SweepSpec
from orchestrator.spec.document import Document
from orchestrator.spec.sources import MAX_LABEL
from orchestrator.text import count
from quant.config import MethodConfig
from quant.config.model import ResolvedModel
from quant.config.trial import digest
from quant.data import ChatData
from quant.data.corpus import TextData, given
from quant.data.mixed import MIXED
from quant.errors import InputError
from quant.models.sources import fetch_model, resolve_model

if TYPE_CHECKING:
    from quant.runtime.skeleton import Skeleton

_CHARACTERS_PER_TOKEN = 8  # more than usual text has, so that the start of a long text holds enough tokens
_MOST_BYTES_PER_WEIGHT = 1.2
_RUNGS_RACED = 4
_FORECAST_ROWS = 2000  # a forecast of mixed widths costs as much as quantizing this many rows of each layer
_SHORTEST_TIMEOUT_HOURS = 2
_STARTING_SECONDS = 45
_HEADING = "# Written by `quantsweep auto`. You can edit it, run it with `quantsweep run`, or schedule it.\n"


@dataclass(frozen=True)
class Proposal:
    """What `auto` is about to do."""

    model: ResolvedModel
    candidates: Candidates
    effort: Effort
    effort_name: str
    seconds: float
    workload: Workload
    weight_bytes: float
    """At most this much is cached by the trials that are scored in full."""
    document: dict[str, Any]
    """The spec, as it is saved."""
    notes: tuple[str, ...] = ()
    """Sentences on the layers that stay unquantized, and on steps that are left out."""

    @property
    def spec(self) -> SweepSpec:
        """The checked spec."""
        return _checked(self.document)

    @property
    def digest(self) -> str:
        """A hash of the spec and of the model's weights, by which a model card names the search that made it."""
        return digest([self.document, self.model.fingerprint])

    @property
    def text(self) -> str:
        """The spec's file."""
        node = yaml.SafeDumper(io.StringIO(), default_flow_style=None, sort_keys=False).represent_data(
            self.document
        )
        for entry in next(value for key, value in node.value if key.value == "methods").value:
            entry.flow_style = True  # one line for each candidate
        return _HEADING + yaml.serialize(node, allow_unicode=True, width=math.inf)


def propose(
    model: str,
    data: str,
    request: Request,
    effort_name: str | None,
    node: Node,
    trust_remote_code: bool = False,
    only_data: bool = False,
    local: bool = False,
    gguf_template: str | None = None,
    answers: int | None = None,
    dtype: str | None = None,
) -> Proposal:
    """Reads the model's shapes and the text, and fits the candidates and the protocol to them."""
    from quant.runtime.skeleton import Skeleton

    effort_name = effort_name or ("high" if node.gpus else "low")
    source = {"path": model, "trust_remote_code": trust_remote_code, "gguf_template": gguf_template}
    source["dtype"] = dtype
    first = _checked(
        {
            "models": [source],
            "datasets": [{"path": data, "blend": not only_data and data.strip().lower() != MIXED}],
            "eval": {"max_tokens": EFFORTS[effort_name].test_tokens},
            "calibration": {"windows": EFFORTS[effort_name].calibration_windows},
            "methods": [{"method": "gptq", "bits": 4}],
        }
    )
    if len(first.models) > 1:
        raise InputError(f"{model} matches {len(first.models)} models, and auto takes one at a time")
    if (resolved := resolve_model(first.models[0])).kind != "text":
        raise InputError(f"auto picks by the KL of text, and {resolved.name} is a speech model; write a spec")
    plan, (dataset,) = make_plan(first), first.datasets
    skeleton = Skeleton(resolved, "cuda" if node.gpus else "cpu")
    candidates = choose_candidates(skeleton, request.for_model(resolved.name, resolved.max_positions), local)
    effort = _fitted(_for_layers(EFFORTS[effort_name], skeleton), plan)
    compared = [*filter(None, [candidates.usual]), *([] if effort.quick else candidates.trade_off)]
    written = 0.5 if dataset.blend else float(dataset.path == MIXED)
    notes, cards = [*skeleton.notes], gpu_sizes([node]) if local else []
    if answers is None and cards and not fits_alone(plan.trials("cuda")[0], min(cards)):
        answers = 0
        notes.append(
            "It compares no replies, since the model does not fit the GPU. --answers N asks for them anyway."
        )
    asked = answer_settings(effort_name, answers)
    replies = asked.get("answers", 0) * asked.get("answer_tokens", 0)
    workload = _workload(effort, candidates, skeleton, node, len(compared), written, replies)
    seconds = _STARTING_SECONDS + workload.seconds(max(1, int(node.gpus)))  # a CPU's workers share its cores
    skipped = list(skeleton.selection.skip)
    layers: dict[str, Any] = {"layers": {"skip": skipped}} if skipped else {}
    document: dict[str, Any] = {
        "name": f"auto-{folder_name(resolved.name, request)}"[:MAX_LABEL],
        "models": [first.models[0].changed()],
        "datasets": [dataset.changed()],
        "eval": {"window": effort.window, "max_tokens": effort.test_tokens} | asked,
        "calibration": {"windows": effort.calibration_windows},
        **layers,
        "methods": [
            _plain(entry) | _refinements(entry, candidates, effort, skeleton) for entry in candidates.entries
        ],
        "search": {
            "runtime": request.goal.runtime,
            **candidates.goal.limits,
            **candidates.rules,
            "finalists": effort.finalists,
            "screen": effort.screen,
            **({"trust_forecast": True} if effort.quick else {}),
            "first_windows": 3,
            "max_windows": effort.validation_windows,
            "keep": [
                {"method": e["method"], "params": MethodConfig(**e).params_label} | _bits(e) for e in compared
            ],
        },
        "resources": {"timeout": f"{max(_SHORTEST_TIMEOUT_HOURS, math.ceil(4 * seconds / 3600))}h"},
    }
    scored = max(effort.finalists, len(candidates.sizes_mb) + 1)
    weight_bytes = (scored + len(compared)) * skeleton.parameters * _MOST_BYTES_PER_WEIGHT
    return Proposal(
        resolved,
        candidates,
        effort,
        effort_name,
        seconds,
        workload,
        weight_bytes,
        document,
        tuple(notes),
    )


def folder_name(model: str, request: Request) -> str:
    """The default name of the export's folder.

    >>> from orchestrator.choice.goal import Goal
    >>> folder_name("phi", Request(Goal("vllm", 100, 0.05), gpu=90))
    'phi-vllm-100MB-kl0.05-SM90'
    """
    goal = request.goal
    limits = [
        goal.max_size_mb and f"{goal.max_size_mb:.12g}MB",
        goal.max_bits and f"{goal.max_bits:.12g}bits",
        goal.max_kl and f"kl{goal.max_kl:.12g}",
    ]
    return "-".join(
        [model, goal.runtime, *(limit for limit in limits if isinstance(limit, str)), *request.words]
    )


def save_spec(proposal: Proposal, folder: Path) -> Path:
    """Saves the spec beside the export's folder. It takes a number rather than replace another file."""
    folder, number = Path(os.path.abspath(folder)), 1
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        while (path := folder.with_name(f"{folder.name}{f'-{number}' * (number > 1)}.yaml")).exists():
            if path.is_file() and path.read_bytes() == proposal.text.encode():
                return path
            number += 1
        path.write_bytes(proposal.text.encode())
    except OSError as error:
        raise InputError(f"cannot save the spec beside {folder}: {error.strerror}") from error
    return path


def _workload(
    effort: Effort,
    candidates: Candidates,
    skeleton: "Skeleton",
    node: Node,
    compared: int,
    written: float,
    replies: int,
) -> Workload:
    """Candidates that fill one budget with mixed widths are close in their forecasts, so nearly all of them race."""
    mixed = sum("target_bits" in entry for entry in candidates.entries)
    if candidates.rules:  # every candidate is quantized
        raced, tables = len(candidates.entries) - bool(candidates.usual), mixed
        effort = replace(effort, finalists=len(candidates.sizes_mb) or effort.finalists)
    elif candidates.goal.max_kl is None:
        raced, tables = (
            min(effort.finalists, 1 + mixed) if effort.quick else max(effort.finalists, mixed),
            mixed,
        )
    else:
        raced, tables = _RUNGS_RACED, min(1, mixed)
    share = _FORECAST_ROWS / statistics.fmean(layer.rows for layer in skeleton.layers)
    tables = tables or int(any("target_mb" in entry for entry in candidates.entries))  # these share one
    steps = (
        _refinements(entry, candidates, effort, skeleton).get("tune", [0]) for entry in candidates.entries
    )
    return replace(effort, tune=max(each[-1] for each in steps)).workload(
        skeleton.parameters, int(node.cpus), int(node.gpus), raced, compared, tables, share, written, replies
    )


def _refinements(entry: Entry, candidates: Candidates, effort: Effort, skeleton: "Skeleton") -> Entry:
    """The usual choice stays as users get it."""
    if entry == candidates.usual:
        return {}
    if candidates.goal.fastest:  # the schemes lie too far apart for tuning to change their order
        effort = replace(effort, tune=0, quick=False)
    size_mb = entry.get("target_mb") or candidates.goal.max_size_mb or math.inf
    return effort.settings(entry, 8e6 * size_mb / skeleton.parameters)


def _checked(document: dict[str, Any]) -> SweepSpec:
    return SweepSpec.from_document(Document(document), "auto", Path.cwd())


def _plain(entry: Entry) -> Entry:
    """Leaves out the settings that are at their defaults."""
    changed = MethodConfig(**entry).changed()
    return {key: value for key, value in entry.items() if key in changed}


def _bits(entry: Entry) -> Entry:
    return {"bits": entry["bits"]} if "bits" in entry else {}


def _for_layers(effort: Effort, skeleton: "Skeleton") -> Effort:
    from quant.models.layers import routed_share

    layers = skeleton.layers
    experts = max((layer.columns for layer in layers if layer.kind == "experts"), default=0)
    effort = effort.for_width(max(layer.columns for layer in layers))
    return effort.for_experts(experts, routed_share(skeleton.model, layers))


def _fitted(effort: Effort, plan: Plan) -> Effort:
    """Fits the windows to the model and to the user's data, and refuses data that is too little to choose by."""
    from quant.models.loading import load_preprocessor

    (model,), (corpus,), (dataset,) = plan.models, plan.corpora.values(), plan.spec.datasets
    scored, held_out = given(corpus.scored), given(corpus.calibration)
    if isinstance(scored, ChatData):
        effort = effort.for_chats(model.max_positions)
        if not dataset.blend and (windows := _validation_windows(effort, plan)) < 2:
            raise InputError(
                f"{dataset.name} has too few chats to choose by: they give {count(windows, 'validation window')}, "
                "and at least 2 are needed. Give more chats, or leave out --only-data"
            )
        return effort
    effort = effort.for_window(min(effort.window, model.max_positions or effort.window))
    if scored is None:
        return effort
    assert isinstance(scored, TextData) and isinstance(held_out, TextData)
    tokenizer = load_preprocessor(model, fetch_model(model, weights=False))
    wanted = 2 * effort.window * (effort.calibration_windows + effort.validation_windows)
    held_out_tokens, test_tokens = (
        len(tokenizer(data.text[: most * _CHARACTERS_PER_TOKEN], verbose=False)["input_ids"])
        for data, most in ((held_out, wanted), (scored, 2 * effort.window))
    )
    return effort.for_text(held_out_tokens, test_tokens, dataset.name, dataset.blend)


def _validation_windows(effort: Effort, plan: Plan) -> int:
    """As many as a worker will find."""
    from quant.runtime.racing import race_windows
    from quant.runtime.session import Session

    trial, (corpus,) = plan.trials("cpu")[-1], plan.corpora.values()
    trial = trial.model_copy(update={"eval": trial.eval.model_copy(update={"window": effort.window})})
    assert corpus.calibration is not None
    loaded = Session("cpu").load(trial)
    return len(race_windows(loaded, trial, corpus.calibration, effort.calibration_windows, effort.window))
