"""What joins any format to the shared algorithms: fit each group, choose the codes, and store them."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from quant.algorithms.fitting.least_squares import least_squares
from quant.algorithms.gptq import HessianFactor, damped_diagonal, output_error
from quant.config.catalog import method_info
from quant.data.corpus import evenly_spaced
from quant.formats.base import Format, Parameters
from quant.formats.levels import Levels, grouped
from quant.methods.contract import Job, Method
from quant.models.layers import Layer
from quant.packing import decode_scale, encode_scale
from quant.stored import DenseWeight, StoredWeight

_SAMPLE_ROWS = 128
_SCALE_POWERS = (0.0, 0.125, 0.25, 0.375, 0.5)
_SCALE_RANGE = 64.0


def clipped(weight: Tensor, clip: float) -> Tensor:
    """Each row saturated at the interpolated (1 − clip) quantile of its magnitudes."""
    if not clip:
        return weight
    place = clip * (weight.shape[1] - 1)  # counted from the largest
    largest = weight.abs().topk(min(int(place) + 2, weight.shape[1]), dim=1).values
    limit = largest[:, int(place), None].lerp(largest[:, -1:], place - int(place))
    return weight.clamp(-limit, limit)


class _Choice(NamedTuple):
    """What is decided for a layer as a whole."""

    format: Format
    column_scale: Tensor | None


class CodebookMethod(Method):
    """A subclass supplies `formats`, and gets weighted fitting, GPTQ rounding, column scales and mixed widths."""

    settings: ClassVar[Sequence[str]] = (
        "clip",
        "group_size",
        "weighted",
        "rounding",
        "damping",
        "sequential",
        "column_scales",
        "target_bits",
        "tune",
    )

    @property
    def fits_weighted(self) -> bool:
        """Whether `weighted` applies. A method that implies one of these three settings overrides its property."""
        return self.config.weighted

    @property
    def rounds_by_gptq(self) -> bool:
        return self.config.rounding == "gptq"

    @property
    def serves_scales(self) -> bool:
        return self.config.for_serving

    @abstractmethod
    def formats(self, layer: Layer, bits: int) -> Sequence[Format]:
        """The layer's format at this width, or several of one size, among which calibration data chooses."""

    def fit(
        self, job: Job, groups: Tensor, importance: Tensor | None, formats: Sequence[Format]
    ) -> list[Parameters]:
        """The parameters for [rows, groups, size] in each of the formats."""
        if importance is None:
            return [format.covering(groups.amin(dim=-1), groups.amax(dim=-1)) for format in formats]
        return [self.weighted_fit(format, groups, importance) for format in formats]

    def weighted_fit(self, format: Format, groups: Tensor, importance: Tensor) -> Parameters:
        """The parameters with the least error, when each column's counts by its importance."""
        return least_squares(format, groups, importance)

    def round(self, format: Format, groups: Tensor, parameters: Parameters) -> Tensor:
        """The codes, where they are not chosen by GPTQ rounding."""
        return format.nearest(groups, parameters)

    def scale_candidates(self, weight: Tensor, cost: Tensor) -> list[Tensor]:
        """Column scales to try. If errors are noise, (the column's size / √cost)^½ is the best."""
        size = weight.square().mean(dim=0)
        ratio = ((size + 1e-3 * size.mean() + 1e-30) / cost).sqrt()
        return [ratio**power for power in _SCALE_POWERS]

    def possible_formats(self, layer: Layer) -> list[Format]:
        """The formats that the trial's steps choose among."""
        widths = [self.config.bits] if self.config.bits else self.allowed_widths
        return [self.formats(layer, bits)[0] for bits in widths]

    def chosen_format(self, layer: Layer) -> Format | None:
        """The one that they chose, or None if the layer is kept in float16."""
        return self.formats(layer, self.widths.get(layer.name) or self.config.bits or 0)[0]

    def completed(self, job: Job) -> Job:
        """The job with the statistics under which its errors are weighed."""
        return job

    def blank(self, layer: Layer, format: Format | None) -> StoredWeight:
        """A weight of the layer's shape in this format. Its rows are all one row, so it takes next to no memory."""
        if format is None:
            row = torch.zeros(1, layer.columns, dtype=torch.float16, device=self.device)
            return DenseWeight(row.expand(layer.rows, -1))
        ones = grouped(torch.ones(1, layer.columns, device=self.device), format.group_size)
        parameters = format.covering(ones.amin(dim=-1), ones.amax(dim=-1))
        codes = torch.zeros(1, layer.columns, dtype=torch.uint8, device=self.device)
        parts = format.encode(codes, parameters).items()
        return format.stored(layer.columns, {name: p.expand(layer.rows, *p.shape[1:]) for name, p in parts})

    @property
    def allowed_widths(self) -> list[int]:
        allowed = self.config.allowed_bits
        return sorted(map(int, allowed.split("+")) if allowed else self.supported_bits)

    @property
    def fits_like(self) -> str:
        """The method whose fit of a single matrix this one's equals. The two then share their tables of harms."""
        return self.config.method

    @property
    def harm_identity(self) -> list[object]:
        """What a layer's harm in a format depends on. Budgets and mixes only choose among the formats."""
        choosing = {"method", "target_bits", "target_mb", "type", "pure", "tune", "fold_scales"}
        settings = self.config.model_dump(exclude=choosing)
        settings.update(
            weighted=self.fits_weighted, rounding=self.rounds_by_gptq, served_scales=self.serves_scales
        )
        return [self.fits_like, settings, method_info(self.fits_like).version, self.seed, self.scale_dtype]

    def quantize(self, job: Job) -> StoredWeight:
        job = self.completed(job)
        weight, formats = clipped(job.weight, self.config.clip), self.formats(job.layer, job.bits)
        factor = None
        if job.hessian is not None and self.rounds_by_gptq:
            factor = job.factor or HessianFactor.of(job.hessian)
        format, column_scale = choice = self._choose(job, weight, formats, factor)
        (parameters,), codes = self._code(job, weight, [choice], factor)
        if factor is not None and factor.held_out is not None and self.config.damping is None:
            codes = self._unless_worse(codes, weight, choice, parameters, factor.held_out)
        stored = format.stored(weight.shape[1], format.encode(codes, parameters), kernel=self.kernel)
        if column_scale is not None:
            stored.scale_columns(column_scale)
        return stored

    def _unless_worse(
        self, codes: Tensor, weight: Tensor, choice: _Choice, parameters: Parameters, held_out: Tensor
    ) -> Tensor:
        """GPTQ's codes, or those of plain rounding if they leave less error on the held-out inputs."""
        format, scale = choice
        if scale is not None:
            weight, held_out = weight / scale, held_out * scale
        step = max(1, (1 << (19 if weight.is_cpu else 26)) // weight.shape[1])
        plain, gain = torch.empty_like(codes), weight.new_zeros(())
        for rows in (slice(start, start + step) for start in range(0, len(weight), step)):
            own = {name: part[rows] for name, part in parameters.items()}
            nearest = self.round(format, grouped(weight[rows], format.group_size), own)
            plain[rows] = nearest.flatten(1)[:, : weight.shape[1]]
            for sign, each in ((1, plain), (-1, codes)):
                gain += sign * ((format.matrix(each[rows], own) - weight[rows]) @ held_out.T).square().sum()
        return torch.where(gain < 0, plain, codes)

    def _choose(
        self, job: Job, weight: Tensor, formats: Sequence[Format], factor: HessianFactor | None
    ) -> _Choice:
        """Picks the column scales and then the format, by output error on a sample of the rows."""
        choice = _Choice(formats[0], None)
        if job.hessian is None or not (self.config.column_scales or len(formats) > 1):
            return choice
        hessian, sample = job.hessian, weight[evenly_spaced(len(weight), _SAMPLE_ROWS)]
        error = job.factor.expected_errors if job.factor else output_error

        def best(choices: list[_Choice]) -> _Choice:
            fitted, codes = self._code(job, sample, choices, factor)
            errors = []
            for (format, scale), parameters, part in zip(
                choices, fitted, codes.split(len(sample)), strict=True
            ):
                restored = format.matrix(part, parameters) * (1.0 if scale is None else scale)
                errors.append(error(restored - sample, hessian).sum())
            return choices[int(torch.stack(errors).argmin())]

        if self.config.column_scales:
            cost = factor.cost if factor else damped_diagonal(hessian)
            choice = best([_Choice(formats[0], _storable(s)) for s in self.scale_candidates(weight, cost)])
        if len(formats) > 1:
            choice = best([_Choice(format, choice.column_scale) for format in formats])
        return choice

    def _code(
        self, job: Job, weight: Tensor, choices: list[_Choice], factor: HessianFactor | None
    ) -> tuple[list[Parameters], Tensor]:
        """Each choice's parameters, and their codes one under the other. They differ in scales or in format."""
        size, columns = choices[0].format.group_size, weight.shape[1]
        scales = [choice.column_scale for choice in choices]
        shared = all(scale is scales[0] for scale in scales)
        fitted, codes = [], []
        for together in [choices] if shared else [[choice] for choice in choices]:
            scale, formats = together[0].column_scale, [choice.format for choice in together]
            groups = grouped(weight if scale is None else weight / scale, size)
            importance = None
            if self.fits_weighted and job.hessian is not None:
                cost = damped_diagonal(job.hessian) * (1.0 if scale is None else scale.square())
                importance = grouped((cost / cost.mean())[None], size, fill=0.0)
            for format, parameters in zip(formats, self.fit(job, groups, importance, formats), strict=True):
                fitted.append(parameters)
                if factor is None:
                    codes.append(self.round(format, groups, parameters).flatten(1)[:, :columns])
        if factor is None:
            return fitted, torch.cat(codes)
        # One pass over the columns serves all the choices.
        levels = Levels.stacked([c.format.levels(p) for c, p in zip(choices, fitted, strict=True)])
        rows = len(weight) if len(choices) > 1 else 1
        by_row = [scale.expand(rows, -1) for scale in scales if scale is not None]
        stacked = weight.repeat(len(choices), 1) if len(choices) > 1 else weight
        return fitted, factor.round(stacked, levels, size or columns, torch.cat(by_row) if by_row else None)


def _storable(scale: Tensor) -> Tensor:
    scale = (scale / scale.log().mean().exp()).clamp(1 / _SCALE_RANGE, _SCALE_RANGE)
    return decode_scale(encode_scale(scale))
