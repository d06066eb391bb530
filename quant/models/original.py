"""An unquantized model on a device of some size, and the copies that are made of it."""

import copy
import math
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from quant.models.footprint import Footprint
from quant.models.head import predates_ampere
from quant.models.layers import Layer
from quant.models.memory import held_bytes
from quant.models.modules import QuantizedLinear
from quant.models.streaming import find_blocks, is_streamed, stream
from quant.models.swap import adjust, adjusted_weights, install, place, shallow_copy, stored_weights
from quant.stored import DenseWeight, StoredWeight

_AMPLE_BYTES = 12e9  # for the largest batches that a GPU gains from


class Original:
    """A model's weights, uploaded once if they fit beside a quantized copy.

    Otherwise only what lies outside its blocks stays on the device, and its copies are streamed as need be.
    """

    def __init__(
        self,
        model: nn.Module,
        held_dtype: torch.dtype,
        dtype: torch.dtype,
        device: torch.device,
        device_bytes: float = math.inf,
    ) -> None:
        self.held_dtype, self.dtype, self.device = held_dtype, dtype, device
        self.footprint = sizes = Footprint.of(
            model, list(find_blocks(model)), device.type != "cpu", fused=not predates_ampere(device)
        )
        self.resident = sizes.stays(held_dtype.itemsize, dtype.itemsize, device_bytes)
        weights, working = sizes.outside + sizes.blocks, sizes.working_bytes(dtype.itemsize)
        left = device_bytes - (weights if self.resident else sizes.outside) * held_dtype.itemsize
        itemsizes = held_dtype.itemsize, dtype.itemsize
        ample = sizes.copy_bytes(*itemsizes) + sizes.outside + max(working, _AMPLE_BYTES)
        wanted = max(ample, sizes.trial_bytes(*itemsizes))
        self.trial_bytes = min(left, wanted) if self.resident and device.type != "cpu" else left
        """What a trial may use of the device, beside the weights that are held here."""
        self.spare_bytes = left - self.trial_bytes if left < math.inf else 0
        """What is left of the device for caches."""
        model = shallow_copy(model)
        self.model = place(model, device, held_dtype, held_dtype, () if self.resident else find_blocks(model))
        self._norms: dict[Layer, float] = {}
        self._adjustments: Mapping[str, Tensor] = {}
        self._working_bytes = working

    def adjusted(self, tensors: Mapping[str, Tensor]) -> "Original":
        """The same original, whose quantized copies also get these changed parameters and scales of the KV cache."""
        other = copy.copy(self)
        other._adjustments = tensors
        return other

    def working_on(self, layers: Sequence[Layer], waiting_tokens: int) -> "Original":
        """The same original, whose `stored_bytes` leave room to quantize these layers under so much calibration."""
        other, sizes, itemsize = copy.copy(self), self.footprint, self.dtype.itemsize
        largest = max((layer.rows * layer.columns for layer in layers), default=0)
        other._working_bytes = max(
            sizes.working_bytes(itemsize) + sizes.waiting_bytes(itemsize, waiting_tokens),
            sizes.table_bytes(largest),
        )
        return other

    def reserving(self, size: float) -> "Original":
        """The same original, whose copies leave so many more bytes of the device free."""
        other = copy.copy(self)
        other.trial_bytes -= size
        return other

    @property
    def plain_bytes(self) -> float:
        """What a copy without quantized weights takes of the device."""
        sizes, itemsizes = self.footprint, (self.held_dtype.itemsize, self.dtype.itemsize)
        if self.resident:
            return sizes.widened_bytes(*itemsizes)
        cast = self.dtype.itemsize * (self.dtype != self.held_dtype)
        return cast * sizes.outside + 2 * sizes.largest_block * self.dtype.itemsize

    @property
    def stored_bytes(self) -> float:
        """The quantized weights that can stay on the device while more are made."""
        return self.trial_bytes - self.plain_bytes - self._working_bytes

    def weight(self, layer: Layer) -> Tensor:
        """A layer's matrix in float32 on the device."""
        return layer.matrix(self.model).to(self.device).float().contiguous()

    def parameter(self, name: str) -> Tensor:
        """An unquantized parameter, as the quantized copies get it."""
        return self._adjustments[name] if name in self._adjustments else self.model.get_parameter(name)

    def squared_norm(self, layer: Layer, weight: Tensor) -> float:
        """That of `weight(layer)`, which is read from the device only the first time."""
        if layer not in self._norms:
            self._norms[layer] = torch.linalg.vector_norm(weight, dim=1).double().square().sum().item()
        return self._norms[layer]

    def copy(
        self, weights: Mapping[Layer, StoredWeight] | None = None, dtype: torch.dtype | None = None
    ) -> nn.Module:
        """A model with these weights in place of their layers. It is streamed if it does not fit the device.

        Without `weights` it serves for one pass beside other work, and so is streamed unless the original is resident.
        """
        dtype = dtype or self.dtype
        model = shallow_copy(self.model)
        adjust(model, {} if weights is None else self._adjustments)
        install(model, self._narrow_layers(dtype) if weights is None else weights)
        placed = partial(place, device=self.device, dtype=dtype, source=self.held_dtype)
        fits = self._free_bytes(model, dtype, streamed=False) >= self.footprint.running_bytes(dtype.itemsize)
        if fits and (self.resident or weights is not None):
            return placed(model)
        stream(model, placed)
        return placed(model, except_for=find_blocks(model))

    def alone(self) -> nn.Module:
        """An unquantized copy that has the device to itself, and so is streamed only if it does not fit even then."""
        return self.copy(None if self.device.type == "cpu" else {})

    def _narrow_layers(self, dtype: torch.dtype) -> dict[Layer, StoredWeight]:
        """On the CPU, the blocks' matrices are widened only as they are used, which saves a copy of the model."""
        if self.device.type != "cpu" or dtype.itemsize <= self.held_dtype.itemsize:
            return {}
        inside = {module for block in find_blocks(self.model) for module in block.modules()}
        return {
            Layer(path, path, "linear", *module.weight.shape): DenseWeight(module.weight.detach())
            for path, module in self.model.named_modules()
            if type(module) is nn.Linear and module in inside
        }

    def free_bytes(self, model: nn.Module) -> float:
        """What is left of the device beside one of the copies, and beside the caches when they are full."""
        return self._free_bytes(model, next(model.parameters()).dtype, is_streamed(model))

    def _free_bytes(self, model: nn.Module, dtype: torch.dtype, streamed: bool) -> float:
        if self.trial_bytes == math.inf:
            return math.inf
        cast = dtype.itemsize * (dtype != self.held_dtype)
        used = cast * self.footprint.outside + held_bytes(*stored_weights(model), on_host=not streamed)
        if isinstance(head := getattr(model, "get_output_embeddings", lambda: None)(), QuantizedLinear):
            used += head.in_features * head.out_features * dtype.itemsize  # scoring keeps it restored
        # The blocks' adjusted matrices are otherwise counted below.
        counted = () if self.resident and not streamed else find_blocks(model)
        used += (adjusted_weights(model) - adjusted_weights(*counted)) * dtype.itemsize
        if streamed:
            used += self.footprint.largest_block * (cast + self.held_dtype.itemsize)
        else:
            plain = sum(weight.numel() for block in find_blocks(model) for weight in block.parameters())
            used += plain * (cast if self.resident else dtype.itemsize)
        return self.trial_bytes - used
