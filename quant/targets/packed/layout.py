"""The tensors of a packed export."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from quant.formats.activations import WithRoundedInputs, unwrapped
from quant.formats.torchao import AoWeight
from quant.models.modules import QuantizedExperts, quantized_modules, stored_in, unquantized
from quant.stored import StoredWeight
from quant.targets.safetensors_file import Shapes, safetensors_bytes


class PackedLayout(NamedTuple):
    """Whatever a model holds under several names is saved under the first."""

    weights: dict[str, StoredWeight]
    keys: dict[str, list[str]]
    """For each quantized module, the key of its weight or those of its experts."""
    tensors: dict[str, Tensor]
    """The unquantized ones."""
    ties: dict[str, str]

    @classmethod
    def of(cls, model: nn.Module) -> "PackedLayout":
        layout = cls({}, {}, {}, {})
        first: dict[int, str] = {}
        for path, layer in quantized_modules(model).items():
            for index, weight in enumerate(stored_in(layer)):
                key = first.setdefault(
                    id(weight), f"{path}.{index}" if isinstance(layer, QuantizedExperts) else path
                )
                layout.weights[key] = weight
                layout.keys.setdefault(path, []).append(key)
        for name, tensor in unquantized(model).items():
            if first.setdefault(id(tensor), name) == name:
                layout.tensors[name] = tensor.detach()
            else:
                layout.ties[name] = first[id(tensor)]
        return layout

    def narrow_dtype(self) -> torch.dtype | None:
        """A 16-bit type that holds all the unquantized tensors exactly, as it does if they came from such a file."""
        floating = [tensor for tensor in self.tensors.values() if tensor.is_floating_point()]
        exact = (
            dtype
            for dtype in (torch.bfloat16, torch.float16)
            if all(torch.equal(tensor.to(dtype).to(tensor.dtype), tensor) for tensor in floating)
        )
        return next(exact, None)

    def file_bytes(self, dtype: torch.dtype, held_dtype: torch.dtype) -> int:
        """For a model that computes in `dtype`. If it is streamed, some of its parameters are still `held_dtype`."""
        narrow = self.narrow_dtype() if dtype == torch.float32 else None
        shapes: Shapes = {}
        for name, tensor in self.tensors.items():
            own = dtype if tensor.dtype == held_dtype and not name.endswith("_scale") else tensor.dtype
            shapes[name] = narrow if narrow and tensor.is_floating_point() else own, tuple(tensor.shape)
        for key, stored in self.weights.items():
            weight = unwrapped(stored)
            parts = weight.portable_shapes() if isinstance(weight, AoWeight) else _shapes(weight)
            if isinstance(stored, WithRoundedInputs):
                parts |= _shapes(stored, recurse=False)
            shapes |= {f"{key}:{name}": part for name, part in parts.items()}
        return safetensors_bytes(shapes)


def _shapes(module: nn.Module, recurse: bool = True) -> Shapes:
    return {name: (part.dtype, tuple(part.shape)) for name, part in module.named_buffers(recurse=recurse)}
