"""What a model's exports would weigh, worked out from its shapes without loading any weights."""

from fnmatch import fnmatchcase
from typing import Any

import torch

from quant.config import LayerSelection, MethodConfig
from quant.config.model import ResolvedModel
from quant.config.trial import default_dtype
from quant.errors import UnsupportedError
from quant.methods.contract import method_class
from quant.models.layers import all_layers, find_layers
from quant.models.loading import load_skeleton, load_weights
from quant.models.sources import fetch_model
from quant.models.swap import install, shallow_copy
from quant.models.whole import export_dtype, with_towers
from quant.runtime.shipping import unquantized_note
from quant.targets.container import Shipment
from quant.targets.gguf.template import use_template
from quant.targets.menu import Entry


class Skeleton:
    """A model on the meta device. It is downloaded, since its checkpoint's type sets that of its exports."""

    def __init__(self, model: ResolvedModel, device: str) -> None:
        self.model: Any = load_skeleton(model, fetch_model(model))
        # The towers that it leaves out, which its exports hold, are found there.
        vars(self.model)["name_or_path"] = str(fetch_model(model))
        self.selection = LayerSelection()
        self.notes: list[str] = []
        """Sentences on the layers that `selection` leaves unquantized, and why."""
        try:
            self.layers = find_layers(self.model)
            """The layers that a method quantizes under `selection`."""
        except UnsupportedError:
            own_code = {layer.path for layer in all_layers(self.model) if layer.kind == "other"}
            self._skip(own_code, "Their own code cannot take a quantized weight")
        self.parameters = sum(weight.numel() for weight in self.model.parameters())
        self._dtype = export_dtype(model, getattr(torch, model.dtype or default_dtype(model, device)))
        use_template(self.model, model, lambda: load_weights(model, fetch_model(model), self._dtype)[0])

    def leave(self, patterns: set[str], cause: str) -> bool:
        """Leaves the layers that match unquantized, unless those are all or none. Says whether it did."""
        matches = {any(fnmatchcase(layer.path, each) for each in patterns) for layer in self.layers}
        if len(matches) == 2:
            self._skip(patterns, cause)
        return len(matches) == 2

    def _skip(self, patterns: set[str], cause: str) -> None:
        self.selection = LayerSelection(skip=(*self.selection.skip, *sorted(patterns)))
        self.layers = find_layers(self.model, self.selection)
        self.notes.append(f"{unquantized_note(self.model, sorted(patterns))} {cause}.")

    def smallest_bytes(self, entry: Entry) -> int:
        """The least `target_mb` that the entry's method can meet, in bytes."""
        method = self._method(entry)
        return method.smallest_bytes(method.select(self.model, self.selection))

    def blank(self, entry: Entry) -> Shipment:
        """The model in the formats of an entry with one width, which a container sizes as it does a worker's."""
        method = self._method(entry)
        layers = method.select(self.model, self.selection)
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
