"""`mlx` fills MLX's affine groups by the shared algorithms, and `mlx_convert` as mlx-lm's own converter does."""

import functools
from collections.abc import Mapping, Sequence
from itertools import product
from typing import cast

import torch
from torch import nn

from quant.config import LayerSelection
from quant.errors import InputError, UnsupportedError
from quant.formats.levels import grouped
from quant.methods.contract import Job
from quant.methods.whole_file import Candidate, WholeFileMethod
from quant.models.layers import Layer
from quant.stored import StoredWeight
from quant.targets.mlx import GROUP_SIZES, USUAL_GROUP_SIZE, WIDTHS
from quant.targets.mlx.format import MlxFormat
from quant.targets.mlx.layout import Layout

_SMALLEST_SCALE = 1e-7


class Mlx(WholeFileMethod):
    """`bits` gives every matrix one width, and `target_mb` a width and a group size to each."""

    def select(self, model: nn.Module, selection: LayerSelection) -> list[Layer]:
        if (size := self.config.group_size) not in (None, *GROUP_SIZES):
            raise UnsupportedError(f"MLX has groups of 32, 64 or 128 weights, and group_size is {size}")
        try:
            self._layout = layout = Layout(model)
        except InputError as error:
            raise UnsupportedError(str(error)) from None
        self._shapes = {name: parameter.shape for name, parameter in layout.parameters(model).items()}
        self.group_size = size or (USUAL_GROUP_SIZE if self.config.bits else None)
        held = [layer for layer in super().select(model, selection) if layout.names(_parameter(layer))]
        if not (layers := [layer for layer in held if self._group_sizes(layer)]):
            raise UnsupportedError("MLX's groups divide the inputs of none of the layers")
        self._note([each for each in held if not self._group_sizes(each)], "are left unquantized")
        if self.group_size:
            narrowed = [each for each in layers if each.columns % self.group_size]
            self._note(narrowed, "have smaller groups")
        return layers

    def _note(self, layers: Sequence[Layer], fate: str) -> None:
        if paths := list(dict.fromkeys(layer.path for layer in layers)):
            more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
            self.notes.append(f"Tensors whose width the groups do not divide {fate}: {paths[0]}{more}.")

    def _group_sizes(self, layer: Layer) -> list[int]:
        fitting = [size for size in GROUP_SIZES if layer.columns % size == 0]
        return [size for size in fitting if size <= self.group_size][-1:] if self.group_size else fitting

    def _types(self, layer: Layer) -> list[tuple[int, int]]:
        """The widths and group sizes that the layer can have."""
        return list(product([self.config.bits] if self.config.bits else WIDTHS, self._group_sizes(layer)))

    def candidates(self, layer: Layer) -> dict[str, Candidate]:
        return _candidates(tuple(self._types(layer)), layer.rows, layer.columns, self.export_dtype)

    def prepare(self, layers: Sequence[Layer]) -> None:
        if self.config.bits:
            self.types = {layer.name: next(iter(self.candidates(layer))) for layer in layers}
        super().prepare(layers)

    def size(self, types: Mapping[Layer, str]) -> int:
        formats = {_parameter(layer): self.candidates(layer)[name].format for layer, name in types.items()}
        return self._layout.file_bytes(self._shapes, cast(dict[str, MlxFormat], formats), self.export_dtype)


class MlxConvert(Mlx):
    """The codes, scales and biases of `mlx_lm.convert -q`, without MLX. It leaves routers unquantized."""

    calibrated = fits_weighted = rounds_by_gptq = False
    transform_steps = allocate_steps = ()

    def select(self, model: nn.Module, selection: LayerSelection) -> list[Layer]:
        paths = [path for path, module in model.named_modules() if isinstance(module, nn.Embedding)]
        if not selection.include:  # the converter takes a table of positions too
            selection = selection.model_copy(update={"include": ("*", *paths)})
        layers = super().select(model, selection)
        if any(layer.kind == "experts" for layer in layers):
            self.notes.append("Its routers are not quantized, though mlx_lm.convert would quantize them.")
        return layers

    def _group_sizes(self, layer: Layer) -> list[int]:
        return [size for size in super()._group_sizes(layer) if size == self.group_size]

    def _types(self, layer: Layer) -> list[tuple[int, int]]:
        wide = layer.path.endswith(self._layout.architecture.kept_wide) and not layer.looked_up
        return [(8, 64)] if wide and layer.columns % 64 == 0 else super()._types(layer)

    def quantize(self, job: Job) -> StoredWeight:
        """Code 0 is a group's weight of the largest size, and the scale is adjusted so that a level is zero."""
        format = cast(MlxFormat, self.chosen_format(job.layer))
        groups, top = grouped(job.weight, format.group_size), 2**format.bits - 1
        low, high = groups.amin(dim=-1), groups.amax(dim=-1)
        step = ((high - low) / top).clamp(min=_SMALLEST_SCALE)
        from_low = low.abs() > high.abs()
        end, step = torch.where(from_low, low, high), torch.where(from_low, step, -step)
        steps = (end / step).round()
        scale, bias = torch.where(steps == 0, step, end / steps), torch.where(steps == 0, 0.0, end)
        codes = (groups - bias[..., None]).div_(scale[..., None]).round_().clamp_(0, top).to(torch.uint8)
        parts = format.encode(codes.flatten(1), {"scale": scale, "offset": bias})
        return format.stored(job.layer.columns, parts)


def _parameter(layer: Layer) -> str:
    return layer.path if layer.kind == "experts" else f"{layer.path}.weight"


@functools.cache
def _candidates(
    types: tuple[tuple[int, int], ...], rows: int, columns: int, dtype: torch.dtype
) -> dict[str, Candidate]:
    formats = [MlxFormat(bits, size, dtype=str(dtype).removeprefix("torch.")) for bits, size in types]
    formats.sort(key=lambda format: format.row_bytes(columns))
    return {format.name: Candidate(format, rows * format.row_bytes(columns)) for format in formats}
