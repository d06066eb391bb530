"""Reads a GGUF file, with llama.cpp's own decoders."""

import functools
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from torch import Tensor

from quant.errors import InputError, UnsupportedError
from quant.targets.base import Conditions, Verdict
from quant.targets.foreign import Encoding, ForeignCheckpoint, another_model, check_shapes
from quant.targets.gguf import GGUF
from quant.targets.gguf.architectures import TEMPLATE_ADVICE, Architecture, find_architecture
from quant.targets.gguf.arranging import restored
from quant.targets.gguf.listing import list_tensors, value_of
from quant.targets.gguf.matching import shape_of
from quant.targets.gguf.rope import add_rope
from quant.targets.gguf.tensors import GgufTensor, block_of, by_parameter

_HEAD, _TABLE = "output.weight", "token_embd.weight"
_PADDING_ROWS = 64
_SCALING = "rope.scaling.factor"
# Some converters put the rows of two tensors in one.
_JOINED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
# These limit a text's length, or repeat what other settings say.
_UNCHECKED = (
    "context_length",
    "attention.recurrent_layers",
    "attention.rope_pattern",
    "rope.scaling.yarn_truncate",
)
_FLOATS = ("F32", "F16", "BF16", "F64")
_NOISE = 1.6  # times 2^−bits is the relative error of a block type on normally distributed weights


def read_gguf(files: list[Path], model: Any) -> ForeignCheckpoint:
    """Maps the file's tensors to the parameters of a model, which may be on the meta device. It decodes none yet."""
    path = files[0]
    try:
        readers = [gguf.GGUFReader(file) for file in files]
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise InputError(f"the checkpoint {path} is damaged or incomplete: {error}") from error
    try:
        architecture = find_architecture(model.config.to_dict())
        listed = list_tensors(model, architecture)
    except InputError as error:
        cause = str(error).removesuffix(TEMPLATE_ADVICE)
        raise UnsupportedError(cause.replace("exported to GGUF", "compared with a GGUF file")) from None
    every = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
    _check_settings(path, readers[0], every, architecture)
    held = _as_listed(every, listed, architecture)

    # A file may have a head of its own where the model ties it, and the other way round.
    tensors, table = by_parameter(listed), next(tensor for tensor in listed if tensor.name == _TABLE)
    head = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
    tensors[f"{head}.weight"] = [replace(table, name=_HEAD if _HEAD in held else _TABLE)]
    wanted = {tensor.name: tensor.shape for each in tensors.values() for tensor in each}
    shapes = {name: shape_of(tensor) for name, tensor in held.items()}
    for name in shapes.keys() & {_HEAD, _TABLE}:  # Gemma's converter drops the last rows, which no token has
        if architecture.name.startswith("gemma") and 0 < table.shape[0] - shapes[name][0] <= _PADDING_ROWS:
            shapes[name] = (table.shape[0], *shapes[name][1:])
    check_shapes(path, _squeezed(wanted), _squeezed(shapes))

    @functools.lru_cache(maxsize=1)  # each expert asks for its tensor in turn
    def read(parameter: str) -> Tensor:
        original = value_of(model, parameter).detach()
        if parameter not in tensors:  # it belongs to another tower
            return original.cpu()
        values = [_decoded(held[tensor.name]) for tensor in tensors[parameter]]
        if tensors[parameter][0].name in (_HEAD, _TABLE) and len(values[0]) < len(original):
            values = [np.concatenate([values[0], original[len(values[0]) :].cpu().float().numpy()])]
        return restored(tensors[parameter], values, original.shape)

    for name, buffer in model.named_buffers():
        if name in tensors and not buffer.is_meta and not read(name).allclose(buffer.cpu().float(), 2**-7):
            raise another_model(path, f"its {tensors[name][0].name} is not the model's")
    quantized = {parameter: each for parameter, each in tensors.items() if each[0].quantized}
    encodings = {parameter: _encoding(held[each[0].name]) for parameter, each in quantized.items()}
    matrices = [held[name] for name in {tensor.name for each in quantized.values() for tensor in each}]
    return ForeignCheckpoint(
        read,
        encodings,
        tied=_HEAD not in held,
        file_bytes=sum(file.stat().st_size for file in files),
        tensor_bytes=sum(int(tensor.n_bytes) for tensor in every.values()),
        quantized_bytes=sum(int(tensor.n_bytes) for tensor in matrices),
        quantized_count=sum(int(tensor.n_elements) for tensor in matrices),
        verdict=lambda original: Verdict({runtime.name: Conditions() for runtime in GGUF.runtimes}),
    )


def _as_listed(
    every: dict[str, gguf.ReaderTensor], listed: tuple[GgufTensor, ...], architecture: Architecture
) -> dict[str, gguf.ReaderTensor]:
    """The tensors that the scored model uses, with those parted that we write apart."""
    shapes = {tensor.name: tensor.shape for tensor in listed}
    borrowing = architecture.blocks - (architecture.config.get("num_kv_shared_layers") or 0)
    held = {}
    for name, tensor in every.items():
        block, role = block_of(name) or 0, name.removesuffix(".weight").rpartition(".")[2]
        unused_keys = block >= borrowing and role in ("attn_k", "attn_v", "attn_k_norm")
        if name.startswith("rope_") or block >= architecture.blocks or unused_keys:
            continue
        parts = [name.replace(role, part) for part in _JOINED.get(role, ())]
        if name in shapes or not parts or parts[0] not in shapes or tensor.data.ndim < 2:
            held[name] = tensor
            continue
        for part, data in zip(parts, np.split(tensor.data, [shapes[parts[0]][-2]], axis=-2), strict=True):
            shape = np.array([*data.shape[:-1], tensor.shape[0]], int)[::-1]
            held[part] = tensor._replace(shape=shape, n_elements=shape.prod(), n_bytes=data.nbytes, data=data)
    return held


def _squeezed(shapes: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """To ggml, a matrix of one row is a vector."""
    return {name: shape[1:] if shape[:-1] == (1,) else shape for name, shape in shapes.items()}


def _decoded(tensor: gguf.ReaderTensor) -> np.ndarray:
    try:
        return gguf.quants.dequantize(np.ascontiguousarray(tensor.data), tensor.tensor_type)
    except NotImplementedError:
        raise UnsupportedError(f"the gguf package cannot decode {tensor.tensor_type.name}") from None


def _encoding(tensor: gguf.ReaderTensor) -> Encoding:
    name = tensor.tensor_type.name
    bits = int(re.findall(r"\d+", name)[0])
    return Encoding(bits, 0.0 if name in _FLOATS else _NOISE / 2**bits, name)


def _check_settings(
    path: Path, reader: gguf.GGUFReader, held: dict[str, Any], architecture: Architecture
) -> None:
    """The file is run with the model's settings, so those that its shapes do not show must be the same."""
    found = {key: field for key, field in reader.fields.items() if not key.startswith("tokenizer.")}
    own = found["general.architecture"].contents() if "general.architecture" in found else None
    plain_mistral = (
        own == "llama" and architecture.config.get("model_type") == "mistral"
    )  # as it was converted at first
    if own != architecture.name and not plain_mistral:
        raise another_model(path, f"its architecture is {own}, and the model's is {architecture.name}")
    writer = gguf.GGUFWriter(None, architecture.name)  # it only collects the metadata
    architecture.add_keys(writer)
    constants, _ = add_rope(writer, architecture)
    wanted = {
        key.removeprefix(f"{architecture.name}."): entry.value for key, entry in writer.kv_data[0].items()
    }
    del wanted["general.architecture"]
    given = {key.removeprefix(f"{own}."): field.contents() for key, field in found.items()}
    if isinstance(drafts := given.get("nextn_predict_layers"), int) and isinstance(
        given.get("block_count"), int
    ):
        given["block_count"] -= drafts
    assumed = _assumed(given, wanted)
    for key, ours in ({_SCALING: 1.0} | wanted).items():
        theirs = assumed[key] if key in assumed and not given.get(key) else given.get(key)
        if key not in _UNCHECKED and not _same(theirs, ours):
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
        "rope.freq_base_swa": 10000.0,
        "attention.sliding_window_pattern": 6,
        "full_attention_interval": 4,
        "final_logit_softcapping": 0.0,
        "attention.shared_kv_layers": 0,
        "embedding_length_per_layer_input": 0,
        "rope.scaling.type": "linear",
        _SCALING: given.get("rope.scale_linear") or 1.0,
        **{key: wanted.get(key) for key in derived},
    }


def _same(theirs: Any, ours: Any) -> bool:
    if isinstance(theirs, list) and not isinstance(ours, list):  # one value for each block
        return bool(theirs) and all(_same(each, ours) for each in theirs)
    if isinstance(theirs, float) and isinstance(ours, int | float):
        return math.isclose(theirs, ours, rel_tol=1e-4)
    return theirs == ours
