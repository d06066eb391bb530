"""The weights of calibrated trials on the node's disk, so that an export holds exactly what was scored."""

import contextlib
import json
import os
import shutil
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from quant.config.hardware import cache_dir
from quant.config.measurement import LayerError
from quant.config.trial import digest
from quant.errors import InputError
from quant.models.layers import Layer
from quant.models.memory import held_bytes
from quant.runtime.pipeline import Quantized
from quant.stored import StoredWeight
from quant.targets.packed.manifest import DescribedWeight
from quant.targets.packed.weights import describe_weight, parts_of, put_together

_BUDGET_GB, _DEFAULT_GB = "QUANTSWEEP_WEIGHTS_GB", 50
_SPARE_BYTES = 2 * 10**9  # left free on the disk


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


def _checksum(tensors: Mapping[str, Tensor], description: str) -> str:
    total = zlib.crc32(description.encode())
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return str(total)


def save_weights(trial_id: str, quantized: Quantized) -> None:
    """Keeps them if they fit the budget, in place of those that were used longest ago. A full disk is no error."""
    weights = quantized.weights
    path, size = _path(trial_id, quantized.layer_errors()), held_bytes(*weights.values())
    kinds = {layer.name: describe_weight(stored).model_dump() for layer, stored in weights.items()}
    if size > _budget_bytes() or not all(kind["storage"] for kind in kinds.values()):
        return
    draft = path.with_name(f".{os.getpid()}.part")
    with contextlib.suppress(OSError, SafetensorError):
        path.parent.mkdir(parents=True, exist_ok=True)
        kept = size
        for file in sorted(path.parent.iterdir(), key=lambda file: -file.stat().st_mtime):
            if (kept := kept + file.stat().st_size) > _budget_bytes():
                file.unlink(missing_ok=True)
        if shutil.disk_usage(path.parent).free >= size + _SPARE_BYTES:
            tensors = {
                f"{layer.name}:{name}": part.cpu().contiguous()
                for layer, stored in weights.items()
                for name, part in parts_of(stored).items()
            }
            tensors |= {f":{name}": part.to("cpu", copy=True) for name, part in quantized.adjustments.items()}
            description = json.dumps(kinds)
            save_file(tensors, draft, {"weights": description, "checksum": _checksum(tensors, description)})
            draft.replace(path)
    with contextlib.suppress(OSError):
        draft.unlink()


def load_weights(
    trial_id: str, errors: Sequence[LayerError], find_layers: Callable[[], Sequence[Layer]]
) -> tuple[dict[Layer, StoredWeight], dict[str, Tensor]] | None:
    """The weights and adjustments of the row with these errors, in host memory. None if they are gone or damaged."""
    path = _path(trial_id, errors)
    try:
        with safe_open(path, "pt") as file:
            tensors, about = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
        if about["checksum"] != _checksum(tensors, about["weights"]):
            return None
        kinds, layers = json.loads(about["weights"]), find_layers()
        parts: dict[str, dict[str, Tensor]] = {"": {}} | {layer.name: {} for layer in layers}
        for key, tensor in tensors.items():
            layer, _, name = key.rpartition(":")
            parts[layer][name] = tensor
        os.utime(path)
        weights = {
            layer: put_together(DescribedWeight(**kinds[layer.name]), parts[layer.name]) for layer in layers
        }
        return weights, parts[""]
    except (OSError, SafetensorError, KeyError, TypeError, ValidationError):
        return None
