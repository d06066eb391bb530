"""The weights of calibrated trials on the node's disk, so that an export holds exactly what was scored."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from pydantic import ValidationError
from torch import Tensor

from quant.config import disk
from quant.config.hardware import cache_dir
from quant.config.measurement import LayerError
from quant.config.trial import digest
from quant.errors import InputError
from quant.models.cached_tensors import keep_tensors, recall_tensors
from quant.models.layers import Layer
from quant.models.memory import held_bytes
from quant.runtime.pipeline import Quantized
from quant.stored import StoredWeight
from quant.targets.packed.manifest import DescribedWeight
from quant.targets.packed.weights import describe_weight, parts_of, put_together

_BUDGET_GB, _DEFAULT_GB = "QUANTSWEEP_WEIGHTS_GB", 50


def _path(trial_id: str, errors: Sequence[LayerError]) -> Path:
    """Other hardware rounds the same trial to other codes, and its row then has other errors."""
    mark = digest([float(np.float32(layer["error"])) for layer in errors])
    return cache_dir() / "weights" / f"{trial_id}-{mark}.safetensors"


def _budget_bytes() -> float:
    try:
        return float(os.environ.get(_BUDGET_GB) or _DEFAULT_GB) * 1e9
    except ValueError:
        raise InputError(
            f"{_BUDGET_GB} is {os.environ[_BUDGET_GB]!r}; set it to a number of gigabytes"
        ) from None


def make_room(size: float) -> None:
    """Raises the default budget to this many bytes, for this process and those that it starts."""
    if size > 1e9 * _DEFAULT_GB:
        os.environ.setdefault(_BUDGET_GB, str(size / 1e9))


def save_weights(trial_id: str, quantized: Quantized) -> None:
    """Keeps them if they fit the budget, in place of those that were used longest ago. A full disk is no error."""
    weights = quantized.weights
    path, size = _path(trial_id, quantized.layer_errors()), held_bytes(*weights.values())
    size += sum(part.nbytes for part in quantized.adjustments.values())
    kinds = {layer.name: describe_weight(stored).model_dump() for layer, stored in weights.items()}
    if size > _budget_bytes() or not all(kind["storage"] for kind in kinds.values()):
        return
    if disk.make_room(path.parent, size, _budget_bytes() - size):
        tensors = {
            f"{layer.name}:{name}": part.cpu().contiguous()
            for layer, stored in weights.items()
            for name, part in parts_of(stored).items()
        }
        tensors |= {f":{name}": part.to("cpu", copy=True) for name, part in quantized.adjustments.items()}
        keep_tensors(path, tensors, json.dumps(kinds))


def load_weights(
    trial_id: str, errors: Sequence[LayerError], find_layers: Callable[[], Sequence[Layer]]
) -> tuple[dict[Layer, StoredWeight], dict[str, Tensor]] | None:
    """The weights and adjustments of the row with these errors, in host memory. None if they are gone or damaged."""
    if (found := recall_tensors(path := _path(trial_id, errors))) is None:
        return None
    try:
        tensors, kinds, layers = found[0], json.loads(found[1]), find_layers()
        parts: dict[str, dict[str, Tensor]] = {"": {}} | {layer.name: {} for layer in layers}
        for key, tensor in tensors.items():
            layer, _, name = key.rpartition(":")
            parts[layer][name] = tensor
        os.utime(path)
        weights = {
            layer: put_together(DescribedWeight(**kinds[layer.name]), parts[layer.name]) for layer in layers
        }
        return weights, parts[""]
    except (OSError, KeyError, TypeError, ValidationError):
        return None
