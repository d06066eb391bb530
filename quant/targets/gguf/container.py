"""Exports a quantized copy of a model as a GGUF file."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from quant.config import MethodConfig
from quant.config.gguf_types import canonical_mix
from quant.config.trial import Trial
from quant.errors import InputError
from quant.formats.gguf import GgufFormat
from quant.models.foreign import is_gguf
from quant.models.modules import QuantizedExperts, quantized_modules, stored_in
from quant.stored import DenseWeight
from quant.targets.base import Conditions
from quant.targets.container import MODELFILE, Container, code_block, escaped, file_stem
from quant.targets.foreign import ForeignCheckpoint
from quant.targets.gguf import GGUF, LLAMA_CPP, naming
from quant.targets.gguf.description import GgufModel, description_of, padded
from quant.targets.gguf.listing import value_of
from quant.targets.gguf.llama_cpp import run_file
from quant.targets.gguf.modelfile import modelfile
from quant.targets.gguf.reader import read_gguf
from quant.targets.gguf.spaces import as_prompt
from quant.targets.gguf.tensors import GgufTensor
from quant.targets.gguf.writer import write_gguf
from quant.targets.predictions import Predictions

_HOLDS = "a GGUF file holds only what the method gguf makes"


class GgufFile(Container):
    """Its methods size it as they choose its types, with `GgufModel.size`."""

    note = "It is one file for llama.cpp, with the tokenizer and any chat template inside."
    needed, slack = (), 0.0
    runner = LLAMA_CPP.title
    tolerance = 0.35  # it rounds activations to 8 bits, which moves SmolLM2-1.7B by half of this

    def check(self, config: MethodConfig, row: Mapping[str, Any]) -> None:
        if config.method not in GGUF.methods:
            raise InputError(f"{_HOLDS}, and this trial is {config.label}")

    def write(self, model: Any, folder: Path, trial: Trial | None) -> None:
        """The file is named after the model and its mix."""
        description, weights, types = _contents(model)

        def read(tensor: GgufTensor) -> Tensor:
            if (each := weights.get(tensor.parameter)) is None:
                return value_of(model, tensor.parameter)
            if isinstance(each[0], DenseWeight):
                matrices = torch.stack([weight.matrix.cpu() for weight in each])
                return matrices.mT if tensor.transposed else matrices
            return torch.cat([weight.blocks.cpu() for weight in each])

        stem = file_stem(trial.model.name if trial else model.config.model_type)
        label = (trial and trial.method.type) or "mixed"
        if trial and trial.method.pure:  # the medium and large mixes are those that are not pure
            label = re.sub("(?<=_K)_[ML]$", "", label)
        file_type = _llama_cpps_mix(trial) or _median_file_type(description, types)
        write_gguf(folder / f"{stem}-{label}.gguf", description, types, file_type, read)

    def distinct_name(self, model: Any, trial: Trial, bits: float) -> str:
        """It ends in the file's type. Only a mix of llama.cpp's own has no bits before that."""
        if mix := _llama_cpps_mix(trial):
            return naming.fetchable(f"{file_stem(trial.model.name)}-{mix}")
        description, _, types = _contents(model)
        stem = super().distinct_name(model, trial, bits)
        return naming.fetchable(f"{stem}-{_median_file_type(description, types)}")

    def modelfile(self, model: Any, folder: Path) -> str:
        return modelfile(self.weight_files(folder)[0].name, description_of(model).metadata)

    def hub_commands(self, repository: str, weights: Sequence[str]) -> list[list[str]]:
        return naming.hub_commands(repository, weights)

    def usage(self, model: Any, folder: Path) -> list[str]:
        command = shlex.join([*LLAMA_CPP.command, self.weight_files(folder)[0].name])
        commands = code_block("sh", command, f"ollama create my-model -f {MODELFILE} && ollama run my-model")
        return [commands, *map(escaped, description_of(model).differences)]

    def weight_files(self, folder: Path) -> list[Path]:
        return sorted(folder.glob("*.gguf"))

    def damage(self, path: Path) -> str | None:
        ends = (tensor.data_offset + int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)
        size, end = path.stat().st_size, padded(max(ends))
        return None if size == end else f"{path.name} has {size:,} bytes, and its tensors end at {end:,}."

    def open(self, paths: list[Path], model: Any) -> Callable[[torch.dtype], ForeignCheckpoint] | None:
        checkpoint = is_gguf(paths) and read_gguf(paths, model)
        return (lambda dtype: checkpoint) if checkpoint else None

    def context_length(self, model: Any) -> int:
        return description_of(model).context_length

    def run_dtype(self, dtype: str, loads: Mapping[str, Conditions]) -> None:
        return None

    def run(self, path: Path, expected: Predictions, trust: bool) -> tuple[list[int], np.ndarray]:
        return run_file(path, expected.model_copy(update={"text": as_prompt(path, expected.text)}))


def _contents(model: Any) -> tuple[GgufModel, dict[str, Any], dict[str, str]]:
    """The file's description, and the stored weights and the type of each parameter that is quantized."""
    stored = {
        path if isinstance(module, QuantizedExperts) else f"{path}.weight": stored_in(module)
        for path, module in quantized_modules(model).items()
    }
    for parameter, each in stored.items():
        if not all(map(_is_held, each)) or len({weight.format_name for weight in each}) > 1:
            raise InputError(f"{_HOLDS}, and {parameter.removesuffix('.weight')} is stored otherwise")
    description = description_of(model)
    weights: dict[str, Any] = {key: each for key, each in stored.items() if key in description.matrices}
    return description, weights, {parameter: each[0].format_name for parameter, each in weights.items()}


def _llama_cpps_mix(trial: Trial | None) -> str | None:
    """The mix, if the trial has the types that llama-quantize gives it."""
    if trial is None or trial.method.type is None or trial.method.pure or trial.layers.changed():
        return None
    return canonical_mix(trial.method.type)


def _median_file_type(description: GgufModel, types: Mapping[str, str]) -> str:
    weights, bits = Counter[str](), {}
    for tensor, name in zip(description.tensors, description.stored_types(types), strict=True):
        weights[name] += math.prod(tensor.shape)
        block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
        bits[name] = 8 * size / block
    return naming.median_file_type(weights, bits)


def _is_held(weight: object) -> bool:
    return (
        isinstance(getattr(weight, "format", None), GgufFormat)
        or getattr(weight, "format_name", None) == "F16"
    )
