"""A checkpoint's multi-token prediction head, with which llama.cpp drafts tokens. transformers does not load it.

Its errors cost only speed, since the model checks every draft. So it is rounded plainly, alike in all files.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from quant.models.files import has_all_weights
from quant.models.tensors import Plain, plain_tensors
from quant.targets.gguf.architectures import Architecture
from quant.targets.gguf.tensors import PLUS_ONE, Carried, GgufTensor, block_of

_NORMS = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "shared_head_norm": "norm"}


def draft_tensor(name: str, shape: tuple[int, ...], values: Callable[[], np.ndarray]) -> Carried:
    """One of its matrices, from what gives it in float32. The experts are most of it, and get four bits."""
    type_name = "F16" if shape[-1] % 32 else "Q4_0" if len(shape) == 3 else "Q8_0"
    kind = gguf.GGMLQuantizationType[type_name]
    return Carried(name, shape, type_name, lambda: gguf.quants.quantize(values(), kind))


def draft_head(folder: Path, architecture: Architecture, tensors: Sequence[GgufTensor]) -> list[Carried]:
    """The head as one more block, which is built like a block with attention. It is empty without a whole head."""
    attending = [block_of(tensor.name) for tensor in tensors if ".attn_v." in tensor.name]
    if not (architecture.drafts and attending and has_all_weights(folder)):
        return []
    stored = plain_tensors(folder)
    held = {name.removeprefix("model."): name for name in stored if "mtp." in name}
    like, block, width = attending[0], f"blk.{architecture.blocks}", architecture.config["hidden_size"]
    wanted = [
        replace(
            tensor,
            name=tensor.name.replace(f"blk.{like}", block),
            parameter=f"mtp.layers.0.{tensor.parameter.partition(f'.{like}.')[2]}",
        )
        for tensor in tensors
        if block_of(tensor.name) == like
    ]
    wanted.append(GgufTensor(f"{block}.nextn.eh_proj.weight", "mtp.fc.weight", (width, 2 * width), True))
    wanted += [
        GgufTensor(f"{block}.nextn.{role}.weight", f"mtp.{name}.weight", (width,), False, change=PLUS_ONE)
        for role, name in _NORMS.items()
    ]
    found = []
    for tensor in wanted:
        if not (sources := _sources(tensor.parameter, architecture.experts, held)):
            return []
        values = partial(_values, folder, tensor, {name: stored[name] for name in sources})
        plain = Carried(tensor.name, tensor.shape, "F32", values)
        found.append(draft_tensor(tensor.name, tensor.shape, values) if tensor.quantized else plain)
    return found


def _sources(parameter: str, experts: int, held: Mapping[str, str]) -> list[str]:
    """The checkpoint's tensors whose rows make up a parameter. It may hold each expert apart."""
    owner, _, slot = parameter.rpartition(".")
    parts = ("gate_proj", "up_proj") if slot == "gate_up_proj" else (slot,)
    apart = [f"{owner}.{expert}.{part}.weight" for expert in range(experts) for part in parts]
    names = [parameter] if parameter in held else apart
    return [held[name] for name in names] if all(name in held for name in names) else []


def _values(folder: Path, tensor: GgufTensor, sources: Plain) -> np.ndarray:
    from quant.models.dequantizing import read_tensors
    from quant.targets.gguf.arranging import arranged

    return arranged(tensor, [value.float() for _, value in read_tensors(folder, sources)]).numpy()
