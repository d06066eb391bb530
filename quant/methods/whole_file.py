"""What the methods share that give every matrix of a runtime's file a type, the embeddings and the head included."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from quant.algorithms.allocation import Option, allocate
from quant.algorithms.shrinkage import factor_for
from quant.config import LayerSelection
from quant.errors import UnsupportedError
from quant.formats.base import Format
from quant.methods.codebook import CodebookMethod
from quant.methods.contract import Job
from quant.methods.steps.folding import even_inputs
from quant.methods.steps.harms import harms
from quant.methods.work import Step, Work
from quant.models.layers import Layer, find_layers
from quant.stored import SIMULATED, DenseWeight, StoredWeight, narrowed
from quant.targets.base import WHOLE_FILE_SETTINGS

HALF = "F16"
_MOST_WASTE = 0.02


class Candidate(NamedTuple):
    """One type that a layer can have."""

    format: Format | None
    """It has the type's `name`. None is `HALF`, the matrix in float16."""
    size: int
    """The bytes that the layer then takes in the file."""


def weigh_lookups(method: "WholeFileMethod", work: Work) -> None:
    """Finds what an error in each column of the embeddings costs a token that looks it up."""
    method.lookup_cost = work.calibration.embedding_sensitivity(work.original, method.seed)


def fill_file(method: "WholeFileMethod", work: Work) -> None:
    """Under `target_mb`, gives each tensor the type that lowers the expected KL most for its bytes.

    A file holds the experts of one parameter as one tensor, so they get one type.
    """
    if method.types:
        return
    totals: dict[str, dict[str, Option]] = defaultdict(dict)
    tables = harms(method, work)
    for layer, table in tables.items():
        for name, (format, size) in method.candidates(layer).items():
            before = totals[method.tensor_of(layer)].get(name, Option(0, 0.0))
            harm = table[format] * work.corrections.get(layer, 1.0) if format else 0.0
            totals[method.tensor_of(layer)][name] = Option(before.size + size, before.harm + harm)
    options: dict[str, list[Option]] = {}
    names: dict[str, list[str]] = {}
    for path, by_name in totals.items():
        ranked = sorted((*option, name) for name, option in by_name.items())
        useful = [each for n, each in enumerate(ranked) if all(each[1] < other[1] for other in ranked[:n])]
        options[path] = [Option(size, harm) for size, harm, _ in useful]
        names[path] = [name for _, _, name in useful]
    room = method.budget - method.smallest_bytes(work.layers) + sum(each[0].size for each in options.values())
    while True:  # a header that spells out offsets grows with the tensors
        chosen = allocate(options, room)
        types = {
            layer: names[method.tensor_of(layer)][chosen[method.tensor_of(layer)]] for layer in work.layers
        }
        if (excess := method.size(types) - method.budget) <= 0 or not any(chosen.values()):
            break
        room = sum(options[path][n].size for path, n in chosen.items()) - excess
    method.types = {layer.name: name for layer, name in types.items()}
    work.expected = {
        layer: tables[layer][format] for layer in work.layers if (format := method.chosen_format(layer))
    }
    if (waste := 1 - method.size(types) / method.budget) > _MOST_WASTE:
        method.notes.append(
            f"The file leaves {waste:.1%} of its budget, since no tensor has a better type that fits."
        )


class WholeFileMethod(CodebookMethod):
    """A subclass supplies `candidates`, and gets `target_mb`. Without that, its `prepare` fills in `types`.

    A tied head is one tensor, fitted for both of its uses.
    """

    supported_bits = ()
    settings = tuple(sorted(WHOLE_FILE_SETTINGS))
    calibrated = fits_weighted = rounds_by_gptq = True
    transform_steps: ClassVar[Sequence[Step]] = (even_inputs,)
    allocate_steps: ClassVar[Sequence[Step]] = (weigh_lookups, fill_file)
    lookup_cost: Tensor | None = None

    @abstractmethod
    def candidates(self, layer: Layer) -> Mapping[str, Candidate]:
        """The types that the layer can have by name, from the smallest up."""

    def tensor_of(self, layer: Layer) -> str:
        """A name that is equal for the layers that must have one type."""
        return layer.path

    def size(self, types: Mapping[Layer, str]) -> int:
        """The file's bytes when its layers have these types. A subclass adds whatever else the file holds."""
        return sum(self.candidates(layer)[name].size for layer, name in types.items())

    @property
    def budget(self) -> int:
        return round((self.config.target_mb or 0) * 1e6)

    def smallest_bytes(self, layers: Sequence[Layer]) -> int:
        """The least `target_mb` that can be met, in bytes."""
        return self.size({layer: next(iter(self.candidates(layer))) for layer in layers})

    def file_bytes(self, weights: Mapping[Layer, StoredWeight]) -> int:
        return self.size({layer: str(stored.format_name) for layer, stored in weights.items()})

    def select(self, model: nn.Module, selection: LayerSelection) -> list[Layer]:
        return find_layers(model, selection, with_ends=True)

    def prepare(self, layers: Sequence[Layer]) -> None:
        if not self.types and (smallest := self.smallest_bytes(layers)) > self.budget:
            raise UnsupportedError(
                f"target_mb is {self.config.target_mb:g}, but this model's smallest "
                f"{self.config.method.upper()} file takes {-(-smallest // 1000) / 1000} MB"
            )

    def possible_formats(self, layer: Layer) -> list[Format]:
        return [format for format, _ in self.candidates(layer).values() if format]

    def chosen_format(self, layer: Layer) -> Format | None:
        return self.candidates(layer)[self.types[layer.name]].format

    def formats(self, layer: Layer, bits: int) -> Sequence[Format]:
        return [chosen] if (chosen := self.chosen_format(layer)) else []

    def stacks(self, layer: Layer) -> bool:
        return True

    def quantize(self, job: Job) -> StoredWeight:
        if self.chosen_format(job.layer):
            return super().quantize(job)
        stored = DenseWeight(narrowed(job.weight, torch.float16))
        stored.kernel = SIMULATED
        return stored

    def completed(self, job: Job) -> Job:
        """Adds lookups to the embeddings' Hessian, since an error in a row harms every token that looks it up."""
        if not job.layer.looked_up or self.lookup_cost is None:
            return job
        hessian: Tensor = self.lookup_cost.diag()
        held_out = None
        if job.layer.kind != "embedding" and job.hessian is not None:
            hessian += job.hessian
            held_out = job.factor.held_out if job.factor else None
        if held_out is not None:  # noise with the lookups' variances adds them to these inputs too
            signs = torch.randint(2, held_out.shape, generator=torch.Generator().manual_seed(0), device="cpu")
            held_out = held_out + (2 * signs - 1).to(held_out) * (self.lookup_cost / len(held_out)).sqrt()
        return replace(job, hessian=hessian, factor=factor_for(hessian, held_out, self.config.damping))
