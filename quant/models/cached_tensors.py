"""Tensors in a file of the node's cache, under the rules of `quant.config.disk`."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from quant.config import disk


def keep_tensors(path: Path, tensors: dict[str, Tensor], description: str = "") -> bool:
    """Writes contiguous tensors of host memory, and tells whether that succeeded."""
    about = {"description": description, "checksum": _checksum(path, tensors, description)}
    try:
        with disk.drafted(path) as draft:
            save_file(tensors, draft, about)
    except (OSError, SafetensorError):
        return False
    return True


def recall_tensors(path: Path) -> tuple[dict[str, Tensor], str] | None:
    """The tensors and their description, unless they are gone or damaged."""
    with contextlib.suppress(OSError, SafetensorError, KeyError, TypeError), safe_open(path, "pt") as file:
        tensors, about = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
        if about["checksum"] == _checksum(path, tensors, about["description"]):
            return tensors, about["description"]
    return None


def recall_description(path: Path) -> str | None:
    """The description alone, unchecked."""
    with contextlib.suppress(OSError, SafetensorError, KeyError, TypeError), safe_open(path, "pt") as file:
        return file.metadata()["description"]
    return None


def host_copy(tensor: Tensor) -> Tensor:
    """One that another thread can write while this one is in use."""
    return tensor.detach().to("cpu", copy=True).contiguous()


def fingerprint(tensor: Tensor) -> str:
    """A hash of a tensor's type, shape and values."""
    return _checksum(Path(), {"": tensor.cpu().contiguous()}, "")


def _checksum(path: Path, tensors: Mapping[str, Tensor], description: str) -> str:
    ordered = sorted(tensors.items())
    header = repr([description, [(name, part.dtype, list(part.shape)) for name, part in ordered]])
    data = (part.detach().reshape(-1).view(torch.uint8).numpy().data for _, part in ordered if part.numel())
    return disk.checksum(path, header.encode(), *data)
