"""Which layers the calibration data reaches too seldom to say anything about them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from quant.algorithms.calibration.stream import Batches
from quant.models.layers import Layer

_FEW_TOKENS = 32
_RARE_SHARE, _AMPLE_SHARE = 1 / 256, 1 / 8
_NAMED = 3


@dataclass
class Reach:
    """The layers that lack statistics of their own."""

    unreached: set[Layer] = field(default_factory=set)
    """Those that have none at all, and are rounded plainly."""
    borrowing: set[Layer] = field(default_factory=set)
    """The experts that make up for them with their block's."""
    rare: set[Layer] = field(default_factory=set)
    """Those among them with fewer than `tokens_needed`, to which nothing can be fitted."""

    def of(self, layers: Sequence[Layer]) -> "Reach":
        """The part that concerns these layers."""
        return Reach(*(part.intersection(layers) for part in vars(self).values()))

    def update(self, other: "Reach") -> None:
        for name, part in vars(self).items():
            part.update(getattr(other, name))


def tokens_needed(layer: Layer, batches: Batches) -> float:
    """The fewest tokens by which a layer counts as reached.

    A layer that sees an eighth of the data is reached, however little data there is. So is one that sees as many
    tokens as it has inputs, however rare that is.
    """
    total = sum(min(len(x) if x.is_floating_point() else x.numel() for x in b.values()) for b in batches)
    return min(_AMPLE_SHARE * total, max(_FEW_TOKENS, min(layer.columns, _RARE_SHARE * total)))


def named(layers: Sequence[Layer]) -> str:
    """Such as "5 layers (a, b, c and 2 more)"."""
    more = f" and {len(layers) - _NAMED} more" if len(layers) > _NAMED else ""
    names = ", ".join(layer.name for layer in layers[:_NAMED])
    return f"{len(layers)} layer{'s' * (len(layers) > 1)} ({names}{more})"
