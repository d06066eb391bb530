"""How many bytes a model holds."""

from collections.abc import Iterator

from torch import Tensor, nn


def held_bytes(*modules: nn.Module, on_host: bool = True) -> int:
    """The bytes of every tensor that the modules keep, registered or not. Tied tensors count once.

    Without `on_host`, those in host memory are left out.
    """
    sizes = {
        (plain.untyped_storage(), plain.storage_offset()): plain.numel() * plain.element_size()
        for root in modules
        for module in root.modules()
        for tensor in _tensors(vars(module))
        for plain in _plain(tensor)
        if on_host or not plain.is_cpu
    }
    return sum(sizes.values())


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _plain(tensor: Tensor) -> Iterator[Tensor]:
    """torchao's tensors report the unquantized shape and type; their bytes are in the tensors inside them."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain(getattr(tensor, name))
    else:
        yield tensor
