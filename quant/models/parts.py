"""Puts a model together around given tensors."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook


@contextlib.contextmanager
def without_weights() -> Iterator[None]:
    """Puts the parameters of the modules that this thread builds on the meta device.

    Their buffers stay real, because checkpoints leave out those that a model computes, such as rotary
    frequencies.
    """
    thread = threading.get_ident()

    def empty(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    with register_module_parameter_registration_hook(empty):  # type: ignore[arg-type]
        yield


def fill(model: Any, tensors: Mapping[str, Tensor]) -> None:
    """Puts these tensors into the model without copying them. A tensor that is given under two names is tied."""
    parameters: dict[int, nn.Parameter] = {}
    for name, tensor in tensors.items():
        path, _, attribute = name.rpartition(".")
        owner = model.get_submodule(path)
        if isinstance(getattr(owner, attribute), nn.Parameter):
            tensor = parameters.setdefault(id(tensor), nn.Parameter(tensor.detach(), requires_grad=False))
        setattr(owner, attribute, tensor)
