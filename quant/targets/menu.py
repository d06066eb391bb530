"""What `auto` can choose from for a runtime. Sizes come from the model's shapes alone."""

from abc import ABC, abstractmethod
from typing import Any, Protocol

Entry = dict[str, Any]
"""An entry of a spec's `methods`, with one value for each setting."""


class Shapes(Protocol):
    """A model without weights. `quant.runtime.skeleton.Skeleton` describes these members."""

    model: Any
    layers: list[Any]
    parameters: int

    def leave(self, patterns: set[str], cause: str) -> bool: ...

    def smallest_bytes(self, entry: Entry) -> int: ...

    def blank(self, entry: Entry) -> Any: ...


class Menu(ABC):
    """It is made from the `Shapes`, the runtime's name, and whether the workers have this machine's programs.

    If the runtime has `gpus`, it may also be given a compute capability as `gpu`, and then offers only what that runs.
    """

    usual: Entry | None
    usual_name: str
    usual_bytes: int
    smallest_bytes: int
    largest_bytes: int
    weights: int
    """The number of weights that are quantized."""

    @abstractmethod
    def filling(self, size: int) -> Entry:
        """The trial that spends this many bytes where they remove the most KL."""

    @abstractmethod
    def within(self, budget: int) -> list[Entry]:
        """The trials that may have the lowest KL within this many bytes."""

    def fast(self) -> list[tuple[Entry, int]]:
        """The trials whose matrix products its `gpu` speeds up, each with about its bytes."""
        return []
