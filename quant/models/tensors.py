"""The tensors that a checkpoint stores, and the plain ones that they stand for. It imports no torch."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from quant.errors import InputError
from quant.models.files import CONFIG, quantization_of, read_json, text_part, weight_files

SAFETENSORS_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "BF16": "bfloat16",
    "F16": "float16",
    "F8_E4M3": "float8_e4m3fn",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U8": "uint8",
    "BOOL": "bool",
}
"""The names that torch has for them."""
ACTIVATION_PARTS = re.compile(r"(input|output|k|v|q)_(global_scale|scale|zero_point)")
"""What compressed-tensors keeps in a module for its activations and its KV cache."""
_ACTIVATION_SCALES = re.compile(rf".*[._](activation_scale|qscale_act)|.*\.{ACTIVATION_PARTS.pattern}")
_FP8_SCALES = ("weight_scale_inv", "weight_scale", "qscale_weight", "scale")


class StoredTensor(NamedTuple):
    """One entry in the header of a safetensors file."""

    file: Path
    shape: list[int]
    dtype: str
    unpacked: list[int] | None = None
    """If it is a `weight_shape`, the shape that it holds."""


class PlainTensor(NamedTuple):
    """A tensor as an unquantized checkpoint would have it."""

    shape: list[int]
    dtype: str | None
    """Its type in safetensors' words, or None if it is quantized."""
    parts: dict[str, str]
    """The names of the stored tensors that it is made from, by their roles."""


Stored = dict[str, StoredTensor]
Plain = dict[str, PlainTensor]


def stored_tensors(folder: Path) -> Stored:
    """Reads the headers of a checkpoint's safetensors files."""
    found = {}
    for path in (path for path in weight_files(folder) if path.suffix == ".safetensors"):
        try:
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    tensor = file.get_slice(name)
                    unpacked = file.get_tensor(name).tolist() if name.endswith(".weight_shape") else None
                    found[name] = StoredTensor(path, tensor.get_shape(), tensor.get_dtype(), unpacked)
        except (SafetensorError, FileNotFoundError) as error:
            raise InputError(f"{path} is damaged or incomplete: {error}") from error
    return found


def plain_tensors(folder: Path) -> Plain:
    """Those of a checkpoint, whether it is quantized or not. Scales of activations are left out."""
    stored, scheme = stored_tensors(folder), quantization_of(read_json(folder / CONFIG))
    found: Plain = {}
    if scheme:
        check_form(str(folder), scheme)
        stored = {name: each for name, each in stored.items() if not _ACTIVATION_SCALES.fullmatch(name)}
        found = FORMS[scheme["quant_method"]].find(stored, scheme)
        if lacking := [part for each in found.values() for part in each.parts.values() if part not in stored]:
            raise InputError(f"the checkpoint {folder} lacks {lacking[0]}")
    used = {part for each in found.values() for part in each.parts.values()}
    others = ((name, each) for name, each in stored.items() if name not in used)
    return {name: PlainTensor(each.shape, each.dtype, {"weight": name}) for name, each in others} | found


def _fp8(stored: Stored, scheme: dict) -> Plain:
    """Some of these checkpoints keep their experts in FP4, with two numbers in an int8."""
    found = {}
    for name, (_, shape, dtype, _) in stored.items():
        if dtype.startswith(("F8_E4", "F8_E5", "F4", "I8")) and len(shape) > 1:
            module = name.removesuffix(".weight")
            scales = [f"{name}_scale_inv", *(f"{module}.{scale}" for scale in _FP8_SCALES)]
            scale = next((scale for scale in scales if scale in stored), scales[0])
            shape = [*shape[:-1], shape[-1] * (2 if dtype == "I8" else 1)]
            found[name] = PlainTensor(shape, None, {"weight": name, "scale": scale})
    return found


def _mxfp4(stored: Stored, scheme: dict) -> Plain:
    """The codes are [experts, outputs, groups, 16 bytes], and the plain tensor is [experts, inputs, outputs]."""
    found = {}
    for name, each in stored.items():
        if name.endswith("_blocks") and len(each.shape) == 4:
            plain, (experts, rows, groups, size) = name.removesuffix("_blocks"), each.shape
            parts = {"weight": name, "scale": f"{plain}_scales"}
            found[plain] = PlainTensor([experts, 2 * groups * size, rows], None, parts)
    return found


def _metal(stored: Stored, scheme: dict) -> Plain:
    found = {}
    for name, each in stored.items():
        if name.endswith(".weight") and each.dtype in ("U32", "I32"):
            module = name.removesuffix(".weight")
            parts = {"weight": name, "scale": f"{module}.scales", "offset": f"{module}.qbiases"}
            found[name] = PlainTensor(
                [each.shape[0], each.shape[1] * 32 // scheme.get("bits", 4)], None, parts
            )
    return found


def _compressed(stored: Stored, scheme: dict) -> Plain:
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for name in stored:
        module, _, role = name.rpartition(".")
        if role.partition("_")[0] == "weight":
            modules[module][role] = name
    found = {}
    for module, parts in modules.items():
        if "weight_scale" not in parts and "weight_packed" not in parts:
            continue
        parts.setdefault("weight_scale", f"{module}.weight_scale")
        if "weight_shape" in parts:
            shape = stored[parts["weight_shape"]].unpacked or []
        elif "weight_packed" in parts:  # FP4
            *rows, pairs = stored[parts["weight_packed"]].shape
            shape = [*rows, 2 * pairs]
        else:
            codes = stored.get(parts.setdefault("weight", f"{module}.weight"))
            shape = codes.shape if codes else []
        found[f"{module}.weight"] = PlainTensor(shape, None, parts)
    return found


class Form(NamedTuple):
    """A quantized form that can be read."""

    title: str
    find: Callable[[Stored, dict], Plain]
    """From the stored tensors and the `quantization_config`, the tensors that are quantized."""


FORMS = {
    "fp8": Form("FP8", _fp8),
    "fbgemm_fp8": Form("FP8", _fp8),
    "mxfp8": Form("MXFP8", _fp8),
    "mxfp4": Form("MXFP4", _mxfp4),
    "compressed-tensors": Form("compressed-tensors", _compressed),
    "metal": Form("Metal integers", _metal),
}
"""By their `quant_method`."""


def check_form(name: str, scheme: dict) -> None:
    """Refuses a `quantization_config` whose weights cannot be restored."""
    method, sparsity = scheme.get("quant_method"), scheme.get("sparsity_config")
    if not isinstance(method, str) or method not in FORMS:
        cause = f"by {method!r:.60}" if method else "in a form that its config.json does not name"
    elif scheme.get("transform_config"):
        cause = "with rotated weights"
    elif isinstance(sparsity, dict) and sparsity.get("format", "dense") != "dense":
        cause = "and stored sparse"
    elif method == "metal" and scheme.get("bits", 4) not in (2, 4, 8):
        cause = f"to {scheme['bits']!r:.20} bits"
    else:
        return
    raise InputError(
        f"model {name} is quantized already, {cause}, which cannot be read. Give the model that it was made "
        f"from, or one whose `quant_method` is among {', '.join(FORMS)}"
    )


def mtp_root(name: str, config: dict) -> str | None:
    """If a tensor belongs to a head for multi-token prediction, the path of that head."""
    if found := re.match(r"((?:\w+\.)*?mtp(?:_\w+)?)\.", name):
        return found[1]
    text = text_part(config)
    blocks, heads = (
        text.get("num_hidden_layers"),
        text.get("num_nextn_predict_layers") or text.get("num_mtp_layers"),
    )
    found = re.match(r"((?:model\.|language_model\.)*layers\.(\d+))\.", name)
    return found[1] if found and blocks and heads and 0 <= int(found[2]) - blocks < heads else None
