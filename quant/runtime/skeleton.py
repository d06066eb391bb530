"""What a model's exports would weigh, worked out from its shapes without loading any weights."""

from typing import Any

import torch

from quant.config import LayerSelection, MethodConfig
from quant.config.model import ResolvedModel
from quant.config.trial import default_dtype
from quant.methods.contract import method_class
from quant.models.layers import find_layers
from quant.models.loading import load_skeleton, load_weights
from quant.models.sources import fetch_model
from quant.models.swap import install, shallow_copy
from quant.models.whole import export_dtype, with_towers
from quant.targets.container import Shipment
from quant.targets.gguf.template import use_template
from quant.targets.menu import Entry


class Skeleton:
    """A model on the meta device. It is downloaded, since its checkpoint's type sets that of its exports."""

    def __init__(self, model: ResolvedModel, device: str) -> None:
        self.model: Any = load_skeleton(model, fetch_model(model))
        self.layers = find_layers(self.model, LayerSelection())
        """The layers that a method quantizes by default."""
        self.parameters = sum(weight.numel() for weight in self.model.parameters())
        self._dtype = export_dtype(model, getattr(torch, model.dtype or default_dtype(model, device)))
        use_template(self.model, model, lambda: load_weights(model, fetch_model(model), self._dtype)[0])

    def smallest_bytes(self, entry: Entry) -> int:
        """The least `target_mb` that the entry's method can meet, in bytes."""
        method = self._method(entry)
        return method.smallest_bytes(method.select(self.model, LayerSelection()))

    def blank(self, entry: Entry) -> Shipment:
        """The model in the formats of an entry with one width, which a container sizes as it does a worker's."""
        method = self._method(entry)
        layers = method.select(self.model, LayerSelection())
        method.prepare(layers)
        method.survey(layers, lambda layer: torch.ones(1, 1))
        weights = {each: method.blank(each, method.formats(each, method.config.bits)[0]) for each in layers}
        install(model := shallow_copy(self.model), weights)
        return Shipment(with_towers(model), weights, method.config, self._dtype, self._dtype, self._dtype)

    def _method(self, entry: Entry) -> Any:
        config = MethodConfig(**entry)
        method = method_class(config)(config, torch.device("cpu"), torch.float32)
        method.export_dtype = self._dtype
        return method
