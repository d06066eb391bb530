"""`nvfp4` and `mxfp4`: 4-bit floating-point weights, in the two formats that Blackwell GPUs multiply natively."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from quant.algorithms.fitting.scale_search import search_fp4_scales
from quant.errors import UnsupportedError
from quant.formats.base import Format, Parameters
from quant.formats.floats import Fp4Format, Mxfp4Format, Nvfp4Format
from quant.methods.codebook import CodebookMethod
from quant.methods.contract import Job
from quant.models.layers import Layer
from quant.stored import StoredWeight
from quant.targets.compressed.schemes import fused_name


class _Fp4(CodebookMethod):
    """Scales cover each group. With `weighted`, each scale near that one is tried."""

    format: Fp4Format

    def prepare(self, layers: Sequence[Layer]) -> None:
        self.group_size = size = self.format.group_size
        if left := [layer.name for layer in layers if layer.columns % (size or 1)]:
            raise UnsupportedError(
                f"{self.config.method} needs widths that groups of {size} divide, unlike: {', '.join(left)}"
            )

    def formats(self, layer: Layer, bits: int) -> Sequence[Format]:
        return [self.format]

    def weighted_fit(self, format: Format, groups: Tensor, importance: Tensor) -> Parameters:
        return search_fp4_scales(format, groups, importance, self.format.tried_ratios)


class Mxfp4(_Fp4):
    """Groups of 32, each with a power of two as its scale."""

    format = Mxfp4Format()


class Nvfp4(_Fp4):
    """Groups of 16 with FP8 scales. The layers that a server fuses share their global scale."""

    format = Nvfp4Format()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._formats: dict[Layer, Nvfp4Format] = {}

    def survey(self, layers: Sequence[Layer], weight_of: Callable[[Layer], Tensor]) -> None:
        peaks = torch.stack(
            [torch.linalg.vector_norm(weight_of(layer), torch.inf) for layer in layers]
        ).tolist()
        # An expert is multiplied by itself, and its gate and up projections are one matrix here already.
        names = [layer.name if layer.kind == "experts" else fused_name(layer.path) for layer in layers]
        largest: dict[str, float] = {}
        for name, peak in zip(names, peaks, strict=True):
            largest[name] = max(peak, largest.get(name, 0.0))
        self._formats = {
            layer: Nvfp4Format.holding(largest[name]) for layer, name in zip(layers, names, strict=True)
        }

    def formats(self, layer: Layer, bits: int) -> Sequence[Format]:
        return [self._formats[layer]]

    def stacks(self, layer: Layer) -> bool:
        return True

    def quantize(self, job: Job) -> StoredWeight:
        if job.layer not in self._formats:  # it is given one matrix by itself
            self.survey([job.layer], lambda _: job.weight)
        return super().quantize(job)
