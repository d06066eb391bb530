"""Makes a quantized copy of a model without changing or duplicating the original's weights."""

import copy
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from quant.models.kv_cache import SCALES, quantize_cache
from quant.models.layers import Layer
from quant.models.modules import QuantizedEmbedding, QuantizedExperts, QuantizedLinear
from quant.models.ties import untie
from quant.stored import StoredWeight

_ADJUSTED = "_adjusted_matrices"


def shallow_copy(model: nn.Module) -> nn.Module:
    """Copies the modules but shares their memory. Moving, casting or editing the copy leaves the original alone."""
    memo: dict[int, object] = {
        id(p): nn.Parameter(p.detach(), requires_grad=False) for p in model.parameters()
    }
    memo |= {id(buffer): buffer.detach() for buffer in model.buffers()}
    return copy.deepcopy(model, memo)


def install(model: nn.Module, weights: Mapping[Layer, StoredWeight]) -> None:
    """Replaces layers by their stored weights. The experts of one tensor must be given together and in order."""
    for path, entries in groupby(weights.items(), key=lambda entry: entry[0].path):
        layers, stored = zip(*entries, strict=True)
        layer = layers[0]
        for target in (path, *layer.aliases):
            parent, _, name = target.rpartition(".")
            owner = model.get_submodule(parent)
            old = getattr(owner, name)
            like: Tensor = old if isinstance(old, Tensor) else getattr(old, "like", None)  # type: ignore[assignment]
            like = old.weight if like is None else like
            new: nn.Module
            if layer.kind == "experts":
                new = QuantizedExperts(stored, like, layer.transposed)
                if hasattr(config := getattr(owner, "config", None), "_experts_implementation"):
                    config._experts_implementation = "eager"  # type: ignore[union-attr]
                delattr(owner, name)
            elif isinstance(old, nn.Embedding | QuantizedEmbedding):
                new = QuantizedEmbedding(stored[0], like, getattr(old, "embed_scale", None))
            else:
                was_linear = getattr(old, "was_linear", type(old) is nn.Linear)
                new = QuantizedLinear(stored[0], old.bias, like, layer.transposed, was_linear)
            setattr(owner, name, new)


def adjust(model: Any, tensors: Mapping[str, Tensor]) -> None:
    """Gives a shallow copy's parameters these values. Attention that is given scales for its cache quantizes it.

    A head or embeddings with new values are no longer tied.
    """
    for name, tensor in tensors.items():
        path, _, slot = name.rpartition(".")
        owner = model.get_submodule(path)
        if slot not in SCALES:
            setattr(owner, slot, nn.Parameter(tensor.to(owner.get_parameter(slot)), requires_grad=False))
            if tensor.ndim > 1:
                vars(owner).setdefault(_ADJUSTED, {})[slot] = tensor.numel()
                if owner in (model.get_input_embeddings(), model.get_output_embeddings()):
                    untie(model.config)
            continue
        if slot not in owner._buffers:
            quantize_cache(owner)
        setattr(owner, slot, tensor)


def adjusted_weights(*parts: nn.Module) -> int:
    """How many weights these parts of a copy have in matrices that `adjust` made, and that are not the original's."""
    return sum(sum(vars(module).get(_ADJUSTED, {}).values()) for part in parts for module in part.modules())


def place(
    model: nn.Module,
    device: torch.device | str,
    dtype: torch.dtype,
    source: torch.dtype,
    except_for: Iterable[nn.Module] = (),
) -> nn.Module:
    """Moves a shallow copy to a device, and casts to `dtype` the parameters that have the type `source`.

    Buffers are never narrowed: rotary frequencies in bfloat16 would make a different model. The parameters that
    a model holds in float32 beside narrower ones keep their type too, and so does whatever a stored weight holds.
    """
    skipped = {inner for module in except_for for inner in module.modules()}
    stored = [weight for weight in stored_weights(model) if weight not in skipped]
    skipped |= {inner for weight in stored for inner in weight.modules()}
    moved: dict[Tensor, Tensor] = {}  # so that tied tensors stay tied
    for module in (module for module in model.modules() if module not in skipped):
        for slots in (module._parameters, module._buffers):
            for name, tensor in slots.items():
                if tensor is not None and tensor not in moved:
                    moved[tensor] = _placed(tensor, device, dtype, source)
                slots[name] = None if tensor is None else moved[tensor]  # type: ignore[assignment]
        if isinstance(module, QuantizedLinear | QuantizedEmbedding | QuantizedExperts):
            module.like = module.like.to(dtype)
    for weight in stored:
        weight.to(device)
    if hasattr(model, "get_input_embeddings") and hasattr(model, "config"):
        model.config.dtype = dtype  # type: ignore[union-attr]
    return model


def _placed(tensor: Tensor, device: torch.device | str, dtype: torch.dtype, source: torch.dtype) -> Tensor:
    parameter = isinstance(tensor, nn.Parameter)
    cast = tensor.dtype == source and (parameter or dtype == torch.float32)
    moved = tensor.detach().to(device).to(dtype if cast else tensor.dtype)
    return nn.Parameter(moved, requires_grad=False) if parameter else moved


def stored_weights(model: nn.Module) -> Iterable[StoredWeight]:
    """Yields each stored weight of a model once, without any that another one holds inside it."""
    found = [module for module in model.modules() if isinstance(module, StoredWeight)]
    inner = {child for weight in found for child in weight.children()}
    return (weight for weight in found if weight not in inner)
