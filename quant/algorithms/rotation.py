"""Rotations that spread outliers over all channels, and that cost nothing to serve because the weights hold them.

They are those of Ashkboos et al., "QuaRot", that need no work at run time. A Hartley transform stands in for
Hadamard's: it spreads a channel about as evenly, exists at every width, and is one FFT.
"""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from quant.algorithms.gptq import HessianFactor
from quant.algorithms.shrinkage import factor_for
from quant.models.layers import Layer
from quant.stored import narrowed

_PART = 1 << 25  # so many weights of a large parameter are rotated at a time
_DEAD = 1e-6  # of a norm's largest weight


def parameter_name(layer: Layer) -> str:
    return layer.path if layer.kind == "experts" else f"{layer.path}.weight"


def _hartley(x: Tensor) -> Tensor:
    """It is orthogonal, and its own inverse."""
    spectrum = torch.fft.fft(x, norm="ortho")
    return spectrum.real - spectrum.imag


@dataclass(frozen=True)
class Turn:
    """An orthogonal matrix on the last axis: random signs, and then a Hartley transform of each head."""

    signs: Tensor
    """[heads, size]. If the axis is longer, only its end is turned, where a fused projection has its values."""
    gain: Tensor | None = None
    """What the norm before a layer multiplied by. The layer's weights take it over."""

    @cached_property
    def _inverse(self) -> Tensor | float:
        if self.gain is None:
            return 1.0
        return torch.where(self.gain.abs() > _DEAD * self.gain.abs().max(), 1 / self.gain, 0.0)

    def _turned(self, x: Tensor, back: bool = False) -> Tensor:
        start = x.shape[-1] - self.signs.numel()
        heads = x[..., start:].unflatten(-1, self.signs.shape)
        heads = (_hartley(heads) * self.signs if back else _hartley(heads * self.signs)).flatten(-2)
        return torch.cat([x[..., :start], heads], dim=-1) if start else heads

    def applied(self, weights: Tensor) -> Tensor:
        return self._turned(weights if self.gain is None else weights * self.gain)

    def undone(self, weights: Tensor) -> Tensor:
        return self._turned(weights, back=True) * self._inverse

    def inputs(self, x: Tensor) -> Tensor:
        """What a layer with turned columns is given, where the original is given x."""
        return self._turned(x.float() * self._inverse)

    def hessian(self, hessian: Tensor) -> Tensor:
        """That of the `inputs`.

        A channel that the norm multiplied by 0 was never seen. Such channels share what the others leave of the
        mean square of 1, or GPTQ would take errors in them to be free.
        """
        if isinstance(inverse := self._inverse, Tensor):
            hessian, dead = (hessian * inverse).mul_(inverse[:, None]), inverse == 0
            left = (len(hessian) - hessian.diagonal().sum()).clamp(min=0)
            hessian.diagonal().add_(dead * left / dead.sum().clamp(min=1))
        hessian = self._turned(self._turned(hessian).mT)
        return (hessian + hessian.mT).div_(2).contiguous()


@dataclass
class Rotation:
    """The changes to a model's parameters, by their names."""

    rows: dict[str, Turn] = field(default_factory=dict)
    columns: dict[str, Turn] = field(default_factory=dict)
    """A bias counts as one row."""
    norms: dict[str, float] = field(default_factory=dict)
    """The weight with which each norm multiplies by 1."""
    transposed: frozenset[str] = frozenset()
    """The matrices that the model holds as [inputs, outputs]."""
    damping: float | None = None
    """As `factor_for` takes it."""

    def __post_init__(self) -> None:
        # Layers with one input share its factor, for as long as its Hessian is in use.
        self._statistics = WeakIdKeyDictionary()

    def __or__(self, other: "Rotation") -> "Rotation":
        parts = self.rows | other.rows, self.columns | other.columns, self.norms | other.norms
        return Rotation(*parts, self.transposed | other.transposed, self.damping)

    def __contains__(self, name: str) -> bool:
        return name in self.rows or name in self.columns or name in self.norms

    def _applied(self, name: str, matrix: Tensor) -> Tensor:
        matrix = self.columns[name].applied(matrix) if name in self.columns else matrix
        return self.rows[name].applied(matrix.mT).mT if name in self.rows else matrix

    def applied(self, layer: Layer, matrix: Tensor) -> Tensor:
        """The matrix that takes this one's place in the rotated model."""
        return self._applied(parameter_name(layer), matrix).contiguous()

    def tensors(self, layer: Layer) -> list[Tensor | None]:
        turns = (side.get(parameter_name(layer)) for side in (self.columns, self.rows))
        return [part for turn in turns for part in ((turn.signs, turn.gain) if turn else (None, None))]

    def undone(self, layer: Layer, matrix: Tensor) -> Tensor:
        """What a matrix of the rotated model amounts to in the original."""
        name, matrix = parameter_name(layer), matrix.float()
        matrix = self.columns[name].undone(matrix) if name in self.columns else matrix
        return (self.rows[name].undone(matrix.mT).mT if name in self.rows else matrix).contiguous()

    def inputs(self, layer: Layer, x: Tensor) -> Tensor:
        """The layer's input in the rotated model, from that in the original."""
        turn = self.columns.get(parameter_name(layer))
        return x if turn is None else turn.inputs(x)

    def statistics(
        self, layer: Layer, hessian: Tensor, factor: HessianFactor
    ) -> tuple[Tensor, HessianFactor]:
        """Those of the layer's `inputs`, factored again. An unreached layer keeps its identity."""
        if (turn := self.columns.get(parameter_name(layer))) is None:
            return hessian, factor
        if hessian not in self._statistics:
            turned = torch.where((hessian.diagonal() == 1).all(), hessian, turn.hessian(hessian))
            held_out = None if factor.held_out is None else turn.inputs(factor.held_out)
            self._statistics[hessian] = turned, factor_for(turned, held_out, self.damping)
        return self._statistics[hessian]

    def parameter(self, name: str, old: Tensor, device: torch.device, into: Tensor) -> Tensor:
        """Fills a tensor of any type with the parameter's new value, which is worked out on the device."""
        if name in self.norms:
            return into.fill_(self.norms[name])
        source, target = (each.mT if name in self.transposed else each for each in (old, into))
        whole = source.ndim == 1 + (name in self.rows)
        step = len(source) if whole else max(1, _PART // source[0].numel())
        for part, place in zip(source.split(step), target.split(step), strict=True):
            place.copy_(narrowed(self._applied(name, part.to(device).float()), into.dtype))
        return into
