"""What a compressed-tensors checkpoint quantizes as it runs: activations, keys and values."""

import re
from collections.abc import Collection
from itertools import chain
from typing import Any

import torch
from compressed_tensors.modeling import initialize_hooked_kv_cache
from compressed_tensors.quantization import QuantizationScheme, QuantizationStatus
from compressed_tensors.quantization.lifecycle.forward import forward_quantize
from compressed_tensors.quantization.lifecycle.initialize import is_cached_attention_module
from torch import Tensor, nn

from quant.errors import InputError, UnsupportedError

_OTHER_TOWERS = re.compile(r"vision|visual|audio")
_DOWN = ("down_proj", "w2")


class _Rounding(nn.Module):
    """Rounds a layer's inputs or outputs with the library's own code."""

    quantization_status = QuantizationStatus.FROZEN

    def __init__(self, side: str, arguments: Any, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.side, self.arguments = side, arguments
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.reshape(1, -1, x.shape[-1])  # the library counts on a batch dimension
        return forward_quantize(self, tokens, self.side, self.arguments).to(x.dtype).view(x.shape)


class Activations:
    """Collects the checkpoint's schemes and scales by its own names, and finds them by the model's."""

    def __init__(self, cache: Any, dtype: torch.dtype) -> None:
        self._cache, self._dtype = cache, dtype
        self._layers: dict[str, tuple[Any, dict[str, Tensor]]] = {}
        self._attention: dict[str, dict[str, Tensor]] = {}
        self._used: set[str] = set()

    def add(self, name: str, scheme: Any, tensors: dict[str, Tensor]) -> None:
        """Takes one of the checkpoint's modules."""
        if "q_scale" in tensors or ("k_scale" in tensors and self._cache is None):
            raise UnsupportedError(
                "the checkpoint quantizes attention itself, which cannot be simulated here"
            )
        if "k_scale" in tensors:
            # The library returns keys and values in the type of their scales, and attention takes only one type.
            self._attention[name] = {
                key: part.to(self._dtype) if key.endswith("_scale") else part for key, part in tensors.items()
            }
        elif scheme is not None and (scheme.input_activations or scheme.output_activations):
            self._layers[name] = scheme, tensors

    @staticmethod
    def sources(path: str, names: Collection[str], expert: int | None = None) -> list[str]:
        """The checkpoint's modules that a module, or a fused tensor of experts, was made from."""
        if path in names:
            return [path]
        if not (found := re.search(r"\.(\d+)\.(.*)", path)):
            pattern = rf"\.{re.escape(path.rpartition('.')[2])}$"
        elif ".experts." in path:
            down = "|".join(_DOWN)
            part = f"({down})" if path.endswith(_DOWN) else rf"(?!{down})\w+"
            number = r"\d+" if expert is None else expert
            pattern = rf"\.{found[1]}\.(\w+\.)?experts\.{number}\.{part}$"
        else:
            pattern = rf"\.{found[1]}\.{re.escape(found[2])}$"
        tower = bool(_OTHER_TOWERS.search(path))
        matches = filter(re.compile(pattern).search, names)
        return [name for name in matches if bool(_OTHER_TOWERS.search(name)) == tower]

    def around(self, path: str, expert: int | None) -> tuple[nn.Module | None, nn.Module | None]:
        """What quantizes a layer's inputs, and what quantizes its outputs."""
        if not (names := self.sources(path, self._layers, expert)):
            return None, None
        self._used.update(names)
        scheme, tensors = self._layers[names[0]]  # projections that are fused read the same inputs
        sides = {"input": scheme.input_activations, "output": scheme.output_activations}
        for side, arguments in sides.items():
            if arguments and not arguments.dynamic and f"{side}_scale" not in tensors:
                raise InputError(f"the checkpoint lacks {names[0]}.{side}_scale")
        before, after = (_Rounding(side, each, tensors) if each else None for side, each in sides.items())
        return before, after

    def quantize_cache(self, model: Any) -> None:
        """Makes attention read quantized keys and values. It is called once every layer has been replaced."""
        if left := [name for name in self._layers.keys() - self._used if not _OTHER_TOWERS.search(name)]:
            raise UnsupportedError(f"the activations of {min(left)} cannot be quantized here")
        if self._cache is None:
            return
        modules = {
            path: module
            for path, module in model.named_modules()
            if is_cached_attention_module(module) and not _OTHER_TOWERS.search(path)
        }
        if not modules:
            raise UnsupportedError("the keys and values of this architecture cannot be quantized here")
        for path, module in modules.items():
            names = self.sources(path, self._attention)
            if not names and not self._cache.dynamic:
                raise InputError(f"the checkpoint lacks {path}.k_scale")
            device = next(chain(module.parameters(), module.buffers())).device
            for name, tensor in (self._attention[names[0]] if names else {}).items():
                module.register_buffer(name, tensor.to(device))
            module.quantization_scheme = QuantizationScheme(targets=[path], input_activations=self._cache)
            module.quantization_status = QuantizationStatus.FROZEN
            initialize_hooked_kv_cache(model, module)

    def notes(self) -> list[str]:
        """Says what is quantized besides the weights."""
        inputs = {_type(s.input_activations) for s, _ in self._layers.values() if s.input_activations}
        parts = [f"its activations to {' and '.join(sorted(inputs))}"] if inputs else []
        parts += [f"its KV cache to {_type(self._cache)}"] if self._cache else []
        return [f"The checkpoint also quantizes {' and '.join(parts)}, and is scored so."] if parts else []


def _type(arguments: Any) -> str:
    return f"{'int' if arguments.type == 'int' else 'fp'}{arguments.num_bits}"
