"""The `gguf` method quantizes to llama.cpp's types and mixes, with scales and codes from the shared algorithms."""

from collections import Counter
from collections.abc import Mapping, Sequence

from torch import nn

from quant.config import LayerSelection
from quant.errors import InputError, UnsupportedError
from quant.formats.gguf import GGUF_FORMATS
from quant.methods.whole_file import HALF, Candidate, WholeFileMethod
from quant.models.layers import Layer
from quant.targets.gguf.description import description_of, padded


class Gguf(WholeFileMethod):
    """A `type` names one of llama-quantize's mixes, and `target_mb` makes a mix of its own."""

    def select(self, model: nn.Module, selection: LayerSelection) -> list[Layer]:
        try:
            self._description = description = description_of(model)
        except InputError as error:
            raise UnsupportedError(str(error)) from None
        by_name = {tensor.parameter: tensor for tensor in description.tensors}
        layers = super().select(model, selection)
        names = {layer: (f"{path}.weight" for path in (layer.path, *layer.aliases)) for layer in layers}
        tensors = {
            layer: next(by_name[name] for name in own if name in by_name) for layer, own in names.items()
        }
        self._tensors = {layer: tensor for layer, tensor in tensors.items() if tensor.quantized}
        return list(self._tensors)

    def prepare(self, layers: Sequence[Layer]) -> None:
        if self.config.type is None:
            super().prepare(layers)
            return
        types, fallbacks = self._description.mix(self.config.type, self.config.pure)
        self.types = {layer.name: types[self._tensors[layer].parameter] for layer in layers}
        fallen = Counter(
            fallbacks[name] for layer in layers if (name := self._tensors[layer].parameter) in fallbacks
        )
        if fallen:
            kinds = ", ".join(
                f"{count} from {wanted} to {used}" for (wanted, used), count in fallen.most_common()
            )
            self.notes.append(
                f"Tensors whose width a type's blocks do not divide fell back as in llama.cpp: {kinds}."
            )

    def candidates(self, layer: Layer) -> dict[str, Candidate]:
        nbytes = self._tensors[layer].nbytes
        fitting = [name for name, format in GGUF_FORMATS.items() if layer.columns % format.block == 0]
        names = [*sorted(fitting, key=nbytes), HALF]
        return {name: Candidate(GGUF_FORMATS.get(name), padded(nbytes(name))) for name in names}

    def size(self, types: Mapping[Layer, str]) -> int:
        return self._description.size({self._tensors[layer].parameter: name for layer, name in types.items()})
