"""A checkpoint's heads for multi-token prediction, which transformers drops and servers draft tokens with."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quant.models.checkpoint import read_config, restored_dtype
from quant.models.dequantizing import read_tensors
from quant.models.files import has_all_weights
from quant.models.tensors import SAFETENSORS_DTYPES, Plain, mtp_root, plain_tensors, stored_tensors
from quant.models.whole import source_folder


@dataclass(frozen=True)
class MtpHeads:
    """Where they lie in a checkpoint. No weights are read until `tensors` is called."""

    folder: Path = Path()
    found: Plain = field(default_factory=dict)
    roots: tuple[str, ...] = ()
    """The modules that hold them, such as `mtp` or `model.layers.61`."""

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yields them under the checkpoint's names and in its types. Quantized ones are restored."""
        return read_tensors(self.folder, self.found) if self.found else iter(())

    def shapes(self) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        """The type and shape of each of the `tensors`."""
        restored = restored_dtype(read_config(self.folder)) if self.found else ""
        return {
            name: (getattr(torch, SAFETENSORS_DTYPES[dtype] if dtype else restored), tuple(shape))
            for name, (shape, dtype, _) in self.found.items()
        }

    def ignored(self) -> list[str]:
        """Patterns for the `ignore` of compressed-tensors, since servers build these modules under other names."""
        patterns = []
        for root in self.roots:
            if block := re.search(r"(?<!_)layers\.(\d+)$", root):  # SGLang calls it `model.decoder`
                patterns += [rf"re:(model\.|language_model\.)*layers\.{block[1]}\.", r"re:model\.decoder\."]
            else:
                patterns.append(r"re:(.*\.)?mtp[._]")
        return list(dict.fromkeys(patterns))


def mtp_heads(model: Any) -> MtpHeads:
    """The heads that the checkpoint of a loaded model, or of its copy or skeleton, has and the model lacks."""
    folder = source_folder(model)
    if folder is None or not has_all_weights(folder):
        return MtpHeads()
    config, built = read_config(folder), dict(model.named_modules())
    if not any(mtp_root(name, config) for name in stored_tensors(folder)):
        return MtpHeads()
    tensors = plain_tensors(folder)
    roots = {name: root for name in tensors if (root := mtp_root(name, config)) and root not in built}
    return MtpHeads(folder, {name: tensors[name] for name in roots}, tuple(dict.fromkeys(roots.values())))
