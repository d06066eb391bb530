"""Tells whether a checkpoint's weights are the original's, apart from rounding and folded scales.

AWQ and SmoothQuant multiply a matrix's columns by scales, and divide the norm or the rows before it by the same.
So each matrix is compared after a scale has been fitted to each row and column, and a norm may differ only if
the columns of a matrix make up for it. What is left must look like rounding: of its size, and without the low
rank of a merged LoRA.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from quant.targets.foreign import Encoding, ForeignCheckpoint

_ROWS = 512  # of each matrix are compared
_HALF_NOISE = 2**-9  # the error of rounding to bfloat16, which any checkpoint may have gone through
# Times that of plain rounding. GPTQ trades a larger error in the weights for a smaller one in the output.
_MOST_ERROR = 3.0
_LEAST_COSINE = 0.35
_MOST_STRUCTURE = 1.8  # GPTQ's error has one or two strong directions, but leaves the fourth under 1.5


@dataclass(frozen=True)
class _Comparison:
    """One matrix against its original."""

    cosine: float
    excess: float
    """Its typical error, over that which its encoding explains."""
    column_scales: Tensor
    structure: float = 0.0
    """The fourth singular value of its error's signs, over the largest that random signs have."""


@torch.no_grad()
def difference(model: Any, checkpoint: ForeignCheckpoint) -> str | None:
    """Says how the checkpoint differs from the model by more than quantization explains, if it does."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    head = model.get_output_embeddings()
    matrices: dict[str, _Comparison] = {}
    norms: dict[str, tuple[Tensor, Tensor]] = {}
    for name, parameter in model.named_parameters():
        ours, theirs, encoding = parameter.detach(), checkpoint.read(name), checkpoint.encodings.get(name)
        if "bias" in name.rpartition(".")[2] or not ours.ndim:
            continue  # folding and bias correction both change them
        if ours.ndim > 3:
            continue  # a vision tower's convolution
        if ours.ndim == 1:
            if _changed(ours := ours.cpu().float(), theirs := theirs.float()):
                norms[name] = ours, theirs
            continue
        owner = model.get_submodule(name.rpartition(".")[0])
        if ours.ndim == 3:  # the first of a tensor of experts stands for the others
            ours, theirs = ours[0], theirs[0]
        if type(owner).__name__ == "Conv1D" or getattr(owner, "is_transposed", False):
            ours, theirs = ours.T, theirs.T
        ours, theirs = _sample(ours), _sample(theirs)
        rounded = bool(encoding and encoding.noise)
        if id(parameter) in tables and not rounded and _changed(ours, theirs):
            return f"its {name} is not quantized, yet differs from the model's"
        matrices[name] = found = _compare(ours, theirs, encoding)
        if not rounded and found.excess > _MOST_ERROR:
            return f"its {name} is not quantized, yet differs from the model's"
    if not checkpoint.tied:
        name = next(f"{path}.weight" for path, module in model.named_modules() if module is head)
        pair = _sample(head.weight), _sample(checkpoint.read(name))
        matrices[name] = _compare(*pair, checkpoint.encodings.get(name))

    quantized = [found for name, found in matrices.items() if name in checkpoint.encodings]
    if quantized and median(found.cosine for found in quantized) < _LEAST_COSINE:
        return "its weights have the model's shapes, but are unrelated to the model's"
    if quantized and (excess := median(found.excess for found in quantized)) > _MOST_ERROR:
        return f"its weights are {excess:.1f} times as far from the model's as their rounding explains"
    if sum(found.structure > _MOST_STRUCTURE for found in quantized) > max(1, len(quantized) / 8):
        return "its weights differ from the model's by a change of low rank, as a fine-tune's do"
    if len(unexplained := _unexplained(norms, matrices)) > len(norms) / 2:
        return f"its {unexplained[0]} differs from the model's, and no folded scale makes up for that"
    return None


def _sample(matrix: Tensor) -> Tensor:
    return matrix[:: max(1, len(matrix) // _ROWS)].cpu().float()


def _changed(ours: Tensor, theirs: Tensor) -> bool:
    """Whether more than a few values differ by more than a cast to 16 bits would make them."""
    return (~torch.isclose(theirs, ours, rtol=2**-8 * 1.2, atol=1e-7)).float().mean().item() > 0.01


def _compare(ours: Tensor, theirs: Tensor, encoding: Encoding | None) -> _Comparison:
    columns = torch.ones(ours.shape[1])
    product, square = ours * theirs, ours.square()
    for _ in range(8):  # alternating least squares
        rows = product @ columns / (square @ columns.square()).clamp(min=1e-30)
        columns = rows @ product / (rows.square() @ square).clamp(min=1e-30)
    fitted = rows[:, None] * ours * columns
    size = theirs.square().mean().sqrt().item()
    if not size:
        return _Comparison(1.0, 0.0, columns)
    cosine = (fitted.norm() / theirs.norm()).item()  # the fit is a projection
    # The median passes over clipped outliers. Pruning moves the weights that it keeps by any amount.
    pruned = (theirs == 0).float().mean().item() > 0.45
    error = 0.0 if pruned else 1.48 * (theirs - fitted).abs().median().item() / size
    noise = encoding.noise if encoding else 0.0
    # Very coarse levels leave an error that follows the weights, and so has their structure.
    structure = _structure(theirs - fitted) if noise and cosine > 0.95 and not pruned else 0.0
    return _Comparison(cosine, error / (noise + _HALF_NOISE), columns, structure)


def _structure(error: Tensor) -> float:
    signs = error[:_ROWS].sign()
    if min(signs.shape) < 16:
        return 0.0
    return torch.linalg.eigvalsh(signs @ signs.T)[-4].sqrt().item() / sum(size**0.5 for size in signs.shape)


def _unexplained(
    norms: Mapping[str, tuple[Tensor, Tensor]], matrices: Mapping[str, _Comparison]
) -> list[str]:
    """The changed norms for which no matrix of the same block has columns that changed the other way."""
    scales = defaultdict(list)
    for name, found in matrices.items():
        scales[_block(name), len(found.column_scales)].append(found.column_scales)
    return [
        name
        for name, (ours, theirs) in norms.items()
        if (readers := scales[_block(name), len(ours)])
        # Gemma's norms multiply by one more than their weight.
        and not any(_may_cancel((ours + one) / (theirs + one), each) for each in readers for one in (0, 1))
    ]


def _block(name: str) -> str:
    return found[0] if (found := re.match(r".*?\.\d+\.", name)) else ""


def _may_cancel(wanted: Tensor, found: Tensor) -> bool:
    """Whether the column scales that were found follow those that a fold implies, or are too noisy to tell."""
    x, y = wanted.abs().log(), found.abs().log()
    usable = x.isfinite() & y.isfinite()
    x, y = (part[usable] - part[usable].mean() for part in (x, y))
    if len(x) < 3 or not (spread := x.square().sum()):
        return True
    slope = x @ y / spread
    stderr = ((y - slope * x).square().sum() / (len(x) - 2) / spread).sqrt()
    return bool(slope + 3 * stderr > 0.5)
