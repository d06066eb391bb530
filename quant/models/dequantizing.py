"""Restores the weights of a model that is published in a quantized form.

transformers' own dequantizers are left out. They give each worker a copy of its own, refuse a last block of FP8 that
is not full, and misread experts in compressed-tensors.
"""

import contextlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from quant.config import disk
from quant.config.hardware import writable_cache
from quant.config.trial import digest
from quant.errors import InputError
from quant.extras import require_extra
from quant.models import files
from quant.models.checkpoint import read_config, restored_dtype
from quant.models.tensors import FORMS, Plain, plain_tensors, stored_tensors
from quant.progress import advance

_VERSION = 1  # of what the cache holds
_SHARD_BYTES = 10**9
_IN_USE_S = 24 * 3600
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_INDEX = "model.safetensors.index.json"
_NEEDED = ("*.py", "generation_config.json")


def read_tensors(folder: Path, wanted: Plain) -> Iterator[tuple[str, Tensor]]:
    """Yields some of a checkpoint's `plain_tensors`, one at a time. Unquantized ones are mapped from their files."""
    config, places = read_config(folder), stored_tensors(folder)
    decode, dtype = _decoder(folder, files.quantization_of(config)), getattr(torch, restored_dtype(config))
    with contextlib.ExitStack() as stack:
        opened = cache(lambda path: stack.enter_context(safe_open(path, "pt")))
        for name, plain in wanted.items():
            parts = {role: opened(places[part].file).get_tensor(part) for role, part in plain.parts.items()}
            if plain.dtype:
                yield name, parts["weight"]
                continue
            try:
                tensor = decode(name, parts, torch.empty(plain.shape, dtype=dtype, device="cpu"))
            except (RuntimeError, KeyError, IndexError, TypeError, ValueError) as error:
                cause = " ".join(str(error).split())[:300]
                raise InputError(f"cannot restore {name} of the checkpoint {folder}: {cause}") from error
            yield name, tensor


def _decoder(folder: Path, scheme: dict) -> Callable[[str, dict[str, Tensor], Tensor], Tensor]:
    """A function that fills an empty tensor from its name and its stored parts."""
    if (method := scheme.get("quant_method")) == "compressed-tensors":
        require_extra("compressed-tensors", f"reading {folder}")
        from quant.models.decompression import read_schemes

        return partial(_compressed, read_schemes(folder))
    return partial({"mxfp4": _mxfp4, "metal": _metal}.get(str(method), _fp8), scheme)


def _fp8(scheme: dict, name: str, parts: dict[str, Tensor], out: Tensor) -> Tensor:
    codes, scale = parts["weight"], parts["scale"]
    scale = scale.reshape(*scale.shape, *[1] * (codes.ndim - scale.ndim)).expand(*codes.shape[:-2], -1, -1)
    stacks = (
        each.reshape(-1, *each.shape[-2:]) for each in (codes, scale, out)
    )  # of experts, or of one matrix
    for one, scales, matrix in zip(*stacks, strict=True):
        numbers = _fp4(one) if one.shape != matrix.shape else one.float()
        matrix.copy_(numbers.mul_(_spread(_scales(scales), matrix.shape, scheme.get("weight_block_size"))))
    return out


def _mxfp4(scheme: dict, name: str, parts: dict[str, Tensor], out: Tensor) -> Tensor:
    for codes, scales, matrix in zip(parts["weight"], parts["scale"], out, strict=True):
        matrix.copy_(_fp4(codes).mul_(_scales(scales)[..., None]).flatten(1).T)
    return out


def _metal(scheme: dict, name: str, parts: dict[str, Tensor], out: Tensor) -> Tensor:
    bits = scheme.get("bits", 4)
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device="cpu")
    codes = ((parts["weight"].view(torch.int32)[..., None] >> shifts) & (2**bits - 1)).flatten(1)
    scale, offset = (_spread(parts[role].float(), out.shape) for role in ("scale", "offset"))
    return out.copy_(codes * scale + offset)


def _compressed(config: Any, name: str, parts: dict[str, Tensor], out: Tensor) -> Tensor:
    from quant.models.decompression import decompressed, module_scheme

    scheme = module_scheme(config, name.removesuffix(".weight"), quantized=True)
    if scheme is None or scheme.weights is None:
        raise ValueError("its config.json does not say how it is quantized")
    return out.copy_(decompressed(parts, scheme, config.format))


def _fp4(pairs: Tensor) -> Tensor:
    """Each byte holds two numbers, with the first in its low bits."""
    levels = torch.tensor([*_E2M1, *(-level for level in _E2M1)], device="cpu")
    table = torch.stack([levels.repeat(16), levels.repeat_interleave(16)], dim=1)
    return table[pairs.view(torch.uint8).int()].flatten(-2)


def _scales(stored: Tensor) -> Tensor:
    """A byte is the exponent of a power of two."""
    return (stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored).float()


def _spread(scales: Tensor, shape: torch.Size, block: list[int] | None = None) -> Tensor:
    """From a scale for each block to one for each weight. Only blocks of the declared size may end short."""
    for axis, (count, size) in enumerate(zip(scales.shape, shape, strict=True)):
        declared = block[axis] if block and -(-size // block[axis]) == count else None
        if size % count and not declared:
            raise ValueError(f"{count} scales do not divide its {size} {('rows', 'columns')[axis]}")
        if count > 1:
            scales = scales.repeat_interleave(declared or size // count, dim=axis).narrow(axis, 0, size)
    return scales


def restoring_note(folder: Path) -> str | None:
    """What the rows of a model must say if it is quantized."""
    if not (scheme := files.quantization_of(config := read_config(folder))):
        return None
    return (
        f"Its checkpoint is quantized already ({FORMS[scheme['quant_method']].title}). The original here is its "
        f"weights restored to {restored_dtype(config)}, with unrounded activations, so the scores leave out "
        "the harm of that quantization."
    )


def plain_checkpoint(folder: Path) -> Path:
    """The folder itself, or for a quantized checkpoint its restored copy, which a node makes once and maps."""
    if not files.quantization_of(read_config(folder)):
        return folder
    beside = {name: path for name, path in files.side_files(folder).items() if files.matches(name, _NEEDED)}
    sources = [
        path.resolve() for path in (folder / files.CONFIG, *beside.values(), *files.weight_files(folder))
    ]
    about = [(str(p), (s := p.stat()).st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for p in sources]
    copy = writable_cache("restored") / digest([_VERSION, about])
    with disk.locked(copy):
        if not _is_whole(copy):
            _restore(folder, beside, copy)
        with contextlib.suppress(OSError):  # it is another user's
            os.utime(copy)
    return copy


def _is_whole(copy: Path) -> bool:
    try:
        return bool(read_config(copy) and stored_tensors(copy))
    except InputError:
        return False


def _restore(folder: Path, beside: Mapping[str, Path], copy: Path) -> None:
    config, tensors = read_config(folder), plain_tensors(folder)
    if not tensors:
        raise InputError(f"the quantized checkpoint {folder} holds no safetensors files")
    dtype = restored_dtype(config)
    size = getattr(torch, dtype).itemsize * sum(math.prod(each.shape) for each in tensors.values())
    for part in (config, files.text_part(config)):
        for key in (*files.QUANTIZATION_KEYS, "transformers_weights"):
            part.pop(key, None)
    shutil.rmtree(copy, ignore_errors=True)
    try:
        if not disk.make_room(copy.parent, size, 0, _IN_USE_S):
            raise OSError("the disk is too full")
        with disk.drafted(copy) as draft:
            draft.mkdir()
            for name, path in beside.items():
                shutil.copyfile(path, draft / name)
            (draft / files.CONFIG).write_text(json.dumps(config), encoding="utf-8")
            places = _write_shards(read_tensors(folder, tensors), len(tensors), draft)
            (draft / _INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}), encoding="utf-8")
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"cannot restore the weights of {folder}, which take {size / 1e9:,.1f} GB in {copy.parent}: {error}. "
            "QUANTSWEEP_CACHE can name another folder"
        ) from error


def _write_shards(tensors: Iterator[tuple[str, Tensor]], count: int, folder: Path) -> dict[str, str]:
    """Holds one shard in memory at a time. Returns the file of each tensor."""
    places: dict[str, str] = {}
    shard: dict[str, Tensor] = {}
    for done, (name, tensor) in enumerate(tensors, 1):
        shard[name] = tensor
        if done == count or sum(each.nbytes for each in shard.values()) >= _SHARD_BYTES:
            file = f"model-{done:06}.safetensors"
            save_file(shard, folder / file, {"format": "pt"})
            places |= dict.fromkeys(shard, file)
            shard.clear()
            advance(done, count)
    return places
