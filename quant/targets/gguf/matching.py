"""Finds the model's rows in a template's tensors by their content, whatever the converter named or moved."""

import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from quant.targets.gguf.arranging import as_rows
from quant.targets.gguf.listing import is_transposed, language_parameters
from quant.targets.gguf.tensors import PLUS_ONE, GgufTensor, block_of, is_quantizable

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_ROUNDING = 1.25 * 2**-8  # either side may have been rounded to 16 bits
_CHUNK = 1 << 22  # weights that are compared at once
_SAMPLE_ROWS = 16
_NEAR = 0.9  # rows with this cosine are one row, before and after training


class Matches(NamedTuple):
    """What a template holds of a model."""

    tensors: list[GgufTensor]
    """Its vectors and matrices that are the model's own. The matrices' parameters are in no other tensor."""
    retrained: str | None
    """A tensor that is near a parameter, and yet is not that parameter."""
    share: float
    """That of the model's matrices' weights which were found."""


class _Source:
    """One of the model's matrices. A row's key is the signs of 64 of its weights, which no rounding changes."""

    def __init__(self, name: str, value: Tensor, transposed: bool) -> None:
        self.name, self.value, self.transposed = name, value.detach(), transposed
        self.width = value.shape[-2 if transposed else -1]
        self.count = value.numel() // self.width

    @cached_property
    def rows(self) -> Tensor:
        return as_rows(self.value.cpu(), self.transposed, self.width)

    @cached_property
    def keys(self) -> np.ndarray:
        return _keys(self.rows)


def shape_of(tensor: gguf.ReaderTensor) -> tuple[int, ...]:
    return tuple(map(int, tensor.shape[::-1]))


def values_of(tensor: gguf.ReaderTensor) -> Tensor:
    """A floating-point tensor of a file. It stays on the disk, and must not be written to."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that it is read-only
        data = torch.from_numpy(tensor.data).view(_DTYPES[tensor.tensor_type.name])
    return data.view(shape_of(tensor))


def match(model: Any, held: Iterable[gguf.ReaderTensor]) -> Matches:
    """Looks for each tensor among the parameters of the block with the same number."""
    parameters: dict[int | None, dict[str, Tensor]] = defaultdict(dict)
    for name, plain, value in language_parameters(model):
        parameters[block_of(plain)][name] = value
    blocks: dict[int | None, dict[str, Tensor]] = defaultdict(dict)
    for tensor in (tensor for tensor in held if tensor.tensor_type.name in _DTYPES):
        blocks[block_of(tensor.name)][tensor.name] = values_of(tensor)
    tensors: list[GgufTensor] = []
    retrained: list[str] = []
    found = total = 0
    for block, own in parameters.items():
        sources = [_Source(n, value, is_transposed(model, n)) for n, value in own.items() if value.ndim > 1]
        vectors = {name: value.detach().cpu().float() for name, value in own.items() if value.ndim == 1}
        found_here = {
            name: _vector(name, value.float(), vectors) if value.ndim == 1 else _matrix(name, value, sources)
            for name, value in blocks[block].items()
        }
        copies = [copy for copy in found_here.values() if copy]
        seen, placed = _seen_rows(copies, sources), {copy.parameter for copy in copies}
        loose = [source.rows for source in sources if not seen[source.name].all()]
        loose_vectors = [_centred(value) for name, value in vectors.items() if name not in placed]
        for name, value in blocks[block].items():
            if found_here[name] is None and value.ndim > 1:
                retrained += [name] * _is_near(value.flatten(0, -2), loose)
            elif found_here[name] is None and "norm" in name:
                retrained += [name] * _is_near(_centred(value), loose_vectors)
        found += sum(int(seen[source.name].sum()) * source.width for source in sources)
        total += sum(source.value.numel() for source in sources)
        # A converter may drop the last rows of the embeddings, which no token has.
        partial = {name for name, rows in seen.items() if not rows.all() and block is not None}
        tensors += _whole(copies, partial)
    return Matches(tensors, next(iter(retrained), None), found / max(1, total))


def _centred(norm: Tensor) -> Tensor:
    """A norm's weights as one row, without any constant that a converter has added."""
    return (norm.float() - norm.float().mean())[None]


def _whole(copies: list[GgufTensor], spoilt: set[str]) -> list[GgufTensor]:
    """Leaves out the matrices with a parameter of which some rows are in a tensor that is not quantized."""
    matrices = [copy for copy in copies if len(copy.shape) > 1]
    while True:
        left = {n for m in matrices if not m.quantized or spoilt & {*m.parameters} for n in m.parameters}
        if left <= spoilt:
            return [copy for copy in copies if not spoilt & {*copy.parameters}]
        spoilt = spoilt | left


def _seen_rows(copies: Sequence[GgufTensor], sources: Sequence[_Source]) -> dict[str, np.ndarray]:
    seen = {source.name: np.zeros(source.count, bool) for source in sources}
    for copy in (copy for copy in copies if len(copy.shape) > 1):
        counts = [len(seen[name]) for name in copy.parameters]
        taken = np.zeros(sum(counts), bool)
        taken[copy.row_order()] = True
        for name, part in zip(copy.parameters, np.split(taken, np.cumsum(counts)[:-1]), strict=True):
            seen[name] |= part
    return seen


def _vector(name: str, value: Tensor, vectors: Mapping[str, Tensor]) -> GgufTensor | None:
    """Only folded scales change a vector, and so one that could be either of two parameters needs neither."""
    found = [
        GgufTensor(name, parameter, tuple(value.shape), False, change=change)
        for parameter, own in vectors.items()
        for change in (None, PLUS_ONE)
        if own.shape == value.shape and _same(change.undone(value) if change else value, own).all()
    ]
    return found[0] if len(found) == 1 else None


def _matrix(name: str, value: Tensor, sources: Sequence[_Source]) -> GgufTensor | None:
    if name.endswith(".bias"):  # that of experts, which no trial changes
        return None
    shape, rows = tuple(value.shape), value.flatten(0, -2)
    keys, alike = _keys(rows), [source for source in sources if source.width == shape[-1]]

    def copy(used: Sequence[_Source], order: np.ndarray | None) -> GgufTensor:
        first, *others = (source.name for source in used)
        quantized = is_quantizable(name, shape)
        return GgufTensor(name, first, shape, quantized, used[0].transposed, order, others=tuple(others))

    for source in alike:  # most are in their order
        if np.array_equal(source.keys[: len(keys)], keys) and _all_same(rows, source.rows[: len(keys)]):
            return copy([source], None if source.count == len(keys) else np.arange(len(keys)))
    shared = {source: int(np.isin(source.keys, keys).sum()) for source in alike}
    # Rows of zeros are found anywhere, so the fewest parameters that have all the rows are taken.
    used: list[_Source] = []
    missing = keys
    for source in sorted(alike, key=shared.__getitem__, reverse=True):
        if len(left := missing[~np.isin(missing, source.keys)]) < len(missing):
            used, missing = [*used, source], left
    if len(missing) or len({source.transposed for source in used}) > 1:
        return None
    used.sort(key=alike.index)
    pool = used[0].rows if len(used) == 1 else torch.cat([source.rows for source in used])
    order = _order(rows, keys, pool, np.concatenate([source.keys for source in used]))
    return copy(used, order) if _all_same(rows, pool, order) else None


def _order(rows: Tensor, keys: np.ndarray, pool: Tensor, pool_keys: np.ndarray) -> np.ndarray:
    """Each row's place in the pool. Of several with its key, it takes the first that is the same and still free."""
    ranked = pool_keys.argsort(kind="stable")
    first, last = (np.searchsorted(pool_keys[ranked], keys, side) for side in ("left", "right"))  # type: ignore[call-overload]
    order, taken = ranked[first], np.zeros(len(pool), bool)
    for row in np.flatnonzero(last - first > 1):
        rivals = ranked[first[row] : last[row]]
        tried = itertools.chain(rivals[~taken[rivals]], rivals[taken[rivals]])
        order[row] = next((place for place in tried if _same(rows[row], pool[place]).all()), rivals[0])
        taken[order[row]] = True
    return order.astype(np.int32)


def _keys(rows: Tensor) -> np.ndarray:
    columns = torch.linspace(0, rows.shape[1] - 1, 64).long()
    return np.ascontiguousarray(np.packbits(rows[:, columns].signbit().numpy(), axis=1)).view(np.uint64)[:, 0]


def _same(theirs: Tensor, ours: Tensor) -> Tensor:
    return torch.isclose(theirs.float(), ours.float(), rtol=_ROUNDING, atol=2e-7)


def _all_same(rows: Tensor, pool: Tensor, order: np.ndarray | None = None) -> bool:
    step = max(1, _CHUNK // rows.shape[1])
    parts = (slice(start, start + step) for start in range(0, len(rows), step))
    return all(_same(rows[part], pool[part if order is None else order[part]]).all() for part in parts)


def _is_near(rows: Tensor, matrices: Sequence[Tensor]) -> bool:
    """Whether most of a sample of rows nearly point as rows of these matrices do, and some do not quite.

    A converter that scales a matrix keeps the direction of its rows, and one that moves columns leaves no likeness.
    """
    sample = torch.nn.functional.normalize(rows[:: math.ceil(len(rows) / _SAMPLE_ROWS)].double(), dim=1)
    best = torch.zeros(len(sample), dtype=torch.float64)
    for matrix in (each for each in matrices if each.shape[1] == rows.shape[1] >= 32):
        for part in matrix.split(max(1, _CHUNK // matrix.shape[1])):
            cosines = sample @ torch.nn.functional.normalize(part.double(), dim=1).T
            best = torch.maximum(best, cosines.amax(dim=1))
    near = best[best > _NEAR]
    return len(near) > len(sample) / 2 and bool(near.min() < 1 - _ROUNDING**2 / 4)
