"""The layers and tensors of a compressed-tensors export, under the names that the original checkpoint gives them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from quant.errors import UnsupportedError
from quant.models.blocks import block_heads
from quant.models.kv_cache import SCALES, quantized_caches
from quant.models.layers import Layer, all_layers
from quant.models.modules import QuantizedExperts, QuantizedLinear, quantized_modules, stored_in, unquantized
from quant.models.mtp import MtpHeads, mtp_heads
from quant.stored import StoredWeight
from quant.targets.compressed import served, stacked
from quant.targets.compressed.names import aliases, renamed
from quant.targets.compressed.schemes import ServedLayer, ServedModel
from quant.targets.safetensors_file import Shapes, safetensors_bytes


class LayerError(UnsupportedError):
    """The format has no place for the module at `path`, however it is quantized."""

    def __init__(self, cause: str, path: str) -> None:
        super().__init__(cause)
        self.path = path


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
    """The unquantized layers, under every name that a runtime may know them by."""
    dtype: torch.dtype
    casts: set[str]
    """The `tensors` that are saved as `dtype`."""
    mtp: MtpHeads
    interleaved: bool
    """Whether its experts' tensors have the names and the layout that vLLM asks of GPT-OSS."""

    @classmethod
    def of(cls, model: Any, dtype: torch.dtype, held_dtype: torch.dtype | None = None) -> Self:
        """Raises `UnsupportedError` with the cause if the format cannot hold the model."""
        for path, attention in quantized_caches(model).items():
            if not hasattr(attention, "k_proj") and not hasattr(attention, "qkv_proj"):
                raise UnsupportedError(f"it has no place for the KV cache's scales in {path}")
        pieces = _grouped_alike(list(_pieces(model)))
        state = stacked.with_split_stacks(model, unquantized(model))
        tables = {f"{path}.weight" for path, one in model.named_modules() if isinstance(one, nn.Embedding)}
        first = {
            id(tensor): name
            for name in [*reversed(state), *sorted(tables)]
            if (tensor := state[name]) is not None
        }
        tensors = renamed(model, {name: state[name].detach() for name in first.values()})
        plain = {name: tensor for name, tensor in state.items() if name not in tables and tensor.ndim > 1}
        matrices = {
            name.removesuffix(".weight"): tensor
            for name, tensor in renamed(model, plain).items()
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
        stacks = list(_stacked_layers(model))
        described = served_model(model, dtype, [*(piece.layer for piece in pieces), *layers, *stacks])
        ignored = aliases(model, [*matrices, *linears, *(stacked.pattern(one.name) for one in stacks)])
        ignored += (mtp := mtp_heads(model)).ignored()
        return cls(described, pieces, tensors, ignored, dtype, casts, mtp, stacked.is_interleaved(model))

    def file_bytes(self) -> int:
        shapes: Shapes = {
            name: (self.dtype if name in self.casts else tensor.dtype, tuple(tensor.shape))
            for name, tensor in self.tensors.items()
        }
        for layer, *_ in self.pieces:
            assert layer.scheme
            own = served.shapes(layer.scheme, layer.rows, layer.columns, self.dtype)
            for part, (kind, shape) in own.items():
                name, turned = self._place(layer, part)
                shapes[name] = kind, shape[::-1] if turned else shape
        return safetensors_bytes(shapes | self.mtp.shapes(), {"format": "pt"})

    def state(self) -> dict[str, Tensor]:
        """All the tensors of the checkpoint, in host memory."""
        found = {
            name: tensor.to("cpu", self.dtype if name in self.casts else tensor.dtype).contiguous()
            for name, tensor in self.tensors.items()
        }
        for layer, _, stored, rows in self.pieces:
            assert layer.scheme
            for part, tensor in served.tensors(stored, layer.scheme, rows, self.dtype).items():
                name, turned = self._place(layer, part)
                found[name] = tensor.T.contiguous() if turned else tensor
        return found | dict(self.mtp.tensors())

    def _place(self, layer: ServedLayer, part: str) -> tuple[str, bool]:
        """The name of one of a layer's tensors, and whether it is transposed."""
        if not (self.interleaved and layer.stacked and layer.scheme):
            return f"{layer.name}.{part}", False
        packed = layer.scheme.container.endswith("pack-quantized")
        return stacked.interleaved_name(layer.name, part), stacked.is_turned(part, packed)


def served_model(model: Any, dtype: torch.dtype, layers: list[ServedLayer]) -> ServedModel:
    """What a runtime sees of a model with these layers."""
    first, *others = dict.fromkeys(block_heads(model.config))
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    scales_queries = rope.get("llama_4_scaling_beta") and not hasattr(config, "llama_4_scaling")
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
        shares_cache=bool(getattr(config, "num_kv_shared_layers", 0)),
        plain_heads=not others and hasattr(config, "num_key_value_heads"),
        scales_queries_past=rope.get("original_max_position_embeddings") if scales_queries else None,
        layers=layers,
        kv_cache=bool(quantized_caches(model)),
    )


def _stacks(model: Any, paths: Iterable[str]) -> set[str]:
    """Those of these parameters whose experts the original checkpoint keeps in one tensor too."""
    found = {path for path in paths if path.endswith(stacked.STACKS)}
    sample = renamed(model, {min(found): torch.empty(2, 2, 1)}) if found else {}
    return found if any(one.ndim == 3 for one in sample.values()) else set()


def _pieces(model: Any) -> Iterator[Piece]:
    """Finds where each row goes by giving transformers the rows' numbers in place of the weights."""
    modules, numbered, starts = quantized_modules(model), {}, [0]
    stacks = _stacks(model, modules)
    for path, module in modules.items():
        weights = stored_in(module)
        if not all(map(served.scheme_of, weights)):
            scaled = any("column_scale" in name for name, _ in module.named_buffers())
            raise UnsupportedError(f"{path} has column scales" if scaled else f"{path} is not stored so")
        starts.append(starts[-1] + len(weights) * weights[0].rows)
        numbers = torch.arange(*starts[-2:], device="cpu").view(len(weights), -1, 1)
        if not isinstance(module, QuantizedExperts):
            if not (isinstance(module, QuantizedLinear) and module.was_linear):
                raise LayerError(f"{path} is not an nn.Linear", path)
            numbered[f"{path}.weight"] = numbers[0]
        elif path in stacks:
            numbered |= stacked.split(model, path, numbers)
        elif module.transposed:
            raise LayerError(f"{path} is not an nn.Linear", path)
        else:
            numbered[path] = numbers
    try:
        places = renamed(model, numbered)
    except (RuntimeError, ValueError) as error:
        raise UnsupportedError(
            "transformers rearranges this architecture's weights as it loads them"
        ) from error
    paths, firsts = list(modules), torch.tensor(starts, device="cpu")
    for name, numbers in sorted(places.items(), key=lambda item: int(item[1].min())):
        place = int(torch.searchsorted(firsts, numbers.min(), right=True)) - 1
        path = paths[place]
        weights, rows = stored_in(modules[path]), numbers.flatten() - starts[place]
        index = int(rows[0]) // weights[0].rows
        stored, rows = weights[index], rows - index * weights[0].rows
        if numbers.shape[1:] != (1,) or not name.endswith(".weight") or rows.max() >= stored.rows:
            raise LayerError(
                f"this architecture's checkpoints keep {name} in one tensor with other layers", path
            )
        scheme = served.scheme_of(stored)
        layer = ServedLayer(name.removesuffix(".weight"), len(rows), stored.columns, scheme, path in stacks)
        yield Piece(layer, path, stored, rows)


def stacked_experts(model: Any) -> list[Layer]:
    """The first expert of each unquantized stack."""
    firsts = {one.path: one for one in all_layers(model) if one.expert == 0}
    return [firsts[path] for path in sorted(_stacks(model, firsts))]


def _stacked_layers(model: Any) -> Iterator[ServedLayer]:
    parts: dict[str, Tensor] = {}
    for one in stacked_experts(model):
        parts |= stacked.split(model, one.path, torch.empty(1, one.rows, one.columns, device="meta"))
    for name, matrix in renamed(model, parts).items():
        yield ServedLayer(name.removesuffix(".weight"), len(matrix), matrix.shape[1], None, stacked=True)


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
