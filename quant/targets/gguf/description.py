"""Everything about a GGUF file except its weights."""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from quant.errors import InputError
from quant.models.card import is_card_unread
from quant.models.files import read_json
from quant.targets.gguf import architectures
from quant.targets.gguf.architectures import find_architecture, refusal, with_common_keys
from quant.targets.gguf.metadata import add_metadata
from quant.targets.gguf.mixes import FLOAT_TYPES, Fallback, Layout, base_type, fall_back, wanted_type
from quant.targets.gguf.rope import add_rope, rope_parameters
from quant.targets.gguf.tensors import GgufTensor, list_tensors
from quant.targets.gguf.tokenizer import recognize
from quant.targets.gguf.vocabulary import token_ids

_FLOAT_TYPE_OF = {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}
_Value = gguf.GGUFValueType
_VALUE_BYTES = {_Value.BOOL: 1, _Value.UINT32: 4, _Value.INT32: 4, _Value.FLOAT32: 4}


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

    def mix(self, name: str, pure: bool = False) -> tuple[dict[str, str], dict[str, Fallback]]:
        """The types that `llama-quantize` chooses with an importance matrix, and those of them that fell back.

        With `pure`, every matrix is meant to have the mix's base type.
        """
        types, fallbacks = {}, {}
        for tensor in self.tensors:
            if tensor.quantized:
                wanted = base_type(name) if pure else wanted_type(name, tensor.name, self.layout)
                used = types[tensor.parameter] = fall_back(wanted, tensor.shape[1])
                if used != wanted:
                    fallbacks[tensor.parameter] = Fallback(wanted, used)
        return types, fallbacks

    def stored_types(self, types: Mapping[str, str]) -> list[str]:
        """The type of each of `tensors` in the file."""
        if unknown := types.keys() - self._matrices:
            raise InputError(f"{min(unknown)} is not one of the matrices that a GGUF file can quantize")
        return [
            types.get(tensor.parameter, self.float_type) if tensor.quantized else "F32"
            for tensor in self.tensors
        ]

    def size(self, types: Mapping[str, str]) -> int:
        """The file's exact size in bytes."""
        stored = zip(self.tensors, self.stored_types(types), strict=True)
        return self._fixed_bytes + sum(padded(tensor.nbytes(type_name)) for tensor, type_name in stored)

    @cached_property
    def _matrices(self) -> frozenset[str]:
        return frozenset(tensor.parameter for tensor in self.tensors if tensor.quantized)

    @cached_property
    def _fixed_bytes(self) -> int:
        """The header, the metadata, the table of tensors and the constants."""
        size = 4 + 4 + 8 + 8  # the magic number, the version and two counts
        for key, entry in self.metadata.items():
            size += _string_bytes(key) + 4 + _value_bytes(entry.value, entry.type)
        ranks = {tensor.name: len(tensor.shape) for tensor in self.tensors} | dict.fromkeys(self.constants, 1)
        for name, rank in ranks.items():
            size += _string_bytes(name) + 4 + 8 * rank + 4 + 8  # then the rank, shape, type and offset
        return padded(size) + sum(padded(constant.nbytes) for constant in self.constants.values())


def padded(size: int) -> int:
    """The bytes that a tensor of this size takes up in the file."""
    return gguf.GGUFWriter.ggml_pad(size, gguf.GGUF_DEFAULT_ALIGNMENT)


def _string_bytes(text: str) -> int:
    return 8 + len(text.encode())


def _value_bytes(value: Any, kind: gguf.GGUFValueType) -> int:
    if kind == _Value.ARRAY:
        inner = _Value.get_type(value[0])
        return 4 + 8 + sum(_value_bytes(item, inner) for item in value)
    return _string_bytes(value) if kind == _Value.STRING else _VALUE_BYTES[kind]


def describe(
    model: Any, folder: Path, float_type: str | None = None, tokenizer: Any = None, bare: bool = False
) -> GgufModel:
    """Describes an unquantized transformers model, which may be on the meta device.

    `float_type` is F16, BF16 or F32, and defaults to the dtype in the folder's config.json. The tokenizer is
    loaded from the folder unless it is given. Raises InputError if the model cannot be exported.
    """
    config = with_common_keys(model.config.to_dict())
    architecture = find_architecture(config)
    if not type(model).__module__.startswith("transformers.models."):
        raise refusal(f"it runs code of its own, which may differ from llama.cpp's {architecture.title}")
    if model.get_output_embeddings() is None:
        raise refusal("it has no language-model head")
    _check_tokenizer_files(folder, config["vocab_size"])
    if float_type is None:
        saved = read_json(folder / "config.json")
        float_type = _FLOAT_TYPE_OF.get(str(saved.get("dtype") or saved.get("torch_dtype")), "F32")
    if float_type not in FLOAT_TYPES:
        raise InputError(f"{float_type!r} is not a floating-point type; choose from {', '.join(FLOAT_TYPES)}")

    writer = gguf.GGUFWriter(None, architecture.name)  # it only collects the metadata
    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_file_type(gguf.LlamaFileType.GUESSED)  # the real one, of the same width, replaces it
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    differences = architectures.add_hyperparameters(writer, architecture, config)
    constants, rope_differences = add_rope(writer, architecture, config)
    if tokenizer is None:
        tokenizer = _load_tokenizer(folder)
    tensors = list_tensors(model, architecture, config)
    shapes = {tensor.name: tensor.shape for tensor in tensors}
    differences += rope_differences + add_metadata(writer, folder, config, tokenizer, shapes, bare)

    layout = Layout(
        architecture.name,
        layers=config["num_hidden_layers"],
        queries_per_key=config["num_attention_heads"] // architectures.key_value_heads(config),
        tied=model.get_output_embeddings().weight is model.get_input_embeddings().weight,
    )
    context = architectures.context_length(config)
    return GgufModel(layout, context, float_type, tuple(differences), tensors, constants, writer.kv_data[0])


def description_of(model: Any) -> GgufModel:
    """Describes a model that transformers has loaded, or a quantized copy of one."""
    from quant.models.whole import source_folder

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
    config = with_common_keys(read_json(folder / "config.json"))
    try:
        rope_parameters(find_architecture(config), config)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"{folder / 'config.json'} has a setting of the wrong type: {error}") from error
    _check_tokenizer_files(folder, config.get("vocab_size"))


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
