"""What a method is: a class that turns one matrix at a time into its stored form."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn

from quant.algorithms.gptq import HessianFactor
from quant.config import Kernel, LayerSelection, MethodConfig
from quant.config.catalog import ALL_BITS, method_info
from quant.methods.work import Step
from quant.models.layers import Layer, find_layers
from quant.stored import StoredWeight


@dataclass(frozen=True)
class Job:
    """One matrix to quantize."""

    layer: Layer
    weight: Tensor
    """[rows, columns] in float32 on the trial's device. It may be the model's own memory: never write to it."""
    bits: int
    hessian: Tensor | None = None
    """For calibrated methods, the mean of x·xᵀ over the layer's inputs: [columns, columns] in float32."""
    factor: HessianFactor | None = None
    """The Hessian's factor, which all the layers and trials that share the Hessian share too."""


@dataclass(frozen=True)
class Sharing:
    """Where a trial shares its rounded tensors with others, and which it has used."""

    folder: Path
    budget_bytes: float
    key: str
    """Names the model, the calibration data, the machine and the method's version."""
    files: dict[Layer, Path] = field(default_factory=dict)
    """The file that holds each layer as it was last rounded, unless the disk had no room."""
    seconds: dict[Path, float] = field(default_factory=dict)
    """What other trials spent on each file. It is 0 for the trial's own."""


class Method(ABC):
    """One is made for each trial. `prepare` is called once, then `quantize` for each layer.

    The first four class attributes describe a plug-in. Built-in methods are described in `quant.config.catalog`,
    which a plan reads without importing torch.
    """

    version: ClassVar[str] = "1"
    supported_bits: ClassVar[Sequence[int]] = ALL_BITS
    settings: ClassVar[Sequence[str]] = ()
    """The fields of `MethodConfig` that it reads, besides `bits` and `options`."""
    calibrated: ClassVar[bool] = False
    """Whether `Job.hessian` is needed."""
    transform_steps: ClassVar[Sequence[Step]] = ()
    allocate_steps: ClassVar[Sequence[Step]] = ()
    refine_steps: ClassVar[Sequence[Step]] = ()
    """Its own steps, which `quant.runtime.pipeline` puts among those that all methods share."""

    def __init__(
        self,
        config: MethodConfig,
        device: torch.device,
        dtype: torch.dtype,
        seed: int = 0,
        kernel: Kernel = "auto",
    ) -> None:
        self.config, self.device, self.seed, self.kernel = config, device, seed, kernel
        self.compute_dtype = dtype
        """The type that the model will compute in. `prepare` may change it, and the row says so."""
        self.export_dtype = dtype
        """The type of a server's export. For a model that was widened to float32, it is the checkpoint's."""
        self.group_size = config.group_size
        """The `group_size` column. `prepare` may choose one."""
        self.widths: dict[str, int] = {}
        """The `Job.bits` of each layer by name, where `target_bits` has chosen them."""
        self.types: dict[str, str] = {}
        """The `format_name` of each layer by name, for a method with types. A row that is made again gives them."""
        self.notes: list[str] = []
        """Whole sentences for the row, where it did something other than what was asked."""
        self.shared_seconds = 0.0
        """Its share of the time of a fit that another trial made for it."""
        self.sharing: Sharing | None = None
        """It is given to a built-in method, whose key for a rounded tensor is known to be complete."""

    @property
    def scale_dtype(self) -> str:
        """The type in which a server holds its scales. It serves a float32 checkpoint in bfloat16."""
        return "float16" if self.export_dtype == torch.float16 else "bfloat16"

    def bits_of(self, layer: Layer) -> int:
        """The layer's `Job.bits`."""
        return self.widths.get(layer.name) or self.config.bits or 0

    def select(self, model: nn.Module, selection: LayerSelection) -> list[Layer]:
        """The layers that it quantizes."""
        return find_layers(model, selection)

    def finish(self, model: nn.Module) -> nn.Module:
        """Makes any further change to the copy of the model in which its weights have been put."""
        return model

    def file_bytes(self, weights: Mapping[Layer, StoredWeight]) -> int | None:
        """The size of its export, if it has a file format of its own."""
        return None

    def prepare(self, layers: Sequence[Layer]) -> None:  # noqa: B027
        """Looks over all the layers first. Raises `UnsupportedError`, naming those that it cannot do."""

    def survey(self, layers: Sequence[Layer], weight_of: Callable[[Layer], Tensor]) -> None:  # noqa: B027
        """Looks over all the weights, after any transforms, before the first is quantized."""

    def fitted_weights(
        self, layers: Sequence[Layer], weight_of: Callable[[Layer], Tensor], siblings: Sequence["Method"] = ()
    ) -> Iterator[tuple[Layer, Tensor]]:
        """For an uncalibrated trial, each layer with its weight, just before it is quantized.

        A method that fits many layers at once, or fits its `siblings` along with this trial, does so here.
        """
        return ((layer, weight_of(layer)) for layer in layers)

    @abstractmethod
    def quantize(self, job: Job) -> StoredWeight:
        """The stored form of one matrix, on the same device."""

    def quantize_together(self, jobs: Sequence[Job]) -> list[StoredWeight]:
        """Those of a batch of one tensor's experts, or of a single layer."""
        return [self.quantize(job) for job in jobs]


def method_class(config: MethodConfig, implementation: str | None = None) -> type[Method]:
    """The class behind a method's name, or behind `module:Class` on a node that lacks the entry point."""
    return pkgutil.resolve_name(implementation or method_info(config.method).implementation)
