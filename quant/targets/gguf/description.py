"""Everything about a GGUF file except its weights."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from quant.errors import InputError
from quant.models.card import is_card_unread
from quant.models.checkpoint import config_dtype
from quant.models.files import read_json
from quant.targets.gguf.architectures import Architecture, find_architecture, not_covered, refusal
from quant.targets.gguf.drafts import draft_head
from quant.targets.gguf.listing import list_tensors
from quant.targets.gguf.metadata import add_metadata
from quant.targets.gguf.mixes import (
    FLOAT_TYPES,
    VALUE_ROLES,
    Fallback,
    Layout,
    base_type,
    fall_back,
    wanted_type,
)
from quant.targets.gguf.rope import add_rope, rope_parameters
from quant.targets.gguf.tensors import Carried, GgufTensor, block_of, by_parameter, data_bytes
from quant.targets.gguf.tokenizer import recognize
from quant.targets.gguf.vocabulary import token_ids

TEMPLATE = "quantsweep_gguf_template"
"""The attribute in which a model holds its `Template`."""
_Value = gguf.GGUFValueType
_VALUE_BYTES = {kind: np.dtype(dtype).itemsize for kind, dtype in gguf.GGUFReader.gguf_scalar_to_np.items()}


@dataclass(frozen=True, eq=False)
class GgufModel:
    """A model as llama.cpp sees it. In its methods, `types` maps parameters' names to the names of types."""

    layout: Layout
    context_length: int  # the longest text that llama.cpp attends to as transformers does
    float_type: str  # the type of the matrices that are not given one
    differences: tuple[str, ...]  # sentences for the user on where llama.cpp departs from transformers
    tensors: tuple[GgufTensor, ...] = field(repr=False)
    constants: Mapping[str, np.ndarray] = field(repr=False)  # float32 vectors that are not parameters
    metadata: Mapping[str, gguf.GGUFValue] = field(repr=False)
    carried: tuple[Carried, ...] = field(default=(), repr=False)
    notes: tuple[str, ...] = ()  # sentences for each row

    @cached_property
    def matrices(self) -> dict[str, list[GgufTensor]]:
        """The parameters that can be quantized, each with the tensors that hold its rows."""
        return by_parameter(tensor for tensor in self.tensors if tensor.quantized)

    @cached_property
    def leaders(self) -> dict[str, GgufTensor]:
        """For each of `matrices`, the first of the tensors that share rows with it, and so must have one type."""
        found: dict[str, GgufTensor] = {}
        matrices = (tensor for tensor in self.tensors if tensor.quantized)
        for first in sorted(
            matrices, key=lambda tensor: tensor.name != "output.weight"
        ):  # which needs more bits
            waiting = [name for name in first.parameters if name not in found]
            while waiting:
                found[name := waiting.pop()] = first
                linked = (other for tensor in self.matrices[name] for other in tensor.parameters)
                waiting += [other for other in linked if other not in found and other not in waiting]
        return found

    def mix(self, name: str, pure: bool = False) -> tuple[dict[str, str], dict[str, Fallback]]:
        """The types that `llama-quantize` chooses with an importance matrix, and those of them that fell back.

        With `pure`, every matrix is meant to have the mix's base type.
        """
        types, fallbacks = {}, {}
        for parameter in self.matrices:
            tensor = self.leaders[parameter]
            wanted = base_type(name) if pure else wanted_type(name, tensor.name, self.layout, tensor.width)
            used = types[parameter] = fall_back(wanted, tensor.width)
            if used != wanted:
                fallbacks[parameter] = Fallback(wanted, used)
        return types, fallbacks

    def stored_types(self, types: Mapping[str, str]) -> list[str]:
        """The type of each of `tensors` in the file."""
        if unknown := types.keys() - self.matrices.keys():
            raise InputError(f"{min(unknown)} is not one of the matrices that a GGUF file can quantize")
        return [
            types.get(tensor.parameter, self.float_type) if tensor.quantized else tensor.float_type
            for tensor in self.tensors
        ]

    def size(self, types: Mapping[str, str]) -> int:
        """The file's exact size in bytes."""
        stored = zip(self.tensors, self.stored_types(types), strict=True)
        return self._fixed_bytes + sum(padded(tensor.nbytes(type_name)) for tensor, type_name in stored)

    @cached_property
    def _fixed_bytes(self) -> int:
        """The header, the metadata, the table of tensors, and the tensors that no trial changes."""
        size = 4 + 4 + 8 + 8  # the magic number, the version and two counts
        for key, entry in self.metadata.items():
            size += _string_bytes(key) + 4 + _value_bytes(entry.value, entry.type, entry.sub_type)
        ranks = {each.name: len(each.shape) for group in (self.tensors, self.carried) for each in group}
        ranks |= dict.fromkeys(self.constants, 1)
        for name, rank in ranks.items():
            size += _string_bytes(name) + 4 + 8 * rank + 4 + 8  # then the rank, shape, type and offset
        sizes = [constant.nbytes for constant in self.constants.values()]
        sizes += [data_bytes(each.shape, each.type_name) for each in self.carried]
        return padded(size) + sum(map(padded, sizes))


def padded(size: int) -> int:
    """The bytes that a tensor of this size takes up in the file."""
    return gguf.GGUFWriter.ggml_pad(size, gguf.GGUF_DEFAULT_ALIGNMENT)


def _string_bytes(text: str) -> int:
    return 8 + len(text.encode())


def _value_bytes(value: Any, kind: gguf.GGUFValueType, inner: gguf.GGUFValueType | None = None) -> int:
    if kind == _Value.ARRAY:
        inner = _Value.get_type(value[0]) if inner is None else inner
        return 4 + 8 + sum(_value_bytes(item, inner) for item in value)
    return _string_bytes(value) if kind == _Value.STRING else _VALUE_BYTES[kind]


def describe(
    model: Any, folder: Path, float_type: str | None = None, tokenizer: Any = None, bare: bool = False
) -> GgufModel:
    """Describes an unquantized transformers model, which may be on the meta device.

    `float_type` is F16, BF16 or F32, and defaults to the dtype in the folder's config.json. The tokenizer is
    loaded from the folder unless it is given. Raises InputError if the model cannot be exported.
    """
    architecture = find_architecture(model.config.to_dict())
    config = architecture.config
    if not type(model).__module__.startswith("transformers.models."):
        raise not_covered(f"it runs code of its own, which may differ from llama.cpp's {architecture.title}")
    if model.get_output_embeddings() is None:
        raise refusal("it has no language-model head")
    _check_tokenizer_files(folder, config["vocab_size"])
    float_type = float_type or float_type_of(folder)
    if float_type not in FLOAT_TYPES:
        raise InputError(f"{float_type!r} is not a floating-point type; choose from {', '.join(FLOAT_TYPES)}")

    writer = gguf.GGUFWriter(None, architecture.name)  # it only collects the metadata
    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_file_type(gguf.LlamaFileType.GUESSED)  # the real one, of the same width, replaces it
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    differences = architecture.differences()
    architecture.add_keys(writer)
    constants, rope_differences = add_rope(writer, architecture)
    if tokenizer is None:
        tokenizer = _load_tokenizer(folder)
    tensors = list_tensors(model, architecture, float_type)
    if head := tuple(draft_head(folder, architecture, tensors)):
        _add_draft_block(writer, architecture)
        differences.append("It holds the model's head for drafts, which `--spec-type draft-mtp` turns on.")
    shapes = {each.name: each.shape for group in (tensors, head) for each in group}
    differences += rope_differences + add_metadata(writer, folder, config, tokenizer, shapes, bare)
    differences += projector_advice(folder)
    metadata, context = writer.kv_data[0], architecture.context_length
    layout = layout_of(metadata, list(shapes))
    return GgufModel(layout, context, float_type, tuple(differences), tensors, constants, metadata, head)


def _add_draft_block(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    writer.add_nextn_predict_layers(1)
    writer.kv_data[0][f"{architecture.name}.block_count"].value += 1
    writer.kv_data[0][f"{architecture.name}.attention.recurrent_layers"].value.append(False)


def float_type_of(folder: Path) -> str:
    """The type that config.json names."""
    names = {"float16": "F16", "bfloat16": "BF16"}
    return names.get(config_dtype(read_json(folder / "config.json")) or "", "F32")


def projector_advice(folder: Path) -> list[str]:
    if not read_json(folder / "config.json").get("vision_config"):
        return []
    return [
        "The file holds the language model alone. For images, make its projector in a clone of llama.cpp with "
        "`python convert_hf_to_gguf.py MODEL_FOLDER --mmproj`, and give llama-server that file with `--mmproj`."
    ]


def layout_of(metadata: Mapping[str, gguf.GGUFValue], names: Sequence[str]) -> Layout:
    """What llama-quantize sees in a file with this metadata and these tensors."""
    architecture = metadata[gguf.Keys.General.ARCHITECTURE].value

    def first(key: str, default: int = 0) -> int:
        value = entry.value if (entry := metadata.get(f"{architecture}.{key}")) else default
        return value[0] if isinstance(value, list) else value

    heads = first("attention.head_count")
    shared = first("attention.head_count_kv", heads)
    values = (name for name in names if name.endswith(tuple(f".{role}.weight" for role in VALUE_ROLES)))
    downs = (name for name in names if ".ffn_down" in name and name.endswith(".weight"))
    return Layout(
        architecture,
        layers=first("block_count"),
        queries_per_key=shared and heads // shared,
        tied="output.weight" not in names,
        value_blocks=tuple(sorted(block_of(name) or 0 for name in values)),
        experts=first("expert_count"),
        downs=tuple(sorted(downs, key=lambda name: (block_of(name) or 0, name))),
    )


def description_of(model: Any) -> GgufModel:
    """Describes a model that transformers has loaded, or a quantized copy of one."""
    from quant.models.whole import source_folder

    if template := getattr(model, TEMPLATE, None):
        return template.description
    if (folder := source_folder(model)) is None:
        raise refusal("it was not loaded from a folder or from the Hub, so its tokenizer is unknown")
    settings = json.dumps(model.config.to_dict() | {"dtype": None}, default=str)
    bare = is_card_unread(model)
    key = (type(model), settings, bare, folder, *sorted(path.stat().st_ctime_ns for path in folder.iterdir()))
    if key not in _latest:  # a large tokenizer takes seconds to read
        import torch

        with torch.device("meta"):
            skeleton = type(model)._from_config(copy.deepcopy(model.config))
        _latest.clear()
        _latest[key] = describe(skeleton, folder, bare=bare)
    return _latest[key]


_latest: dict[object, GgufModel] = {}


def check_exportable(folder: Path) -> None:
    """Raises InputError if a model's small files show that it cannot be exported.

    It imports neither torch nor transformers. `describe` also checks what only the loaded model and
    tokenizer show, such as the special tokens and a tokenizer that has no tokenizer.json.
    """
    try:
        architecture = find_architecture(read_json(folder / "config.json"), complete=False)
        rope_parameters(architecture)
    except InputError:
        raise
    except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"{folder / 'config.json'} has a setting of the wrong type: {error}") from error
    _check_tokenizer_files(folder, architecture.config.get("vocab_size"))


def _check_tokenizer_files(folder: Path, rows: int | None) -> None:
    path = folder / "tokenizer.json"
    if not path.is_file():
        if not any((folder / name).is_file() for name in ("tokenizer.model", "tekken.json", "merges.txt")):
            raise refusal(f"{folder} holds no tokenizer.json, tokenizer.model, tekken.json or merges.txt")
        return
    spec = read_json(path)
    try:
        recognize(spec)
        token_ids(spec, rows)
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a tokenizer's definition: {error!r}") from error


def _load_tokenizer(folder: Path) -> Any:
    import transformers

    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, KeyError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load the tokenizer in {folder}: {cause}") from error
