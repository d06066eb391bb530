"""Takes a stored weight apart into a description and tensors, and puts it together again."""

import dataclasses
from collections.abc import Iterator

from torch import Tensor

from quant.config import Kernel
from quant.config.functions import parts as function_parts
from quant.errors import InputError
from quant.formats.activations import WithRoundedInputs, unwrapped
from quant.formats.base import CodedWeight, Format
from quant.formats.curved import CurvedFormat
from quant.formats.floats import FLOAT_FORMATS, FloatFormat, FloatWeight
from quant.formats.gguf import GGUF_FORMATS, GgufFormat
from quant.formats.kernels.operands import operands
from quant.formats.packed import PackedFormat, PackedWeight
from quant.formats.torchao import AoWeight, Fp8Weight, Int4Weight, Int8Weight, Nf4Weight
from quant.formats.uniform import UniformFormat
from quant.stored import DenseWeight, StoredWeight
from quant.targets.packed.manifest import DescribedWeight

_TORCHAO: dict[str, type[AoWeight]] = {
    cls.kernel: cls for cls in (Int4Weight, Int8Weight, Fp8Weight, Nf4Weight)
}
_OF_THE_FORMAT = ("scale_dtype", "global_scale")


def describe_weight(stored: StoredWeight) -> DescribedWeight:
    """What `put_together` needs beside the parts."""
    weight = unwrapped(stored)
    fields = {name: getattr(weight, name) for name in ("rows", "columns", "bits", "function")}
    fields["group_size"] = getattr(weight, "group_size", None) or weight.columns
    fields["activations"] = stored.number if isinstance(stored, WithRoundedInputs) else None
    if isinstance(weight, CodedWeight) and not isinstance(format := weight.format, GgufFormat):
        if type(weight) in (PackedWeight, FloatWeight):
            fields |= {name: getattr(format, name, None) for name in _OF_THE_FORMAT}
        if type(format) not in (UniformFormat, CurvedFormat, *FLOAT_FORMATS.values()):
            fields["format"] = type(format).__qualname__, dataclasses.asdict(format)
    return DescribedWeight(storage=_storage(weight), **fields)


def _storage(weight: StoredWeight) -> str | None:
    if type(weight) is PackedWeight:
        return "packed"
    if type(weight) is FloatWeight:
        return weight.format.number
    if isinstance(weight, AoWeight):
        return weight.kernel
    if isinstance(weight, CodedWeight):
        return weight.format.name if isinstance(weight.format, GgufFormat) else "coded"
    return "dense" if type(weight) is DenseWeight else None


def parts_of(stored: StoredWeight) -> dict[str, Tensor]:
    if isinstance(stored, WithRoundedInputs):  # fused layers share their scale, and a file cannot
        own = {name: part.clone() for name, part in stored.named_buffers(recurse=False)}
        return parts_of(stored.weight) | own
    return stored.portable() if isinstance(stored, AoWeight) else dict(stored.named_buffers())


def put_together(saved: DescribedWeight, parts: dict[str, Tensor], kernel: Kernel = "auto") -> StoredWeight:
    """The stored weight that was saved so, on the device of its parts. A plug-in must be imported already."""
    if saved.activations:
        scale = parts.pop("input_scale", None)
        inner = put_together(saved.model_copy(update={"activations": None}), parts, kernel)
        return WithRoundedInputs(inner, saved.activations, scale)
    if saved.format:
        formats, (name, fields) = {cls.__qualname__: cls for cls in _subclasses(Format)}, saved.format
        return formats[name](**fields).stored(saved.columns, parts)
    if saved.storage == "dense":
        return DenseWeight(parts["matrix"])
    if saved.storage in GGUF_FORMATS:
        return GGUF_FORMATS[saved.storage].stored(saved.columns, parts)
    own = {name: value for name in _OF_THE_FORMAT if (value := getattr(saved, name))}
    if saved.storage in FLOAT_FORMATS:
        return _float_weight(saved, FLOAT_FORMATS[saved.storage](**own), parts)
    if saved.storage != "packed":
        cls = _TORCHAO[str(saved.storage)]
        return cls.from_portable(saved.rows, saved.columns, saved.bits, saved.group_size, **parts)
    if saved.function is None:
        format: PackedFormat = UniformFormat(saved.bits, saved.group_size, has_offset="zero" in parts, **own)
    else:
        function_parts(saved.function)
        format = CurvedFormat(saved.bits, saved.group_size, function=saved.function)
    weight = PackedWeight(format, saved.columns, parts, kernel)
    operands(weight, weight.codes.device)
    return weight


def _float_weight(saved: DescribedWeight, format: FloatFormat, parts: dict[str, Tensor]) -> StoredWeight:
    widths = {
        "codes": saved.columns * format.bits // 8,
        "scale": saved.columns // (format.group_size or saved.columns),
    }
    for name, width in widths.items():
        if parts[name].shape != (saved.rows, width):
            raise InputError(
                f"a weight's {name} should be {(saved.rows, width)}, not {tuple(parts[name].shape)}"
            )
    return format.stored(saved.columns, parts)


def _subclasses(cls: type[Format]) -> Iterator[type[Format]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
