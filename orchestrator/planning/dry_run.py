"""Finds out, without Ray, what a run would do and how long it would take."""

import json
import pkgutil
from dataclasses import dataclass

import pyarrow.compute as pc

from orchestrator.planning.disk import check_disk
from orchestrator.planning.estimate import Estimator
from orchestrator.planning.machine import Node, local_node
from orchestrator.planning.plan import Device, make_plan
from orchestrator.planning.reuse import HARDWARE_COLUMNS, OUT_OF_TIME, ReuseIndex, hardware_of
from orchestrator.planning.sizing import choose_device, gpu_sizes, make_request, memory_warning, too_large
from orchestrator.planning.streaming import crawl_warnings, streaming_notices, timeout_warnings
from orchestrator.spec import Resources, SweepSpec
from orchestrator.store import read_manifests, read_rows
from orchestrator.store.location import Location
from orchestrator.store.reader import Row
from orchestrator.tasks import Hardware
from quant.config.catalog import method_info
from quant.config.trial import Trial
from quant.errors import DeviceError, InputError
from quant.models.sources import fetch_model


@dataclass(frozen=True)
class PlannedTrial:
    """One trial of the spec."""

    trial: Trial
    reused: bool
    seconds: float | None
    """The expected worker time is 0 if nothing is left to do, and None if no stored row gives an estimate."""


@dataclass(frozen=True)
class DryRun:
    """The trials of a spec on assumed hardware, since the cluster is not asked."""

    device: Device
    device_names: list[str]
    assumed: str
    """This says where the assumed hardware was taken from."""
    trials: list[PlannedTrial]
    warnings: list[str]
    notes: list[str]
    """These say which models will be streamed."""
    refusal: str | None
    """Why a run on this machine would be refused for lack of disk."""


def dry_run(
    spec: SweepSpec, results: Location, device: Device | None = None, only: str | None = None
) -> DryRun:
    """Plans a run on the hardware of the last run on that device, or else on this machine's."""
    plan = make_plan(spec, only)
    if device is None and spec.resources.device != "auto":
        device = spec.resources.device
    if device is None and spec.resources.accelerator_type:
        device = "cuda"
    node = local_node(device != "cpu", plan.models)
    assert node.machine is not None
    if last := _last_run(results, device, node.name):
        device, hardware, assumed, sizes = last
    else:
        device = device or choose_device(spec.resources, [node])
        hardware, assumed = node.machine.hardware(device), "this machine"
    if here := assumed.startswith("this machine"):
        hardware, sizes = node.machine.hardware(device), gpu_sizes([node])
    names = sorted({each.device_name for each in hardware})
    trials = plan.trials(device, names)
    reusable, estimator = ReuseIndex(results, trials), Estimator(results, trials, names)
    planned, seen = [], set()
    for trial in trials:
        trial_id = trial.trial_id
        found = reusable.find(trial, hardware) is not None
        if spec.search and not found:
            found = any(_ruled_out(reusable.pruned(trial_id, trial.trial_key(name))) for name in names)
        planned.append(
            PlannedTrial(trial, found, 0.0 if found or trial_id in seen else estimator.seconds(trial))
        )
        seen.add(trial_id)
    to_run, share = [each.trial for each in planned if not each.reused], spec.resources.gpus or 1
    warnings, refusal = [], None
    # Without a GPU, this machine is not where a sweep on CUDA will run, so its room says nothing.
    if to_run and here and (device == "cpu" or node.gpus):
        warnings = _memory_warnings(spec.resources, device, node, to_run)
        try:
            warnings += check_disk([node], to_run)
        except DeviceError as error:
            refusal = str(error)
    if sizes:
        warnings += timeout_warnings(
            to_run, min(sizes) * share, spec.resources.timeout, estimator.streamed_seconds
        )
    warnings += crawl_warnings(to_run, names, min(sizes) * share if sizes else None)
    warnings += _unsupported(to_run)
    return DryRun(device, names, assumed, planned, warnings, streaming_notices(to_run, sizes, share), refusal)


def _unsupported(trials: list[Trial]) -> list[str]:
    """Says which trials will be skipped for what their model's configuration and tokenizer show."""
    warnings = []
    for model, method in dict.fromkeys((trial.model, trial.method.method) for trial in trials):
        info = method_info(method)
        if (check := info.check) and not (model.gguf_template and info.takes_gguf_template):
            folder = fetch_model(model, weights=False)
            try:
                pkgutil.resolve_name(check)(folder)
            except InputError as error:
                warnings.append(f"the {method} trials of {model.name} will be skipped: {error}")
    return warnings


def _memory_warnings(resources: Resources, device: Device, node: Node, trials: list[Trial]) -> list[str]:
    if problems := sorted(filter(None, {too_large(trial, node.memory_bytes) for trial in trials})):
        return problems
    request = make_request(resources, device, [node], trials, None)
    warning = memory_warning(request, max(1, min(request.slots(node), len(trials))), node, trials)
    return [warning] if warning else []


def _ruled_out(pruned: Row | None) -> bool:
    """Whether a search has dropped a trial, and would not take it up again."""
    return pruned is not None and json.loads(pruned["evidence"] or "{}").get("cut") != OUT_OF_TIME


def _last_run(
    results: Location, device: Device | None, host: str
) -> tuple[Device, set[Hardware], str, list[int]] | None:
    for manifest in reversed(read_manifests(results)):
        environment = manifest.environment
        used = environment.get("device")
        if used is None or device not in (None, used) or not manifest.rows:
            continue
        if environment.get("host") == host and not environment.get("joined") and environment.get("hardware"):
            return used, set(), "this machine, as in the last run", []  # with its libraries as they are now
        rows = read_rows(results, HARDWARE_COLUMNS, pc.field("run_id") == manifest.run_id)
        hardware = {Hardware(**each) for each in environment.get("hardware", ())}
        hardware |= set(map(hardware_of, rows.to_pylist()))
        return used, hardware, f"the hardware of run {manifest.run_id}", environment.get("gpu_bytes", [])
    return None
