"""Reads a GGUF file, with llama.cpp's own decoders."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from quant.errors import InputError, UnsupportedError
from quant.targets.base import Verdict
from quant.targets.foreign import Encoding, ForeignCheckpoint, another_model, check_shapes
from quant.targets.gguf import GGUF
from quant.targets.gguf.architectures import (
    Architecture,
    Config,
    add_hyperparameters,
    find_architecture,
    with_common_keys,
)
from quant.targets.gguf.rope import add_rope
from quant.targets.gguf.tensors import list_tensors

_HEAD, _TABLE = "output.weight", "token_embd.weight"
_SCALING = "rope.scaling.factor"
_FLOATS = ("F32", "F16", "BF16", "F64")
_NOISE = 1.6  # times 2^−bits is the relative error of a block type on normally distributed weights


def read_gguf(files: list[Path], model: Any) -> ForeignCheckpoint:
    """Maps the file's tensors to the parameters of a model, which may be on the meta device. It decodes none yet."""
    path, config = files[0], with_common_keys(model.config.to_dict())
    try:
        readers = [gguf.GGUFReader(file) for file in files]
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise InputError(f"the checkpoint {path} is damaged or incomplete: {error}") from error
    try:
        architecture = find_architecture(config)
        tensors = {tensor.parameter: tensor for tensor in list_tensors(model, architecture, config)}
    except InputError as error:
        raise UnsupportedError(str(error).replace("exported to GGUF", "compared with a GGUF file")) from None
    held = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
    _check_settings(path, readers[0], held, architecture, config)

    # A file may have a head of its own where the model ties it, and the other way round.
    table = next(tensor for tensor in tensors.values() if tensor.name == _TABLE)
    head = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
    tensors[f"{head}.weight"] = replace(table, name=_HEAD if _HEAD in held else _TABLE)
    shapes = {
        name: tuple(map(int, t.shape[::-1])) for name, t in held.items() if not name.startswith("rope_")
    }
    check_shapes(path, {tensor.name: tensor.shape for tensor in tensors.values()}, shapes)

    def read(parameter: str) -> Tensor:
        tensor = tensors[parameter]
        stored = held[tensor.name]
        try:
            values = gguf.quants.dequantize(stored.data, stored.tensor_type).reshape(tensor.shape)
        except NotImplementedError:
            raise UnsupportedError(f"the gguf package cannot decode {stored.tensor_type.name}") from None
        order = tensor.row_order()
        value = torch.tensor(values if order is None else values[np.argsort(order)])
        return value.T if tensor.transposed else value

    encodings = {parameter: _encoding(held[t.name]) for parameter, t in tensors.items() if t.quantized}
    matrices = [held[name] for name in {tensor.name for tensor in tensors.values() if tensor.quantized}]
    return ForeignCheckpoint(
        read,
        encodings,
        tied=_HEAD not in held,
        file_bytes=sum(file.stat().st_size for file in files),
        tensor_bytes=sum(int(tensor.n_bytes) for tensor in held.values()),
        quantized_bytes=sum(int(tensor.n_bytes) for tensor in matrices),
        quantized_count=sum(int(tensor.n_elements) for tensor in matrices),
        verdict=lambda original: Verdict.of(GGUF.runtimes, original),
    )


def _encoding(tensor: gguf.ReaderTensor) -> Encoding:
    name = tensor.tensor_type.name
    bits = int(re.findall(r"\d+", name)[0])
    return Encoding(bits, 0.0 if name in _FLOATS else _NOISE / 2**bits, name)


def _check_settings(
    path: Path, reader: gguf.GGUFReader, held: dict[str, Any], architecture: Architecture, config: Config
) -> None:
    """The file is run with the model's settings, so those that its shapes do not show must be the same."""
    found = {key: field for key, field in reader.fields.items() if not key.startswith("tokenizer.")}
    own = found["general.architecture"].contents() if "general.architecture" in found else None
    if own != architecture.name:
        raise another_model(path, f"its architecture is {own}, and the model's is {architecture.name}")
    writer = gguf.GGUFWriter(None, architecture.name)  # it only collects the metadata
    add_hyperparameters(writer, architecture, config)
    constants, _ = add_rope(writer, architecture, config)
    wanted = {key.removeprefix(f"{own}."): entry.value for key, entry in writer.kv_data[0].items()}
    given = {key.removeprefix(f"{own}."): field.contents() for key, field in found.items()}
    assumed = _assumed(given, wanted)
    for key, ours in ({_SCALING: 1.0} | wanted).items():
        theirs = assumed[key] if key in assumed and not given.get(key) else given.get(key)
        if key != "context_length" and not _same(theirs, ours):
            shown = "missing" if theirs is None else f"{theirs:g}" if isinstance(theirs, float) else theirs
            raise another_model(path, f"its {own}.{key} is {shown!s:.80}, and the model's is {ours}")
    for name in constants.keys() | {name for name in held if name.startswith("rope_")}:
        alike = name in held and name in constants and held[name].data.shape == constants[name].shape
        if not (alike and np.allclose(held[name].data, constants[name], rtol=1e-3)):
            raise another_model(path, f"its RoPE scaling ({name}) is not the model's")


def _assumed(given: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    """What llama.cpp takes for the settings that a file may leave out. It derives the last few from the others."""
    head = wanted["embedding_length"] // wanted["attention.head_count"]
    derived = ("vocab_size", "rope.scaling.attn_factor", "rope.scaling.original_context_length")
    return {
        "attention.head_count_kv": wanted["attention.head_count"],
        "attention.key_length": head,
        "attention.value_length": head,
        "rope.dimension_count": given.get("attention.key_length", head),
        "rope.freq_base": 10000.0,
        "rope.scaling.type": "linear",
        _SCALING: given.get("rope.scale_linear") or 1.0,
        **{key: wanted.get(key) for key in derived},
    }


def _same(theirs: Any, ours: Any) -> bool:
    if isinstance(theirs, list):  # one value for each block
        return bool(theirs) and all(_same(each, ours) for each in theirs)
    if isinstance(theirs, float) and isinstance(ours, int | float):
        return math.isclose(theirs, ours, rel_tol=1e-4)
    return theirs == ours
