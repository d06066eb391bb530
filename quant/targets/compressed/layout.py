"""The layers and tensors of a compressed-tensors export, under the names that the original checkpoint gives them."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from quant.errors import UnsupportedError
from quant.models.blocks import block_heads
from quant.models.kv_cache import SCALES, quantized_caches
from quant.models.modules import QuantizedExperts, QuantizedLinear, quantized_modules, stored_in, unquantized
from quant.models.mtp import MtpHeads, mtp_heads
from quant.stored import StoredWeight
from quant.targets.compressed import served
from quant.targets.compressed.schemes import ServedLayer, ServedModel
from quant.targets.safetensors_file import Shapes, safetensors_bytes


class Piece(NamedTuple):
    """A layer of the checkpoint, and the rows of a stored weight that make it up."""

    layer: ServedLayer
    path: str
    """Its module in transformers, which may have renamed it or joined it to others."""
    stored: StoredWeight
    rows: Tensor


@dataclass
class CompressedLayout:
    model: ServedModel
    pieces: list[Piece]
    tensors: dict[str, Tensor]
    """The unquantized ones, each once, in the type that the model holds them in."""
    ignored: list[str]
    """The unquantized layers, under the checkpoint's names and under transformers'."""
    dtype: torch.dtype
    casts: set[str]
    """The `tensors` that are saved as `dtype`."""
    mtp: MtpHeads

    @classmethod
    def of(cls, model: Any, dtype: torch.dtype, held_dtype: torch.dtype | None = None) -> Self:
        """Raises `UnsupportedError` with the cause if the format cannot hold the model."""
        for path, attention in quantized_caches(model).items():
            if not hasattr(attention, "k_proj") and not hasattr(attention, "qkv_proj"):
                raise UnsupportedError(f"it has no place for the KV cache's scales in {path}")
        pieces = _grouped_alike(list(_pieces(model)))
        state = unquantized(model)
        tables = {f"{path}.weight" for path, one in model.named_modules() if isinstance(one, nn.Embedding)}
        first = {
            id(tensor): name
            for name in [*reversed(state), *sorted(tables)]
            if (tensor := state[name]) is not None
        }
        tensors = _renamed(model, {name: state[name].detach() for name in first.values()})
        plain = {name: tensor for name, tensor in state.items() if name not in tables and tensor.ndim > 1}
        matrices = {
            name.removesuffix(".weight"): tensor
            for name, tensor in _renamed(model, plain).items()
            if tensor.ndim == 2 and name.endswith(".weight")
        }
        layers = [ServedLayer(name, len(one), one.shape[1], None) for name, one in matrices.items()]
        linears = [
            path for path, one in model.named_modules(remove_duplicate=False) if isinstance(one, nn.Linear)
        ]
        # `place` never narrows a buffer, such as a router's bias.
        buffers = tuple({f".{name.rpartition('.')[2]}" for name, _ in model.named_buffers() if name in state})
        casts = {
            name
            for name, tensor in tensors.items()
            if (tensor.dtype in (model.dtype, held_dtype) and not name.endswith(buffers))
            or name.endswith(SCALES)
        }
        described = served_model(model, dtype, [*(piece.layer for piece in pieces), *layers])
        mtp = mtp_heads(model)
        ignored = list(dict.fromkeys([*matrices, *linears, *mtp.ignored()]))
        return cls(described, pieces, tensors, ignored, dtype, casts, mtp)

    def file_bytes(self) -> int:
        shapes: Shapes = {
            name: (self.dtype if name in self.casts else tensor.dtype, tuple(tensor.shape))
            for name, tensor in self.tensors.items()
        }
        for layer, *_ in self.pieces:
            assert layer.scheme
            own = served.shapes(layer.scheme, layer.rows, layer.columns, self.dtype)
            shapes |= {f"{layer.name}.{name}": shape for name, shape in own.items()}
        return safetensors_bytes(shapes | self.mtp.shapes(), {"format": "pt"})

    def state(self) -> dict[str, Tensor]:
        """All the tensors of the checkpoint, in host memory."""
        found = {
            name: tensor.to("cpu", self.dtype if name in self.casts else tensor.dtype)
            for name, tensor in self.tensors.items()
        }
        for layer, _, stored, rows in self.pieces:
            assert layer.scheme
            own = served.tensors(stored, layer.scheme, rows, self.dtype)
            found |= {f"{layer.name}.{name}": tensor for name, tensor in own.items()}
        return found | dict(self.mtp.tensors())


def served_model(model: Any, dtype: torch.dtype, layers: list[ServedLayer]) -> ServedModel:
    """What a runtime sees of a model with these layers."""
    first, *others = dict.fromkeys(block_heads(model.config))
    return ServedModel(
        architecture=type(model).__name__,
        dtype=str(dtype).removeprefix("torch."),
        pluggable_attention=model.is_backend_compatible() or model._can_set_attn_implementation(),
        encoder_decoder=model.config.is_encoder_decoder,
        stateful=any(name.endswith((".D", ".time_decay")) for name, _ in model.named_parameters()),
        heads=first.heads,
        kv_heads=first.kv_heads,
        head_size=first.head_size,
        other_heads=others,
        layers=layers,
        kv_cache=bool(quantized_caches(model)),
    )


def _renamed(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tensors as `save_pretrained` would write them, however the model was loaded."""
    model = copy.copy(model)
    model._weight_conversions = None
    return revert_weight_conversion(model, tensors)


def _pieces(model: Any) -> Iterator[Piece]:
    """Finds where each row goes by giving transformers the rows' numbers in place of the weights."""
    modules, numbered, starts = quantized_modules(model), {}, [0]
    for path, module in modules.items():
        weights = stored_in(module)
        if not all(map(served.scheme_of, weights)):
            scaled = any("column_scale" in name for name, _ in module.named_buffers())
            raise UnsupportedError(f"{path} has column scales" if scaled else f"{path} is not stored so")
        fused = isinstance(module, QuantizedExperts)
        if module.transposed if fused else not (isinstance(module, QuantizedLinear) and module.was_linear):
            raise UnsupportedError(f"{path} is not an nn.Linear")
        starts.append(starts[-1] + len(weights) * weights[0].rows)
        numbers = torch.arange(*starts[-2:], device="cpu")
        numbered[path if fused else f"{path}.weight"] = numbers.view(*[len(weights)] * fused, -1, 1)
    try:
        renamed = _renamed(model, numbered)
    except (RuntimeError, ValueError) as error:
        raise UnsupportedError(
            "transformers rearranges this architecture's weights as it loads them"
        ) from error
    paths, firsts = list(modules), torch.tensor(starts, device="cpu")
    for name, numbers in sorted(renamed.items(), key=lambda item: int(item[1].min())):
        place = int(torch.searchsorted(firsts, numbers.min(), right=True)) - 1
        weights, rows = stored_in(modules[paths[place]]), numbers.flatten() - starts[place]
        index = int(rows[0]) // weights[0].rows
        stored, rows = weights[index], rows - index * weights[0].rows
        if numbers.shape[1:] != (1,) or not name.endswith(".weight") or rows.max() >= stored.rows:
            raise UnsupportedError(
                f"this architecture's checkpoints keep {name} in one tensor with other layers"
            )
        layer = ServedLayer(name.removesuffix(".weight"), len(rows), stored.columns, served.scheme_of(stored))
        yield Piece(layer, paths[place], stored, rows)


def _grouped_alike(pieces: list[Piece]) -> list[Piece]:
    """A row that is exactly one group wide is declared as a group, like the rows of the wider layers."""
    sizes = {piece.layer.scheme.group_size for piece in pieces if piece.layer.scheme}
    for place, (layer, *_) in enumerate(pieces):
        assert layer.scheme
        if (size := layer.scheme.group_size) and layer.columns % size:
            raise UnsupportedError(
                f"groups of {size} do not divide the {layer.columns} inputs of {layer.name}"
            )
        if size is None and layer.columns in sizes:
            scheme = replace(layer.scheme, group_size=layer.columns)
            pieces[place] = pieces[place]._replace(layer=replace(layer, scheme=scheme))
    return pieces
