"""What a model's exports would weigh, worked out from its shapes without loading any weights."""

from functools import cached_property
from typing import NamedTuple

import torch

from quant.config import LayerSelection, MethodConfig
from quant.config.model import ResolvedModel
from quant.config.trial import default_dtype
from quant.errors import UnsupportedError
from quant.methods.codebook import CodebookMethod
from quant.methods.contract import method_class
from quant.methods.gguf import Gguf
from quant.models.layers import Layer, find_layers
from quant.models.loading import load_skeleton, stored_dtype
from quant.models.sources import fetch_model
from quant.models.swap import install, shallow_copy
from quant.models.whole import with_towers
from quant.targets.compressed.layout import CompressedLayout
from quant.targets.compressed.runtimes import verdict
from quant.targets.gguf.description import description_of


class Export(NamedTuple):
    """A compressed-tensors export of one width, as its row would describe it."""

    file_bytes: int
    runs_on: list[str]
    notes: list[str]
    """These say why a runtime is missing."""
    bits_per_weight: float
    """As `target_bits` counts them."""


class Skeleton:
    """A model on the meta device. It is downloaded, since its checkpoint's type sets that of its exports."""

    def __init__(self, model: ResolvedModel, device: str) -> None:
        self._model = load_skeleton(model, fetch_model(model))
        source = model.base or model
        stored = stored_dtype(fetch_model(source)) or getattr(torch, source.config_dtype or "float32")
        held = getattr(torch, model.dtype or default_dtype(model, device))
        self._export_dtype = stored if held == torch.float32 else held
        self.parameters = sum(weight.numel() for weight in self._model.parameters())

    @cached_property
    def layers(self) -> list[Layer]:
        """The layers that a method quantizes by default."""
        return find_layers(self._model, LayerSelection())

    def gguf_mix(self, name: str, pure: bool = False) -> tuple[int, tuple[str, ...]]:
        """The bytes of the file of one of llama.cpp's mixes, and the type of each of its matrices."""
        description = description_of(self._model)
        types, _ = description.mix(name, pure)
        return description.size(types), tuple(types.values())

    def smallest_gguf_bytes(self) -> int:
        """The least `target_mb` that can be met, in bytes."""
        method = Gguf(MethodConfig(method="gguf", type="Q8_0"), torch.device("cpu"), torch.float32)
        return method.smallest_bytes(method.select(self._model, LayerSelection()))

    def compressed(self, config: MethodConfig) -> Export:
        """Describes the export of a method with one width."""
        method = method_class(config)(config, torch.device("cpu"), torch.float32)
        assert isinstance(method, CodebookMethod) and config.bits
        method.export_dtype = self._export_dtype
        try:
            method.prepare(self.layers)
            method.survey(self.layers, lambda layer: torch.ones(1, 1))
            formats = {layer: method.formats(layer, config.bits)[0] for layer in self.layers}
            model = shallow_copy(self._model)
            install(model, {layer: method.blank(layer, format) for layer, format in formats.items()})
            layout = CompressedLayout.of(with_towers(model), self._export_dtype, self._export_dtype)
        except UnsupportedError as cause:
            return Export(0, [], [f"It has no compressed-tensors export, because {cause}."], 0.0)
        stored = sum(layer.rows * format.row_bytes(layer.columns) for layer, format in formats.items())
        count = sum(layer.rows * layer.columns for layer in self.layers)
        return Export(layout.file_bytes(), *verdict(layout.model), 8 * stored / count)
