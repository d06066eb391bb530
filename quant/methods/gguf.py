"""The `gguf` method quantizes to llama.cpp's types and mixes, with scales and codes from the shared algorithms."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from quant.algorithms.allocation import Option, allocate
from quant.algorithms.calibration.shared import Calibration
from quant.algorithms.folding import Site, evening_scale, find_sites
from quant.algorithms.shrinkage import factor_for
from quant.config import LayerSelection
from quant.errors import InputError, UnsupportedError
from quant.formats.base import Format
from quant.formats.gguf import GGUF_FORMATS
from quant.methods.codebook import CodebookMethod
from quant.methods.contract import Job
from quant.models.layers import Layer, find_layers
from quant.models.original import Original
from quant.stored import SIMULATED, DenseWeight, StoredWeight, narrowed
from quant.targets.gguf.description import description_of, padded

HALF = "F16"
_MOST_WASTE = 0.02


class Gguf(CodebookMethod):
    """Every matrix of the file is quantized. A tied head is one tensor, fitted for both of its uses."""

    def select(self, model: nn.Module, selection: LayerSelection) -> list[Layer]:
        try:
            self._description = description = description_of(model)
        except InputError as error:
            raise UnsupportedError(str(error)) from None
        by_name = {tensor.parameter: tensor for tensor in description.tensors}
        layers = find_layers(model, selection, with_ends=True)
        names = {layer: (f"{path}.weight" for path in (layer.path, *layer.aliases)) for layer in layers}
        tensors = {
            layer: next(by_name[name] for name in own if name in by_name) for layer, own in names.items()
        }
        self._tensors = {layer: tensor for layer, tensor in tensors.items() if tensor.quantized}
        return list(self._tensors)

    def prepare(self, layers: Sequence[Layer]) -> None:
        self.config = self.config.model_copy(update={"weighted": True, "rounding": "gptq"})
        self._types: dict[Layer, str] = {}
        if self.config.type is None and self.types:
            self._types = {layer: self.types[layer.name] for layer in layers}
            return
        if self.config.type is None:
            if (smallest := self.smallest_bytes(layers)) > self._budget:
                raise UnsupportedError(
                    f"target_mb is {self.config.target_mb:g}, but this model's smallest GGUF file takes "
                    f"{-(-smallest // 1000) / 1000} MB"
                )
            return
        types, fallbacks = self._description.mix(self.config.type, self.config.pure)
        self._types = {layer: types[self._tensors[layer].parameter] for layer in layers}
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

    def smallest_bytes(self, layers: Sequence[Layer]) -> int:
        """The least `target_mb` that can be met, in bytes."""
        return self._size({layer: self._candidates(layer)[0] for layer in layers})

    def folded_scales(
        self, original: Original, layers: Sequence[Layer], calibration: Calibration
    ) -> dict[Site, Tensor]:
        if not self.config.fold_scales:
            return {}
        if not (
            sites := {site.layers[0]: site for site in find_sites(original, layers, calibration.batches)}
        ):
            self.notes.append("This model has nothing to fold scales into.")
            return {}
        self.notes.append(
            "Its weights hold folded scales, so a LoRA adapter of the original does not fit this file."
        )
        return {
            site: evening_scale(site, [original.weight(each) for each in site.layers], hessian, factor)
            for group, hessian, factor in calibration.hessians(original, layers, self.config.damping)
            for layer in group
            if (site := sites.get(layer))
        }

    def allocate(self, original: Original, layers: Sequence[Layer], calibration: Calibration) -> None:
        """Under `target_mb`, gives each tensor the type that lowers the expected KL most for its bytes."""
        self._lookup_cost = calibration.embedding_sensitivity(original, self.seed)
        if self._types:
            return
        options: dict[Layer, list[Option]] = {}
        names: dict[Layer, list[str]] = {}
        for layer, harms in self.harms(original, layers, calibration).items():
            candidates = self._candidates(layer)
            sizes = [padded(self._tensors[layer].nbytes(name)) for name in candidates]
            ranked = sorted(zip(sizes, [*harms.values(), 0.0], candidates, strict=True))
            useful = [
                each for n, each in enumerate(ranked) if all(each[1] < other[1] for other in ranked[:n])
            ]
            options[layer] = [Option(size, harm) for size, harm, _ in useful]
            names[layer] = [name for _, _, name in useful]
        fixed = self._size({layer: names[layer][0] for layer in layers}) - sum(
            o[0].size for o in options.values()
        )
        self._types = {layer: names[layer][n] for layer, n in allocate(options, self._budget - fixed).items()}
        if (waste := 1 - self._size(self._types) / self._budget) > _MOST_WASTE:
            self.notes.append(
                f"The file leaves {waste:.1%} of its budget, since no tensor has a better type that fits."
            )

    def formats(self, layer: Layer, bits: int) -> Sequence[Format]:
        return [GGUF_FORMATS[self._types[layer]]]

    def possible_formats(self, layer: Layer) -> list[Format]:
        return [GGUF_FORMATS[name] for name in self._candidates(layer)[:-1]]

    def chosen_format(self, layer: Layer) -> Format | None:
        return GGUF_FORMATS.get(self._types[layer])

    def quantize(self, job: Job) -> StoredWeight:
        if self._types[job.layer] != HALF:
            return super().quantize(job)
        stored = DenseWeight(narrowed(job.weight, torch.float16))
        stored.kernel = SIMULATED
        return stored

    def file_bytes(self, weights: Mapping[Layer, StoredWeight]) -> int:
        return self._size({layer: str(stored.format_name) for layer, stored in weights.items()})

    def completed(self, job: Job) -> Job:
        """Adds lookups to the embeddings' Hessian, since an error in a row harms every token that looks it up."""
        if not job.layer.looked_up:
            return job
        hessian: Tensor = self._lookup_cost.diag()
        held_out = None
        if job.layer.kind != "embedding" and job.hessian is not None:
            hessian += job.hessian
            held_out = job.factor.held_out if job.factor else None
        if held_out is not None:  # noise with the lookups' variances adds them to these inputs too
            signs = torch.randint(2, held_out.shape, generator=torch.Generator().manual_seed(0), device="cpu")
            held_out = held_out + (2 * signs - 1).to(held_out) * (self._lookup_cost / len(held_out)).sqrt()
        return replace(job, hessian=hessian, factor=factor_for(hessian, held_out, self.config.damping))

    @property
    def _budget(self) -> int:
        return round((self.config.target_mb or 0) * 1e6)

    def _candidates(self, layer: Layer) -> list[str]:
        """Returns the types that the layer's width allows, from the smallest up."""
        fitting = [name for name, format in GGUF_FORMATS.items() if layer.columns % format.block == 0]
        return [*sorted(fitting, key=self._tensors[layer].nbytes), HALF]

    def _size(self, types: Mapping[Layer, str]) -> int:
        return self._description.size({self._tensors[layer].parameter: name for layer, name in types.items()})
