"""A checkpoint that was quantized elsewhere, in the terms of the model that it was made from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from quant.errors import InputError
from quant.targets.base import Verdict


@dataclass(frozen=True)
class Encoding:
    """How one quantized parameter is stored."""

    bits: int
    noise: float
    """The error that rounding to its nearest level typically causes, as a share of the weights' size."""
    type_name: str | None = None


@dataclass
class ForeignCheckpoint:
    """Parameters are known by the names that they have in the original, and tied ones by each of their names."""

    read: Callable[[str], Tensor]
    """Gives a parameter's value, in floating point and in the original's layout."""
    encodings: Mapping[str, Encoding]
    tied: bool
    """Whether its head is its embeddings."""
    file_bytes: int
    tensor_bytes: int
    quantized_bytes: int
    quantized_count: int
    verdict: Callable[[Any], Verdict]
    """From what a runtime sees of the original, the runtimes that load this checkpoint."""
    group_size: int | None = None
    around: Callable[[str, int | None], tuple[nn.Module | None, nn.Module | None]] = lambda *_: (None, None)
    """From a layer's path and expert, what quantizes its inputs and its outputs."""
    finish: Callable[[nn.Module], None] = lambda model: None
    """Makes the changes to a model that are not in its parameters or layers."""
    notes: list[str] = field(default_factory=list)


def another_model(path: Path, cause: str) -> InputError:
    """The error for a checkpoint that was not made from the model that it is scored against."""
    return InputError(
        f"the checkpoint {path} was not made from this model: {cause}. Score it against its own original, "
        "and drop this pair with `exclude`"
    )


def check_shapes(path: Path, wanted: Mapping[str, tuple], found: Mapping[str, tuple]) -> None:
    """Refuses a checkpoint whose tensors are not the model's."""
    for name, shape in wanted.items():
        if name not in found:
            raise another_model(path, f"it has no {name}")
        if found[name] != shape:
            raise another_model(path, f"its {name} is {list(found[name])}, and the model's is {list(shape)}")
    if extra := found.keys() - wanted.keys():
        raise another_model(path, f"the model has no place for its {min(extra)}")
