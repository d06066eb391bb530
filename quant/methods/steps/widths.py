"""The step that gives each layer a width under `target_bits`."""

import functools
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from quant.algorithms.allocation import Option, allocate
from quant.algorithms.calibration.reach import named
from quant.algorithms.calibration.sources import Batch
from quant.data.corpus import evenly_spaced
from quant.errors import UnsupportedError
from quant.methods.codebook import CodebookMethod
from quant.methods.contract import Job, Method
from quant.methods.work import Work
from quant.models.layers import Layer
from quant.targets.compressed.schemes import fused_name

_HARM_ROWS = 64


def allocate_widths(method: Method, work: Work) -> None:
    """Weighs each layer's output error at one width by the sensitivity of its rows.

    That harm falls with the square of the number of steps between the levels. A layer whose harm the data
    cannot tell starts from a safe width, and gets only such further bits as the others have no use for.
    """
    layers, calibration, target = work.layers, work.calibration, method.config.target_bits
    if target is None or method.widths or not isinstance(method, CodebookMethod):
        return
    if table := next((layer for layer in layers if layer.kind == "embedding"), None):
        raise UnsupportedError(f"target_bits cannot weigh the embedding {table.name}")
    fisher = calibration.sensitivities(work.original, layers, method.seed)
    allowed, widths = method.config.allowed_bits, method.allowed_widths
    tried = min(widths, key=lambda bits: abs(bits - round(target)))

    def weigh(batch: Batch) -> list[Tensor]:
        weights = [work.original.weight(layer) for layer, _ in batch]
        rows = torch.tensor(evenly_spaced(len(weights[0]), _HARM_ROWS), device="cpu").to(weights[0].device)
        jobs = [
            Job(layer, weight[rows], tried, found.hessian, found.factor)
            for weight, (layer, found) in zip(weights, batch, strict=True)
        ]
        harms = []
        for (layer, found), weight, job, stored in zip(
            batch, weights, jobs, method.quantize_together(jobs), strict=True
        ):
            # A row's error goes with its size, which is known for the rows outside the sample too.
            error = found.factor.expected_errors(stored.restore() - job.weight, found.hessian).sum(dim=1)
            relative = error / job.weight.square().sum().clamp(min=1e-30)
            harms.append((relative @ fisher[layer] @ weight.square().sum(dim=1))[None])
        return harms

    row_bytes = functools.cache(lambda format, columns: format.row_bytes(columns))

    def size(layer: Layer, bits: int) -> int:
        row = row_bytes(method.formats(layer, bits)[0], layer.columns)
        return 8 * (layer.rows * row + 2 * layer.columns * method.config.column_scales)

    about = ["widths", tried, method.harm_identity]
    found = calibration.derived(about, work.original, layers, method.config.damping, weigh)
    harms = {layer: harm.item() for layer, harm in found.items()}
    options = {
        layer: [
            Option(size(layer, b), harm * work.corrections.get(layer, 1.0) * (2**b - 1) ** -2) for b in widths
        ]
        for layer, harm in harms.items()
    }
    count = sum(layer.rows * layer.columns for layer in layers)
    if (least := sum(each[0].size for each in options.values()) / count) > target:
        raise UnsupportedError(f"target_bits is {target}, but {widths[0]}-bit codes take {least:.3f} here")
    felt = torch.stack([fisher[layer].any() for layer in layers]).tolist()
    unreached = calibration.reach.unreached
    unknown = [layer for layer, known in zip(layers, felt, strict=True) if layer in unreached or not known]
    # Layers that must have one width are weighed together, under the first of them.
    leaders: dict[str, Layer] = {}
    names = {
        layer: fused_name(layer.path, layer.kind == "experts") if allowed else layer.name for layer in options
    }
    for layer, name in names.items():
        if (leader := leaders.setdefault(name, layer)) is not layer:
            pairs = zip(options[leader], options.pop(layer), strict=True)
            options[leader] = [Option(a.size + b.size, a.harm + b.harm) for a, b in pairs]
    unweighed = set(options) - {leaders[names[layer]] for layer in set(layers) - set(unknown)}
    unknown = [layer for layer in unknown if leaders[names[layer]] in unweighed]
    first = dict.fromkeys(layers, 0)
    if unknown:
        most = max(index for index, bits in enumerate(widths) if index == 0 or bits <= math.ceil(target))
        safe = _safe_option(options, unweighed, target * count, most)
        for layer in unweighed:
            first[layer], options[layer] = safe, [Option(size, 0.0) for size, _ in options[layer][safe:]]
        method.notes.append(
            f"Calibration could not weigh {named(unknown)}, so each keeps at least {widths[safe]} bits."
        )
    chosen = allocate(options, target * count)
    method.widths = {
        layer.name: widths[first[leaders[name]] + chosen[leaders[name]]] for layer, name in names.items()
    }
    work.expected = {
        layer: harm * (2 ** method.widths[layer.name] - 1) ** -2 for layer, harm in harms.items()
    }


def _safe_option(
    options: Mapping[Layer, Sequence[Option]], unknown: set[Layer], budget: float, most: int
) -> int:
    """The widest option that all layers could have at once, or up to `most` while the others can still have that."""

    def fits(theirs: int, others: int) -> bool:
        return sum(each[theirs if key in unknown else others].size for key, each in options.items()) <= budget

    even = max(index for index in range(most + 1) if index == 0 or fits(index, index))
    return max(index for index in range(even, most + 1) if index == even or fits(index, even))
