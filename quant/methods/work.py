"""What the steps of a trial work on, and hand from one to the next."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from quant.algorithms.calibration.shared import Calibration
from quant.algorithms.gptq import HessianFactor
from quant.config.trial import digest
from quant.crew import in_crew
from quant.formats import kernels
from quant.formats.packed import PackedWeight
from quant.models.cached_tensors import fingerprint
from quant.models.layers import Layer
from quant.models.memory import held_bytes
from quant.models.original import Original
from quant.stored import StoredWeight


class Transform(Protocol):
    """A change to the layers' matrices that leaves the model's output as it is, such as folded scales."""

    def applied(self, layer: Layer, matrix: Tensor) -> Tensor:
        """The matrix that takes this one's place."""

    def tensors(self, layer: Layer) -> list[Tensor | None]:
        """All that decides what it does to this layer, each in a fixed place."""

    def undone(self, layer: Layer, matrix: Tensor) -> Tensor:
        """What a changed matrix amounts to without the change."""

    def statistics(
        self, layer: Layer, hessian: Tensor, factor: HessianFactor
    ) -> tuple[Tensor, HessianFactor]:
        """Those of the layer's changed inputs."""


def weights_name(
    about: object, errors: Mapping[Layer, Tensor | float], adjustments: Mapping[str, Tensor]
) -> str | None:
    """Names quantized weights for a crew, and is None outside one.

    The layers' errors tell their codes apart, so a worker whose weights came out otherwise shares nothing about them.
    """
    if not in_crew():
        return None
    others = {name: fingerprint(part) for name, part in adjustments.items()}
    return digest([about, {layer.name: float(error) for layer, error in errors.items()}, others])


@dataclass
class Rounded:
    """What the steps have made so far. It refers to no model, and so can be kept for a later trial."""

    transforms: list[Transform] = field(default_factory=list)
    adjustments: dict[str, Tensor] = field(default_factory=dict)
    """What else the model needs, by name: the parameters that transforms changed, and the KV cache's scales."""
    weights: dict[Layer, StoredWeight] = field(default_factory=dict)
    errors: dict[Layer, Tensor] = field(default_factory=dict)
    """Each layer's squared error over its squared norm."""
    unreached: set[Layer] = field(default_factory=set)
    """The layers that calibration never or hardly reached, so that nothing can be fitted to their own tokens."""

    def copy(self) -> "Rounded":
        """One that later steps leave as it is."""
        return Rounded(
            [*self.transforms], {**self.adjustments}, {**self.weights}, {**self.errors}, {*self.unreached}
        )


@dataclass(kw_only=True)
class Work(Rounded):
    """One model on its way through one method."""

    original: Original
    layers: Sequence[Layer]
    calibration: Calibration
    """It has no batches if the trial is not calibrated."""
    siblings: Sequence[Any] = ()
    """The methods of the trials that share this one's fit."""
    expected: dict[Layer, float] = field(default_factory=dict)
    """If a budget was spent, each layer's forecast harm in the format that it got, up to a common factor."""
    corrections: dict[Layer, float] = field(default_factory=dict)
    """What a budget multiplies each layer's forecast harms by."""

    def __post_init__(self) -> None:
        self._held_bytes = held_bytes(*self.weights.values())

    def changes(self, layer: Layer) -> list[object]:
        """JSON data that names what the transforms do to a layer."""
        return [
            [
                type(each).__name__,
                [None if part is None else fingerprint(part) for part in each.tensors(layer)],
            ]
            for each in self.transforms
        ]

    def transformed(self, layer: Layer, matrix: Tensor | None = None) -> Tensor:
        """The layer's weight, or another matrix in its place, after all the transforms."""
        matrix = self.original.weight(layer) if matrix is None else matrix
        for transform in self.transforms:
            matrix = transform.applied(layer, matrix)
        return matrix

    def store(self, layer: Layer, stored: StoredWeight, weight: Tensor | None = None) -> Tensor:
        """Gives a layer a stored form that is on the device, and returns what that amounts to in the original.

        It moves to host memory if the device is full. A caller that has the layer's original `weight` passes it.
        """
        weight = self.original.weight(layer) if weight is None else weight
        restored = kernels.restore(stored) if isinstance(stored, PackedWeight) else stored.restore()
        for transform in reversed(self.transforms):
            restored = transform.undone(layer, restored)
        error = torch.linalg.vector_norm(restored - weight, dim=1).double().square().sum()
        self.errors[layer] = error / (self.original.squared_norm(layer, weight) or 1)
        replaced = held_bytes(self.weights[layer]) if layer in self.weights else 0
        self._held_bytes += held_bytes(stored) - replaced
        self.weights[layer] = stored if self._held_bytes <= self.original.stored_bytes else stored.cpu()
        return restored


Step = Callable[[Any, Work], None]
"""It is given the trial's `Method`, and changes the work in place."""
