"""What one worker asks of a node, how many a node holds, and whether the models fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.cluster.machine import Node
from orchestrator.plan import Device
from orchestrator.spec import Resources
from quant.config import DTYPE_BITS
from quant.errors import DeviceError
from quant.trial import Trial

_PROCESS_BYTES = {"cpu": 0.8e9, "cuda": 2.5e9}  # an idle worker, with torch loaded
_USABLE = 0.85
_SMALLEST_CACHE = 256_000_000
_WHOLE_TEXT_TOKENS = 300_000


@dataclass(frozen=True)
class Request:
    """What one worker holds."""

    device: Device
    gpus: float
    cpus: int
    """Reserved cores. With 0, a node's workers share its cores evenly."""
    accelerator_type: str | None = None

    def slots(self, node: Node) -> int:
        """How many workers the node has room for."""
        if self.accelerator_type and self.accelerator_type not in node.accelerators:
            return 0
        by_gpus = [int(node.gpus) * int(1 / self.gpus + 1e-6)] if self.gpus else []
        return min(by_gpus + ([int(node.cpus // self.cpus)] if self.cpus else []))

    def threads(self, node: Node) -> int:
        """The threads of each worker there. They change timings, so they never follow the size of a sweep."""
        return self.cpus or max(1, int(node.cpus // max(1, self.slots(node))))

    def __str__(self) -> str:
        gpus = f"{self.gpus:g} {self.accelerator_type + ' ' if self.accelerator_type else ''}GPU"
        return " and ".join([gpus] * bool(self.gpus) + [f"{self.cpus} CPU"] * bool(self.cpus))


def choose_device(resources: Resources, nodes: Sequence[Node], wait: bool = False) -> Device:
    """The device that `auto` stands for. One who waits for a cluster and asks for GPUs wants CUDA."""
    if resources.device != "auto":
        return resources.device
    asked = resources.accelerator_type or (wait and resources.gpus)
    return "cuda" if asked or (resources.gpus != 0 and any(node.gpus for node in nodes)) else "cpu"


def make_request(
    resources: Resources, device: Device, nodes: Sequence[Node], trials: Sequence[Trial], workers: int | None
) -> Request:
    """On the CPU, cores are shared among a few workers a node: as many as fit in its memory."""
    if device == "cuda" or (resources.device == "cpu" and resources.gpus):
        return Request(device, resources.gpus or 1, resources.cpus or 0, resources.accelerator_type)
    nodes = [node for node in nodes if node.cpus >= 1]
    if resources.cpus or not nodes:
        return Request(device, 0, resources.cpus or 1)
    need = worker_bytes(trials)

    def cores_each(node: Node) -> int:
        fitting = max(1, int(node.memory_bytes * _USABLE // need))
        usual = min(max(4, int(node.cpus) // 8), fitting)
        cores = max(1, int(node.cpus // (math.ceil(workers / len(nodes)) if workers else usual)))
        return cores if workers or node.cpus // cores <= fitting else math.ceil(node.cpus / fitting)

    return Request(device, 0, min(max(map(cores_each, nodes)), int(min(node.cpus for node in nodes))))


def weight_bytes(trial: Trial) -> float:
    """The unquantized model in the trial's dtype; 0 where its size is not known."""
    return (trial.model.parameters or 0) * DTYPE_BITS[trial.dtype] / 8


def worker_bytes(trials: Sequence[Trial]) -> float:
    """A rough figure for the host memory of one worker, at the largest of the trials."""

    def need(trial: Trial) -> float:
        weights = weight_bytes(trial)
        # Weights that need no cast are mapped from the checkpoint, and a node holds them once.
        own = 0 if trial.model.checkpoint_dtype == trial.dtype else weights
        working = weights if trial.device == "cpu" else 0
        width = 2 * (trial.model.parameters or 0) ** (1 / 3)  # near the hidden size of common models
        baseline = 4 * width * (trial.eval.max_tokens or _WHOLE_TEXT_TOKENS) * (trial.model.kind == "text")
        return _PROCESS_BYTES[trial.device] + own + working + baseline

    return max(map(need, _one_per_model(trials)))


def cache_bytes(node: Node, workers: int, trials: Sequence[Trial]) -> int:
    """The budget of each worker's caches, when this many share the node."""
    largest = max(map(weight_bytes, _one_per_model(trials)))
    share = (node.memory_bytes * _USABLE - largest) / max(1, workers)
    working = _PROCESS_BYTES[trials[0].device] + (largest if trials[0].device == "cpu" else 0)
    return max(_SMALLEST_CACHE, int(share - working))


def check_fit(
    request: Request, workers: dict[str, int], nodes: Sequence[Node], trials: Sequence[Trial]
) -> list[str]:
    """Refuses a model that no device holds, and returns warnings. `workers` is by the node's id."""
    used = [node for node in nodes if workers.get(node.id)]
    if request.device == "cuda":
        sizes = [gpu.memory_bytes for node in used if node.machine for gpu in node.machine.gpus]
        known = [size for size in sizes if size] if all(sizes) else []
    else:
        known = [int(node.memory_bytes) for node in used]
    warnings = []
    for trial in _one_per_model(trials) if known else ():
        if problem := too_large(trial, max(known)):
            raise DeviceError(problem)
        if request.device == "cuda" and weight_bytes(trial) > (share := min(known) * request.gpus):
            warnings.append(
                f"{trial.model.name} takes {_gb(weight_bytes(trial))}, and some workers get only "
                f"{_gb(share)} of a GPU; raise resources.gpus or set resources.accelerator_type"
            )
    need = worker_bytes(trials)
    for node in used:
        if need * workers[node.id] > node.memory_bytes:
            warnings.append(
                f"{workers[node.id]} workers and their caches may need {_gb(need * workers[node.id])} on "
                f"{node.name}, which has {_gb(node.memory_bytes)}; lower --workers or eval.max_tokens"
            )
    return warnings


def too_large(trial: Trial, device_bytes: int) -> str | None:
    """Why the unquantized model, which every trial is compared with, cannot fit a device of this size."""
    if weight_bytes(trial) <= device_bytes:
        return None
    device = "GPU" if trial.device == "cuda" else "node"
    advice = "; try `dtype: bfloat16`" if trial.dtype == "float32" else ""
    return (
        f"{trial.model.name} cannot fit: its weights take {_gb(weight_bytes(trial))} in {trial.dtype}, "
        f"and the largest {device} has {_gb(device_bytes)}{advice}"
    )


def _one_per_model(trials: Sequence[Trial]) -> list[Trial]:
    return list({trial.model.name: trial for trial in trials}.values())


def _gb(size: float) -> str:
    return f"{size / 1e9:.1f} GB"
