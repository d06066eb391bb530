"""Inspects a model's folder without loading the model. It imports no torch."""

import hashlib
import math
import os
import time
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from quant.config import DTYPE_BITS, Dtype, disk
from quant.config.hardware import cache_dir
from quant.config.model import ModelShape
from quant.config.trial import digest
from quant.errors import InputError
from quant.models.files import CONFIG, chat_templates, read_json, weight_files
from quant.models.files import text_part as text_part
from quant.models.tensors import plain_tensors, stored_tensors

# Stored rows are found by the fingerprint, so these stay as they are. Chat templates have a hash of their own.
_HASHED = ("*.json", "*.model", "*.tiktoken", "merges.txt", "vocab.txt", "*.py")
_HASHED_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_DTYPES: dict[str, Dtype] = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_SETTLED_S = 2.0
_HIDDEN = ("hidden_size", "n_embd", "d_model")
_WIDTHS = ("intermediate_size", "n_inner", "ffn_dim", "decoder_ffn_dim")
_EXPERT_WIDTHS = ("moe_intermediate_size",)
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")


def folder_fingerprint(folder: Path) -> str:
    """Hashes the content of the model's weights, configuration, tokenizer and code."""
    small = [path for path in folder.iterdir() if any(fnmatchcase(path.name, p) for p in _HASHED)]
    alike = next(filter(None, (list(folder.glob(pattern)) for pattern in _HASHED_WEIGHTS)), [])
    paths = {*small, *alike, *weight_files(folder)}
    return digest({os.path.relpath(path, folder): file_hash(path) for path in paths if path.is_file()})


def template_fingerprint(folder: Path) -> str | None:
    """Hashes the model's chat templates, wherever they are kept."""
    return digest(templates) if (templates := chat_templates(folder)) else None


def file_hash(path: Path) -> str:
    """Hashes a file, and caches the hash under the file's size, inode, mtime and ctime.

    The ctime is needed because a copy can keep the mtime of the file that it replaces.
    """
    stat = path.stat()
    identity = [str(path.resolve()), stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns]
    cache_file = cache_dir() / "hashes" / digest(identity)
    if known := disk.recall(cache_file):
        return known.decode()
    # A file written just now could be written again within the same tick of the file system's clock.
    settled = time.time() - stat.st_ctime > _SETTLED_S
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if settled:
        disk.keep(cache_file, found.encode())
    return found


def tensor_summary(folder: Path) -> tuple[int | None, Dtype | None]:
    """Counts the numbers in the safetensors files, and names their floating-point type if they have only one.

    Quantized tensors count as they are once restored.
    """
    tensors, restored = plain_tensors(folder).values(), restored_dtype(read_config(folder))
    code = next(code for code, name in _DTYPES.items() if name == restored)
    count = sum(math.prod(each.shape) for each in tensors)
    return count or None, only_dtype({each.dtype or code for each in tensors})


def tensor_shapes(folder: Path) -> dict[str, list[int]]:
    """The shape of each tensor in the safetensors files."""
    return {name: each.shape for name, each in stored_tensors(folder).items()}


def only_dtype(names: Iterable[str]) -> Dtype | None:
    """Returns the floating-point type among these safetensors types, or None unless there is exactly one."""
    floating = [name for name in names if name.startswith(("F", "BF"))]
    return _DTYPES.get(floating[0]) if len(floating) == 1 else None


def read_config(folder: Path) -> dict:
    """Reads the model's config.json."""
    if not (folder / CONFIG).exists():
        raise InputError(f"{folder} has no config.json, so it is not a transformers model")
    return read_json(folder / CONFIG)


def config_dtype(config: dict) -> Dtype | None:
    """Returns the first 16-bit type that a configuration names, or else float32 if it names that."""
    parts = (config, text_part(config))
    names = [str(part.get(key)).removeprefix("torch.") for part in parts for key in ("dtype", "torch_dtype")]
    named = [dtype for name in names for dtype in _DTYPES.values() if dtype == name]
    return min(named, key=DTYPE_BITS.__getitem__, default=None)


def restored_dtype(config: dict) -> Dtype:
    """The type that the weights of a quantized checkpoint are restored to."""
    return config_dtype(config) or "bfloat16"


def config_shape(config: dict) -> ModelShape | None:
    """Reads the model's sizes, under any of the names that the common architectures give them."""
    hidden, blocks = _size(config, *_HIDDEN), _block_settings(config)
    if not hidden or not blocks:
        return None
    experts = _size(config, *_EXPERTS) or 1
    widths = (_size(block, *_EXPERT_WIDTHS * (experts > 1), *_WIDTHS) for block in blocks)
    return ModelShape(
        blocks=len(blocks) + _size(config, "encoder_layers"),
        hidden=hidden,
        intermediate=max(widths) or 4 * hidden,
        experts=experts,
        vocabulary=_size(config, "vocab_size"),
    )


def config_parameters(config: dict) -> int | None:
    """Estimates how many parameters a decoder of this configuration has in its projections and embeddings."""
    if (shape := config_shape(config)) is None:
        return None
    text, blocks = text_part(config), _block_settings(config)
    matrices = 3 if text.get("hidden_act") in ("silu", "swish") or "hidden_activation" in text else 2
    rows = _size(config, "vocab_size") * (1 if text.get("tie_word_embeddings", True) else 2)
    for number, block in enumerate(blocks + blocks[:1] * (shape.blocks - len(blocks))):
        heads = _size(block, "num_attention_heads", "n_head") or 1
        head = _size(block, "head_dim") or shape.hidden // heads
        rows += 2 * head * (heads + (_size(block, "num_key_value_heads") or heads))
        if shape.experts > 1 and number >= _size(config, "first_k_dense_replace"):
            rows += matrices * shape.intermediate * shape.experts
        else:
            rows += matrices * (_size(block, *_WIDTHS) or shape.intermediate)
    inputs = _size(config, "vocab_size_per_layer_input") * _size(config, "hidden_size_per_layer_input")
    return shape.hidden * rows + shape.blocks * inputs


def _block_settings(config: dict) -> list[dict]:
    """The settings of each block. config.json has several ways to say that they differ."""
    text, count = text_part(config), _size(config, "num_hidden_layers", "n_layer", "n_layers", "num_layers")
    lists = {key: value for key, value in text.items() if isinstance(value, list) and len(value) == count}
    own = {str(key).lstrip("0") or "0": value for key, value in (text.get("per_layer_config") or {}).items()}
    blocks = [
        text | {key: value[n] for key, value in lists.items()} | own.get(str(n), {}) for n in range(count)
    ]
    for number, block in enumerate(blocks):
        if block.get("layer_types") == "full_attention":
            block["head_dim"] = _size(block, "global_head_dim", "head_dim")
            if block.get("attention_k_eq_v"):
                block["num_key_value_heads"] = _size(
                    block, "num_global_key_value_heads", "num_key_value_heads"
                )
        if block.get("use_double_wide_mlp") and number >= count - _size(block, "num_kv_shared_layers"):
            block["intermediate_size"] = 2 * _size(block, "intermediate_size")
    return blocks


def _size(config: dict, *keys: str) -> int:
    """Returns the first positive whole number that one of these keys holds, or else 0."""
    values = map(text_part(config).get, keys)
    return next((value for value in values if isinstance(value, int) and value > 0), 0)
