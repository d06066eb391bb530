"""What joins any format to the shared algorithms: fit each group, choose the codes, and store them."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, cast

import torch
from torch import Tensor

from quant.algorithms.fitting.least_squares import least_squares
from quant.algorithms.gptq import HessianFactor, damped_diagonal, output_error
from quant.algorithms.vector_rounding import round_vectors
from quant.config.catalog import method_info
from quant.data.corpus import evenly_spaced
from quant.formats.base import Format, Parameters
from quant.formats.levels import Levels, grouped
from quant.formats.vectors import VectorFormat
from quant.methods.contract import Job, Method
from quant.methods.stacking import by_expert, importance_of, places_by, stacked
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
    place = clip * (weight.shape[-1] - 1)  # counted from the largest
    largest = weight.abs().topk(min(int(place) + 2, weight.shape[-1])).values
    limit = largest[..., int(place), None].lerp(largest[..., -1:], place - int(place))
    return weight.clamp(-limit, limit)


class _Choice(NamedTuple):
    """What is decided for a layer as a whole."""

    format: Format
    column_scale: Tensor | None
    """[1, columns], for each expert if there are several."""


class CodebookMethod(Method):
    """A subclass supplies `formats`, and gets weighted fitting, GPTQ rounding, column scales and mixed widths."""

    settings: ClassVar[Sequence[str]] = (
        "clip",
        "group_size",
        "weighted",
        "rounding",
        "damping",
        "sequential",
        "guided",
        "reallocate",
        "column_scales",
        "target_bits",
        "tune",
        "tune_batch",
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
        """The parameters for [rows, groups, size] in each of the formats. `importance` has one row or as many."""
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
        size = weight.square().mean(dim=-2)
        ratio = ((size + 1e-3 * size.mean(dim=-1, keepdim=True) + 1e-30) / cost).sqrt()
        return [ratio**power for power in _SCALE_POWERS]

    def possible_formats(self, layer: Layer) -> list[Format]:
        """The formats that the trial's steps choose among."""
        widths = [self.config.bits] if self.config.bits else self.allowed_widths
        return [self.formats(layer, bits)[0] for bits in widths]

    def chosen_format(self, layer: Layer) -> Format | None:
        """The one that they chose, or None if the layer is kept in float16."""
        return self.formats(layer, self.bits_of(layer))[0]

    def completed(self, job: Job) -> Job:
        """The job with the statistics under which its errors are weighed."""
        return job

    def stacks(self, layer: Layer) -> bool:
        """Whether the layer may be `stacked` with other experts, past `quantize`.

        A subclass that overrides `quantize` or `fit` gets one matrix at a time, unless it overrides this too.
        """
        return True

    def alike(self, jobs: Sequence[Job], formats: Callable[[Job], Sequence[Format]]) -> list[list[int]]:
        """The places of the jobs that can be `stacked`, which takes the same `formats`."""
        nearest = next(
            each for each in type(self).__mro__ if {"quantize", "fit", "stacks"} & vars(each).keys()
        )
        if len(jobs) == 1 or "stacks" not in vars(nearest):
            return [[place] for place in range(len(jobs))]
        return places_by(
            (self.stacks(job.layer) and tuple(formats(job))) or place for place, job in enumerate(jobs)
        )

    def blank(self, layer: Layer, format: Format | None) -> StoredWeight:
        """A weight of the layer's shape in this format. Its rows are all one row, so it takes next to no memory."""
        if format is None:
            row = torch.zeros(1, layer.columns, dtype=torch.float16, device=self.device)
            return DenseWeight(row.expand(layer.rows, -1))
        parts = _blank_row(format, layer.columns, self.device).items()
        # Layers that shared their memory would be counted once, as tied ones are.
        own = {name: part.clone().expand(layer.rows, *part.shape[1:]) for name, part in parts}
        return format.stored(layer.columns, own)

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
        return self._identity()

    @property
    def rounding_identity(self) -> list[object]:
        """What a layer's stored form depends on, beside its job and its formats. A new setting counts by default."""
        own = f"{type(self).__module__}:{type(self).__qualname__}"
        return [own, *self._identity("bits", "allowed_bits", "activations", "static_activations")]

    def _identity(self, *ignored: str) -> list[object]:
        choosing = {"method", "target_bits", "target_mb", "type", "pure", "reallocate"}
        later = {"tune", "tune_batch", "fold_scales", "kv_cache", "sequential", "guided"}
        settings = self.config.model_dump(exclude={*choosing, *later, *ignored})
        settings.update(
            weighted=self.fits_weighted, rounding=self.rounds_by_gptq, served_scales=self.serves_scales
        )
        return [self.fits_like, settings, method_info(self.fits_like).version, self.seed, self.scale_dtype]

    def quantize(self, job: Job) -> StoredWeight:
        return self._quantized([job])[0]

    def quantize_together(self, jobs: Sequence[Job]) -> list[StoredWeight]:
        """Experts with the same formats are fitted, rounded and checked at once, each under its own statistics."""
        found: dict[int, StoredWeight] = {}
        for places in self.alike(jobs, lambda job: self.formats(job.layer, job.bits)):
            own = [jobs[place] for place in places]
            found |= zip(places, self._quantized(own) if len(own) > 1 else [self.quantize(*own)], strict=True)
        return [found[place] for place in range(len(jobs))]

    def _quantized(self, jobs: Sequence[Job]) -> list[StoredWeight]:
        jobs = [self.completed(job) for job in jobs]
        job, weight, factor = self._prepared(jobs)
        formats, scale = self._choose(job, weight, self.formats(job.layer, job.bits), factor)
        if len(set(formats)) == 1:
            return self._stored(job, weight, factor, _Choice(formats[0], scale))
        del job, weight, factor
        found: dict[int, StoredWeight] = {}
        for places in places_by(formats):
            own = None if scale is None else scale[places if len(places) > 1 else places[0]]
            prepared = self._prepared([jobs[place] for place in places])
            found |= zip(places, self._stored(*prepared, _Choice(formats[places[0]], own)), strict=True)
        return [found[place] for place in range(len(jobs))]

    def _prepared(self, jobs: Sequence[Job]) -> tuple[Job, Tensor, HessianFactor | None]:
        """The jobs as one, the weight to round, and the factor to round it by."""
        job, factor = stacked(jobs), None
        if job.hessian is not None and self.rounds_by_gptq:
            factor = job.factor or HessianFactor.of(job.hessian)
        return job, clipped(job.weight, self.config.clip), factor

    def _stored(
        self, job: Job, weight: Tensor, factor: HessianFactor | None, choice: _Choice
    ) -> list[StoredWeight]:
        (parameters,), codes = self._code(job, weight, [choice], factor)
        if factor is not None and factor.held_out is not None and self.config.damping is None:
            codes = self._unless_worse(codes, weight, choice, parameters, factor.held_out)
        (format, scale), (rows, columns) = choice, weight.shape[-2:]
        tensors, found = format.encode(codes.flatten(0, -2), parameters), []
        for place in range(weight.shape[:-2].numel()):
            own = tensors
            if weight.ndim == 3:  # each expert owns its memory, as any layer does
                own = {name: part.narrow(0, place * rows, rows).clone() for name, part in tensors.items()}
            stored = format.stored(columns, own, kernel=self.kernel)
            if scale is not None:
                stored.scale_columns(scale.view(-1, columns)[place])
            found.append(stored)
        return list(found)

    def _unless_worse(
        self, codes: Tensor, weight: Tensor, choice: _Choice, parameters: Parameters, held_out: Tensor
    ) -> Tensor:
        """For each matrix, GPTQ's codes, or those of plain rounding if they leave less error on the held-out inputs."""
        format, scale = choice
        if scale is not None:
            weight, held_out = weight / scale, held_out * scale
        if isinstance(format, VectorFormat) and weight.ndim == 2 and weight.is_cpu:
            # A second search would take a third as long as the first, and a sample mostly shows that it is futile.
            some = evenly_spaced(len(weight), _SAMPLE_ROWS)
            own = {name: part[some] for name, part in parameters.items()}
            nearest = self.round(format, grouped(weight[some], format.group_size), own).flatten(1)
            plain, ours = (
                ((format.matrix(each, own) - weight[some]) @ held_out.mT).norm()
                for each in (nearest, codes[some])
            )
            if plain > 1.02 * ours:
                return codes
        experts, columns, flat = weight.shape[:-2], weight.shape[-1], weight.flatten(0, -2)
        step = len(flat) if experts else max(1, (1 << (19 if weight.is_cpu else 26)) // columns)
        plain, gain = codes.new_empty(flat.shape), weight.new_zeros(experts)
        for rows in (slice(start, start + step) for start in range(0, len(flat), step)):
            own = {name: part[rows] for name, part in parameters.items()}
            nearest = self.round(format, grouped(flat[rows], format.group_size), own)
            plain[rows] = nearest.flatten(1)[:, :columns]
            for sign, each in ((1, plain), (-1, codes.flatten(0, -2))):
                change = (format.matrix(each[rows], own) - flat[rows]).unflatten(0, (*experts, -1))
                gain += sign * (change @ held_out.mT).square().sum(dim=(-2, -1))
        return torch.where(gain[..., None, None] < 0, plain.view(codes.shape), codes)

    def _choose(
        self, job: Job, weight: Tensor, formats: Sequence[Format], factor: HessianFactor | None
    ) -> tuple[list[Format], Tensor | None]:
        """Picks each matrix's column scales and then its format, by output error on a sample of the rows."""
        if job.hessian is None or not (self.config.column_scales or len(formats) > 1):
            return [formats[0]], None
        hessian, sample = job.hessian, weight[..., evenly_spaced(weight.shape[-2], _SAMPLE_ROWS), :]
        error = job.factor.expected_errors if job.factor else output_error

        def best(choices: list[_Choice]) -> Tensor:
            fitted, codes = self._code(job, sample, choices, factor)
            errors = []
            for (format, scale), parameters, part in zip(
                choices, fitted, codes.chunk(len(choices), dim=-2), strict=True
            ):
                restored = format.matrix(part.flatten(0, -2), parameters).reshape(sample.shape)
                change = restored * (1.0 if scale is None else scale) - sample
                errors.append(error(change, hessian).flatten(weight.ndim - 2).sum(dim=-1))
            return torch.stack(errors).argmin(dim=0)

        scale = None
        if self.config.column_scales:
            cost = factor.cost if factor else damped_diagonal(hessian)
            scales = [_storable(each)[..., None, :] for each in self.scale_candidates(weight, cost)]
            places = best([_Choice(formats[0], each) for each in scales])
            scale = torch.stack(scales).take_along_dim(places[None, ..., None, None], dim=0)[0]
        if len(formats) == 1:
            return [formats[0]], scale
        places = best([_Choice(format, scale) for format in formats])
        return [formats[place] for place in places.view(-1).tolist()], scale

    def _code(
        self, job: Job, weight: Tensor, choices: list[_Choice], factor: HessianFactor | None
    ) -> tuple[list[Parameters], Tensor]:
        """Each choice's parameters, and their codes one under the other. They differ in scales or in format."""
        if factor is not None and job.hessian is not None and isinstance(choices[0].format, VectorFormat):
            found = [round_vectors(cast(VectorFormat, f), weight, job.hessian, factor, s) for f, s in choices]
            return [parameters for parameters, _ in found], torch.cat([part for _, part in found], dim=-2)
        size, (rows, columns) = choices[0].format.group_size, weight.shape[-2:]
        scales = [choice.column_scale for choice in choices]
        shared = all(scale is scales[0] for scale in scales)
        fitted, codes = [], []
        for together in [choices] if shared else [[choice] for choice in choices]:
            scale, formats = together[0].column_scale, [choice.format for choice in together]
            groups = grouped((weight if scale is None else weight / scale).flatten(0, -2), size)
            importance = None
            if self.fits_weighted and job.hessian is not None:
                cost = damped_diagonal(job.hessian) * (1.0 if scale is None else scale[..., 0, :].square())
                importance = importance_of(cost, size, rows)
            for format, parameters in zip(formats, self.fit(job, groups, importance, formats), strict=True):
                fitted.append(parameters)
                if factor is None:
                    nearest = self.round(format, groups, parameters).flatten(1)[:, :columns]
                    codes.append(nearest.unflatten(0, weight.shape[:-1]))
        if factor is None:
            return fitted, torch.cat(codes, dim=-2)
        # One pass over the columns serves all the choices.
        levels = Levels.stacked([c.format.levels(p) for c, p in zip(choices, fitted, strict=True)])
        by_row = [scale for scale in scales if scale is not None]
        if len(choices) > 1:
            levels = Levels(
                *(by_expert(part, len(choices), rows) if part.ndim > 1 else part for part in levels)
            )
            by_row = [scale.expand_as(weight) for scale in by_row]
            weight = torch.cat([weight] * len(choices), dim=-2)
        return fitted, factor.round(
            weight, levels, size or columns, torch.cat(by_row, dim=-2) if by_row else None
        )


@functools.lru_cache(256)
def _blank_row(format: Format, columns: int, device: torch.device) -> dict[str, Tensor]:
    ones = grouped(torch.ones(1, columns, device=device), format.group_size)
    codes = torch.zeros(1, columns, dtype=torch.uint8, device=device)
    return format.encode(codes, format.covering(ones.amin(dim=-1), ones.amax(dim=-1)))


def _storable(scale: Tensor) -> Tensor:
    scale = (scale / scale.log().mean(dim=-1, keepdim=True).exp()).clamp(1 / _SCALE_RANGE, _SCALE_RANGE)
    return decode_scale(encode_scale(scale))
