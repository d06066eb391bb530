"""What one worker asks of a node, how many a node holds, and whether the models fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.planning.machine import Node
from orchestrator.planning.plan import Device
from orchestrator.spec import Resources
from orchestrator.text import gigabytes
from quant.config import DTYPE_BITS
from quant.config.trial import Trial
from quant.errors import DeviceError
from quant.models.footprint import TUNED_NUMBER_BYTES, USABLE_SHARE, Footprint

_PROCESS_BYTES = {"cpu": 0.8e9, "cuda": 2.5e9}  # an idle worker, with torch loaded
_USABLE = 0.85
_SMALLEST_CACHE = 256_000_000
_WHOLE_TEXT_TOKENS = 300_000
_TUNED_GROUP = 128  # weights for each tuned number, as in a K-quant's block with its two scales


@dataclass(frozen=True)
class Request:
    """The resources that one worker holds."""

    device: Device
    gpus: float
    cpus: int
    """A worker reserves this many cores. With 0, a node's workers share its cores evenly."""
    accelerator_type: str | None = None

    def slots(self, node: Node) -> int:
        """How many workers the node has room for."""
        if self.accelerator_type and self.accelerator_type not in node.accelerators:
            return 0
        by_gpus = [int(node.gpus) * int(1 / self.gpus + 1e-6)] if self.gpus else []
        return min(by_gpus + ([int(node.cpus // self.cpus)] if self.cpus else []))

    def threads(self, node: Node) -> int:
        """Returns the threads of each worker on the node.

        They affect timings, so they never depend on a sweep's size.
        """
        return self.cpus or max(1, int(node.cpus // max(1, self.slots(node))))

    def __str__(self) -> str:
        gpus = f"{self.gpus:g} {self.accelerator_type + ' ' if self.accelerator_type else ''}GPU"
        return " and ".join([gpus] * bool(self.gpus) + [f"{self.cpus} CPU"] * bool(self.cpus))


def choose_device(resources: Resources, nodes: Sequence[Node], wait: bool = False) -> Device:
    """Resolves the device `auto`. A run that waits for a cluster and asks for GPUs gets CUDA."""
    if resources.device != "auto":
        return resources.device
    asked = resources.accelerator_type or (wait and resources.gpus)
    return "cuda" if asked or (resources.gpus != 0 and any(node.gpus for node in nodes)) else "cpu"


def make_request(
    resources: Resources, device: Device, nodes: Sequence[Node], trials: Sequence[Trial], workers: int | None
) -> Request:
    """Decides what a worker holds. On the CPU, a few workers share a node's cores, but no more than fit its memory."""
    if device == "cuda" or (resources.device == "cpu" and resources.gpus):
        return Request(device, resources.gpus or 1, resources.cpus or 0, resources.accelerator_type)
    nodes = [node for node in nodes if node.cpus >= 1]
    if resources.cpus or not nodes or not trials:
        return Request(device, 0, resources.cpus or 1)
    need = worker_bytes(trials)

    def cores_each(node: Node) -> int:
        fitting = max(1, int(node.memory_bytes * _USABLE // need))
        usual = min(max(4, int(node.cpus) // 8), fitting)
        cores = max(1, int(node.cpus // (math.ceil(workers / len(nodes)) if workers else usual)))
        return cores if workers or node.cpus // cores <= fitting else math.ceil(node.cpus / fitting)

    return Request(device, 0, min(max(map(cores_each, nodes)), int(min(node.cpus for node in nodes))))


def weight_bytes(trial: Trial) -> float:
    """Returns the size of the unquantized model in the trial's dtype, or 0 if that is not known."""
    return (trial.model.parameters or 0) * DTYPE_BITS[trial.dtype] / 8


def scored_tokens(trial: Trial) -> int:
    """How many tokens a trial scores, taking a whole text to be as long as WikiText-2."""
    return (trial.eval.max_tokens or _WHOLE_TEXT_TOKENS) * (trial.model.kind == "text")


def is_streamed(trial: Trial, gpu_bytes: float | None) -> bool:
    """The worker's own rule, on the sizes that config.json gives and its share of a GPU, where that is known."""
    if trial.device != "cuda" or gpu_bytes is None or not (parameters := trial.model.parameters):
        return False
    held = int(mapped_bytes(trial) or weight_bytes(trial)) // parameters
    footprint = Footprint.estimated(parameters, trial.model.shape)
    return not footprint.stays(held, DTYPE_BITS[trial.dtype] // 8, USABLE_SHARE * gpu_bytes)


def fits_alone(trial: Trial, gpu_bytes: float | None) -> bool:
    """Whether the unquantized model runs on this share of a GPU without being streamed, as far as is known."""
    if gpu_bytes is None or not trial.model.parameters:
        return True
    footprint = Footprint.estimated(trial.model.parameters, trial.model.shape)
    return (
        weight_bytes(trial) + footprint.running_bytes(DTYPE_BITS[trial.dtype] // 8)
        <= USABLE_SHARE * gpu_bytes
    )


def writer_bits(trial: Trial, gpu_bytes: float) -> int | None:
    """The width of the copy that writes the `mixed` text in place of a model that does not fit alone."""
    footprint = Footprint.estimated(trial.model.parameters or 0, trial.model.shape)
    return footprint.writer_bits(USABLE_SHARE * gpu_bytes - footprint.outside * DTYPE_BITS[trial.dtype] / 8)


def stored_bytes(trial: Trial) -> float:
    """The quantized weights. A GGUF mix has up to a bit more than its name says."""
    method = trial.method
    bits = (method.nominal_bits or method.target_bits or 0) + bool(method.type)
    return 1e6 * method.target_mb if method.target_mb else (trial.model.parameters or 0) * bits / 8


def _step_bytes(trial: Trial, streamed: bool) -> float:
    """What tuning and `sequential` keep in host memory."""
    method, shape = trial.method, trial.model.shape
    tokens = trial.calibration.windows * (trial.eval.window or 0) if trial.calibration else 0
    hidden, inner = (shape.hidden, shape.intermediate) if shape else (0, 0)
    states = tokens * DTYPE_BITS[trial.dtype] / 8
    tuning = 0.0
    if (
        method.tune
    ):  # the untuned weights, the original's hidden states, and Adam's state unless the GPU takes it
        group = 32 if (method.type or "").endswith(("_0", "_1", "_NL")) else method.group_size or _TUNED_GROUP
        state = TUNED_NUMBER_BYTES * (trial.model.parameters or 0) / group
        tuning = stored_bytes(trial) + states * hidden + state * (streamed or trial.device == "cpu")
    return max(tuning, method.sequential * states * (4 * hidden + inner))  # a block's inputs and its output


def mapped_bytes(trial: Trial) -> float:
    """Returns the size of a checkpoint that a node's workers map and share, or 0 if each casts its own copy."""
    if trial.model.base is not None:  # each worker merges an adapter for itself
        return 0
    on_disk = trial.model.checkpoint_dtype or trial.model.config_dtype
    # Widening is exact, so it is done on the way to a GPU. On the CPU the wide copy is in host memory.
    if on_disk and (on_disk == trial.dtype or (trial.dtype == "float32" and trial.device == "cuda")):
        return (trial.model.parameters or 0) * DTYPE_BITS[on_disk] / 8
    return 0


def worker_bytes(trials: Sequence[Trial], gpu_bytes: float | None = None) -> float:
    """Roughly estimates the host memory that one worker needs for the largest of the trials."""

    def need(trial: Trial) -> float:
        model, weights = trial.model, weight_bytes(trial)
        own = 0 if mapped_bytes(trial) else weights
        if model.base is not None:  # an adapter is merged in float32
            own = 4 * (model.parameters or 0)
        if trial.method.path and trial.device == "cuda":  # a checkpoint is decoded in host memory
            own += weights
        working = weights if trial.device == "cpu" else 0
        if streamed := is_streamed(trial, gpu_bytes):
            working = stored_bytes(trial)
        working += _step_bytes(trial, streamed)
        # The guess is near the hidden size of common models.
        width = model.shape.hidden if model.shape else 2 * (model.parameters or 0) ** (1 / 3)
        return _PROCESS_BYTES[trial.device] + own + working + 4 * width * scored_tokens(trial)

    return max(map(need, trials))


def cache_bytes(node: Node, workers: int, trials: Sequence[Trial]) -> int:
    """The budget of each worker's caches, when this many share the node."""
    largest = max(mapped_bytes(trial) or weight_bytes(trial) for trial in one_per_model(trials))
    share = (node.memory_bytes * _USABLE - largest) / max(1, workers)
    working = _PROCESS_BYTES[trials[0].device] + (largest if trials[0].device == "cpu" else 0)
    return max(_SMALLEST_CACHE, int(share - working))


def gpu_sizes(nodes: Sequence[Node]) -> list[int]:
    """Lists the memory of each GPU of these nodes, or nothing if that of any is unknown."""
    sizes = [gpu.memory_bytes or 0 for node in nodes if node.machine for gpu in node.machine.gpus]
    return sizes if all(sizes) else []


def check_fit(
    request: Request, workers: dict[str, int], nodes: Sequence[Node], trials: Sequence[Trial]
) -> list[str]:
    """Refuses a model that no CPU node holds, and returns warnings. `workers` counts them by the node's id."""
    used = [node for node in nodes if workers.get(node.id)]
    for trial in one_per_model(trials) if used else ():
        if problem := too_large(trial, max(node.memory_bytes for node in used)):
            raise DeviceError(problem)
    return [warning for node in used if (warning := memory_warning(request, workers[node.id], node, trials))]


def memory_warning(request: Request, workers: int, node: Node, trials: Sequence[Trial]) -> str | None:
    """Returns a warning if this many workers may not fit the node's host memory."""
    sizes = gpu_sizes([node])
    share = min(sizes) * request.gpus if sizes else None
    need = workers * worker_bytes(trials, share)
    models = one_per_model(trials)
    where = f"on {node.name}, which has {gigabytes(node.memory_bytes)}"
    if need > node.memory_bytes:
        who = f"{workers} workers and their caches" if workers > 1 else "a worker and its caches"
        advice = (
            "lower --workers or eval.max_tokens"
            if workers > 1
            else "use a larger node or lower eval.max_tokens"
        )
        cast = [t.model.name for t in models if t.model.checkpoint_dtype and not mapped_bytes(t)]
        if cast:
            advice += (
                f", or give {', '.join(cast)} the checkpoint's own dtype, so that no worker casts a copy"
            )
        return f"{who} may need {gigabytes(need)} {where}; {advice}"
    # The system drops mapped pages when memory is short, which costs time and nothing else.
    largest = max((trial for trial in models if is_streamed(trial, share)), key=mapped_bytes, default=None)
    if largest and need + mapped_bytes(largest) > node.memory_bytes:
        return (
            f"{largest.model.name}'s checkpoint and its workers need {gigabytes(need + mapped_bytes(largest))} "
            f"{where}, so each pass will read the weights from disk again"
        )
    return None


def too_large(trial: Trial, node_bytes: float) -> str | None:
    """Says why the unquantized model cannot run on the CPU of a node of this size. On CUDA it would be streamed."""
    if trial.device == "cuda" or weight_bytes(trial) <= node_bytes:
        return None
    advice = "; try `dtype: bfloat16`" if trial.dtype == "float32" else ""
    return (
        f"{trial.model.name} cannot fit: its weights take {gigabytes(weight_bytes(trial))} in {trial.dtype}, "
        f"and the largest node has {gigabytes(node_bytes)}{advice}"
    )


def one_per_model(trials: Sequence[Trial]) -> list[Trial]:
    return list({trial.model.name: trial for trial in trials}.values())
