"""Exports a quantized copy of a model as a GGUF file."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from torch import Tensor

from quant.errors import InputError
from quant.formats.gguf import GgufFormat
from quant.models.modules import quantized_modules
from quant.stored import DenseWeight
from quant.targets.gguf.description import description_of
from quant.targets.gguf.tensors import GgufTensor
from quant.targets.gguf.writer import write_gguf


def write_model(model: Any, folder: Path, name: str | None = None, mix: str | None = None) -> None:
    """Writes the copy that the method `gguf` made as one file, named after the model and its mix or commonest type."""
    stored = {path: module.stored for path, module in quantized_modules(model).items()}
    if other := next((path for path, weight in stored.items() if not _is_gguf(weight)), None):
        raise InputError(
            f"a GGUF file holds only what the method gguf makes, and {other} is stored otherwise"
        )
    description = description_of(model)
    matrices = {tensor.parameter for tensor in description.tensors}
    weights: dict[str, Any] = {
        key: weight for path, weight in stored.items() if (key := f"{path}.weight") in matrices
    }
    types = {parameter: weight.format_name for parameter, weight in weights.items()}

    def read(tensor: GgufTensor) -> Tensor:
        if (weight := weights.get(tensor.parameter)) is None:
            return model.get_parameter(tensor.parameter)
        if isinstance(weight, DenseWeight):
            return weight.matrix.T if tensor.transposed else weight.matrix
        return weight.blocks

    commonest = Counter(types.values()).most_common(1)[0][0]
    stem = re.sub(r"[^\w.-]+", "-", f"{name or model.config.model_type}"[:50]).strip("-.") or "model"
    write_gguf(folder / f"{stem}-{mix or 'mixed'}.gguf", description, types, mix or commonest, read)


def _is_gguf(weight: object) -> bool:
    return (
        isinstance(getattr(weight, "format", None), GgufFormat)
        or getattr(weight, "format_name", None) == "F16"
    )
