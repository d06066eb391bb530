"""The weights of calibrated trials on the node's disk, so that an export holds exactly what was scored.

They share their folder and its budget with `quant.methods.steps.rounded_cache`. A trial's file refers to the
tensors that lie there, and holds only the others, such as tuned scales.
"""

import contextlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from quant.algorithms.calibration.shared import Calibration
from quant.config import disk
from quant.config.catalog import method_info
from quant.config.hardware import cache_dir
from quant.config.measurement import LayerError
from quant.config.trial import Trial, digest
from quant.crew import fetch
from quant.errors import InputError
from quant.methods.contract import Sharing
from quant.methods.steps.rounded_cache import held_in
from quant.models.cached_tensors import fingerprint, keep_tensors, recall_tensors
from quant.models.layers import Layer
from quant.models.memory import held_bytes
from quant.runtime.pipeline import Quantized
from quant.stored import StoredWeight
from quant.targets.packed.manifest import DescribedWeight
from quant.targets.packed.weights import describe_weight, parts_of, put_together

_BUDGET_GB, _DEFAULT_GB = "QUANTSWEEP_WEIGHTS_GB", 50


def _folder() -> Path:
    return cache_dir() / "weights"


def _path(trial_id: str, errors: Sequence[LayerError]) -> Path:
    """Other hardware rounds the same trial to other codes, and its row then has other errors."""
    mark = digest([float(np.float32(layer["error"])) for layer in errors])
    return _folder() / f"{trial_id}-{mark}.safetensors"


def _budget_bytes() -> float:
    try:
        return float(os.environ.get(_BUDGET_GB) or _DEFAULT_GB) * 1e9
    except ValueError:
        raise InputError(
            f"{_BUDGET_GB} is {os.environ[_BUDGET_GB]!r}; set it to a number of gigabytes"
        ) from None


def make_room(size: float) -> None:
    """Raises the default budget, for this process and those that it starts, so that trials of this size are kept.

    A tuned trial's tensors lie there twice: as they were rounded, and as they were scored.
    """
    if 2 * size > 1e9 * _DEFAULT_GB:
        os.environ.setdefault(_BUDGET_GB, str(2 * size / 1e9))


def sharing_of(trial: Trial, calibration: Calibration | None) -> Sharing | None:
    """None where we cannot know all that a tensor depends on, as under a plug-in or another's program."""
    info, model = method_info(trial.method.method), trial.model
    if calibration is None or calibration.key is None or info.plugin or info.program:
        return None
    key = digest([calibration.key, model.trust_remote_code, model.gguf_fingerprint, info.version])
    return Sharing(_folder(), budget, key) if (budget := _budget_bytes()) > 0 else None


def save_weights(trial_id: str, quantized: Quantized) -> None:
    """Keeps them if they fit the budget, in place of those that were used longest ago. A full disk is no error."""
    weights = quantized.weights
    path, size = _path(trial_id, quantized.layer_errors()), held_bytes(*weights.values())
    size += sum(part.nbytes for part in quantized.adjustments.values())
    kinds = {layer.name: describe_weight(stored).model_dump() for layer, stored in weights.items()}
    if size > _budget_bytes() or not all(kind["storage"] for kind in kinds.values()):
        return
    tensors = {
        f"{layer.name}:{name}": part
        for layer, stored in weights.items()
        for name, part in parts_of(stored).items()
    }
    references = _references(quantized.method.sharing, tensors)
    size -= sum(tensors.pop(key).nbytes for found in references.values() for key in found)
    if disk.make_room(path.parent, size, _budget_bytes() - size, yielding=True):
        tensors = {key: part.cpu().contiguous() for key, part in tensors.items()}
        tensors |= {f":{name}": part.to("cpu", copy=True) for name, part in quantized.adjustments.items()}
        keep_tensors(path, tensors, json.dumps([kinds, references]))


def _references(sharing: Sharing | None, tensors: dict[str, Tensor]) -> dict[str, dict[str, str]]:
    """By a file's name, the tensors that it holds just as they are, each with its `fingerprint`."""
    references = {}
    for path in dict.fromkeys(sharing.files.values()) if sharing else ():
        held = held_in(path).items()
        if same := {key: mark for key, mark in held if key in tensors and fingerprint(tensors[key]) == mark}:
            with contextlib.suppress(OSError):
                os.utime(path)
                references[path.name] = same
    return references


def load_weights(
    trial_id: str, errors: Sequence[LayerError], find_layers: Callable[[], Sequence[Layer]]
) -> tuple[dict[Layer, StoredWeight], dict[str, Tensor]] | None:
    """The weights and adjustments of the row with these errors, in host memory. None if they are gone or damaged."""
    if not (path := _path(trial_id, errors)).exists() and fetch(path):
        disk.make_room(path.parent, 0, _budget_bytes())  # no trial may ever do that on the driver's node
    if (found := recall_tensors(path)) is None:
        return None
    try:
        tensors, (kinds, references), layers = found[0], json.loads(found[1]), find_layers()
        for name, marks in references.items():
            shared = recall_tensors(file) if fetch(file := path.with_name(name)) else None
            if shared is None or any(fingerprint(shared[0][key]) != mark for key, mark in marks.items()):
                return None
            tensors |= {key: shared[0][key] for key in marks}
            with contextlib.suppress(OSError):
                os.utime(file)
        parts: dict[str, dict[str, Tensor]] = {"": {}} | {layer.name: {} for layer in layers}
        for key, tensor in sorted(tensors.items()):
            layer, _, name = key.rpartition(":")
            parts[layer][name] = tensor
        os.utime(path)
        weights = {
            layer: put_together(DescribedWeight(**kinds[layer.name]), parts[layer.name]) for layer in layers
        }
        return weights, parts[""]
    except (OSError, KeyError, TypeError, ValueError):
        return None
