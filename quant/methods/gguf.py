"""The `gguf` method quantizes to llama.cpp's types and mixes, with scales and codes from the shared algorithms."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import ClassVar

import torch
from torch import Tensor, nn

from quant.algorithms.shrinkage import factor_for
from quant.config import LayerSelection
from quant.config.gguf_types import GRID_MIXES, GRID_TYPES
from quant.errors import InputError, UnsupportedError
from quant.formats.base import CodedWeight
from quant.formats.gguf import GGUF_FORMATS
from quant.methods.contract import Job
from quant.methods.steps.folding import even_inputs
from quant.methods.whole_file import HALF, Candidate, WholeFileMethod
from quant.methods.work import Step, Work
from quant.models.layers import Layer, find_layers
from quant.stored import StoredWeight
from quant.targets.gguf.cache import quantize_cache
from quant.targets.gguf.description import TEMPLATE, description_of, padded
from quant.targets.gguf.memory import cache_types
from quant.targets.gguf.mixes import fall_back

_GRID_BITS = 3.8  # above this, the types whose codes are vectors gain too little to be worth weighing


class Gguf(WholeFileMethod):
    """A `type` names one of llama-quantize's mixes, and `target_mb` makes a mix of its own."""

    def _check_template(self, work: Work) -> None:
        self.notes += self._description.notes
        if template := getattr(work.original.model, TEMPLATE, None):
            self.notes.append(template.check_predictions(work.original.copy))

    def _fold(self, work: Work) -> None:
        """A template may hold a norm in a form that we cannot write."""
        notes = [*self.notes]
        even_inputs(self, work)
        if lost := work.adjustments.keys() - {tensor.parameter for tensor in self._description.tensors}:
            work.transforms.clear()
            work.adjustments.clear()
            self.notes[:] = [
                *notes,
                f"No scales were folded, since {min(lost)} was not found in the template.",
            ]

    def _weigh_tables(self, work: Work) -> None:
        self._table_costs = {
            layer: work.calibration.embedding_sensitivity(work.original, self.seed, layer.path)
            for layer in work.layers
            if layer.kind == "embedding" and not layer.looked_up
        }

    transform_steps: ClassVar[Sequence[Step]] = (_check_template, _fold)
    allocate_steps: ClassVar[Sequence[Step]] = (_weigh_tables, *WholeFileMethod.allocate_steps)
    _table_costs: Mapping[Layer, Tensor] = {}
    """As `lookup_cost`, for any further embeddings."""
    _takes_grids = False

    def select(self, model: nn.Module, selection: LayerSelection) -> list[Layer]:
        try:
            self._description = description = description_of(model)
        except InputError as error:
            if hasattr(model, TEMPLATE):  # it is the user's file that is wrong
                raise
            raise UnsupportedError(str(error)) from None
        if self.config.kv_cache != "none" and not cache_types(description):
            raise UnsupportedError(
                "llama.cpp quantizes a KV cache only where 32 divides the size of its heads"
            )
        found = {
            layer: parameter
            for layer in [*_further_tables(model, selection), *super().select(model, selection)]
            for path in (layer.path, *layer.aliases)
            if (parameter := path if layer.kind == "experts" else f"{path}.weight") in description.matrices
        }
        # A tensor that joins several parameters is quantized whole, or not at all.
        leaders = description.leaders
        incomplete = {leaders[name] for name in leaders.keys() - found.values()}
        self._parameters = {layer: name for layer, name in found.items() if leaders[name] not in incomplete}
        if not self._parameters:
            raise UnsupportedError("none of the selected layers is one that a GGUF file can quantize")
        self._takes_grids = self.config.type in GRID_MIXES or self._is_tight(list(self._parameters))
        return list(self._parameters)

    def _is_tight(self, layers: Sequence[Layer]) -> bool:
        """Whether `target_mb` leaves under `_GRID_BITS` for each weight that could have a type of `GRID_TYPES`."""
        if self.config.target_mb is None:
            return False
        wide = {layer for layer in layers if layer.columns % 256 == 0}
        types = {layer: fall_back("Q2_K", layer.columns) for layer in layers}
        spare_bits = _GRID_BITS - GGUF_FORMATS["Q2_K"].row_bytes(256) / 32
        room = sum(layer.rows * layer.columns for layer in wide) * spare_bits / 8
        return bool(wide) and self.budget < self.size(types) + room

    def tensor_of(self, layer: Layer) -> str:
        return self._description.leaders[self._parameters[layer]].name

    def prepare(self, layers: Sequence[Layer]) -> None:
        if self.config.type is None:
            super().prepare(layers)
            return
        types, fallbacks = self._description.mix(self.config.type, self.config.pure)
        self.types = {layer.name: types[self._parameters[layer]] for layer in layers}
        fallen = Counter(
            fallbacks[name] for name in dict.fromkeys(self._parameters.values()) if name in fallbacks
        )
        if fallen:
            kinds = ", ".join(
                f"{count} from {wanted} to {used}" for (wanted, used), count in fallen.most_common()
            )
            self.notes.append(
                f"Tensors whose width a type's blocks do not divide fell back as in llama.cpp: {kinds}."
            )

    def candidates(self, layer: Layer) -> dict[str, Candidate]:
        """A layer that is part of a tensor, or is in several, gets its share of their padded bytes."""
        tensors = self._description.matrices[self._parameters[layer]]
        weights = layer.rows * layer.columns
        fitting = [name for name, format in GGUF_FORMATS.items() if layer.columns % format.block == 0]
        fitting = [name for name in fitting if self._takes_grids or name not in GRID_TYPES]
        names = [*sorted(fitting, key=tensors[0].nbytes), HALF]

        def share(name: str) -> int:
            whole = sum(padded(tensor.nbytes(name)) for tensor in tensors)
            return -(-whole * weights // sum(math.prod(tensor.shape) for tensor in tensors))

        return {name: Candidate(GGUF_FORMATS.get(name), share(name)) for name in names}

    def size(self, types: Mapping[Layer, str]) -> int:
        return self._description.size({self._parameters[layer]: name for layer, name in types.items()})

    def completed(self, job: Job) -> Job:
        if (cost := self._table_costs.get(job.layer)) is None:
            return super().completed(job)
        return replace(
            job, hessian=(hessian := cost.diag()), factor=factor_for(hessian, None, self.config.damping)
        )

    def finish(self, model: nn.Module) -> nn.Module:
        if self.config.kv_cache != "none":
            quantize_cache(model, self.config.kv_cache)
        return model

    def stacks(self, layer: Layer) -> bool:
        return self._description.leaders[self._parameters[layer]].columns is None

    def quantize(self, job: Job) -> StoredWeight:
        """A block is made of columns that are neighbours in the file."""
        if (order := self._column_order(job.layer)) is None:
            return super().quantize(job)
        return self._placed(job.layer, super().quantize(_reordered(job, order)))

    def _column_order(self, layer: Layer) -> Tensor | None:
        columns = self._description.leaders[self._parameters[layer]].columns
        in_blocks = columns is not None and self.types[layer.name] != HALF
        return torch.tensor(columns, device=self.device) if in_blocks else None

    def _placed(self, layer: Layer, stored: StoredWeight) -> StoredWeight:
        """Tells a weight whose columns are in the file's order where they belong."""
        if isinstance(stored, CodedWeight) and (order := self._column_order(layer)) is not None:
            stored.column_places = order.argsort().int()
        return stored


def _further_tables(model: nn.Module, selection: LayerSelection) -> list[Layer]:
    """Embeddings beside the model's own. Gemma 4 has one with a row for each token in each block."""
    paths = [
        path
        for path, module in model.named_modules()
        if isinstance(module, nn.Embedding)
        and f"{path}.weight" in description_of(model).matrices
        and module is not model.get_input_embeddings()  # type: ignore[operator]
        and any(fnmatchcase(path, pattern) for pattern in selection.include or ["*"])
        and not any(fnmatchcase(path, pattern) for pattern in selection.skip)
    ]
    return find_layers(model, LayerSelection(include=tuple(paths))) if paths else []


def _reordered(job: Job, order: Tensor) -> Job:
    """The job with its columns in this order. Nothing is factored again."""
    factor, hessian = job.factor, job.hessian
    if factor is not None:
        by_column = {name: getattr(factor, name) for name in ("cost", "held_out", "held_out_costs")}
        moved = {name: part[..., order] for name, part in by_column.items() if part is not None}
        factor = replace(factor, order=order.argsort()[factor.order], **moved)
    hessian = None if hessian is None else hessian[order][:, order]
    return replace(job, weight=job.weight[:, order], hessian=hessian, factor=factor)
