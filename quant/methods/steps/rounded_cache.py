"""Rounded tensors on the node's disk, each under the hash of what made it.

A file holds what is rounded at once: one layer, or a batch of experts. It depends on no other file and is written
whole or not at all, so any worker may add any of them at any time.
"""

import contextlib
import functools
import json
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quant.config import disk
from quant.config.trial import digest
from quant.crew import Later, fetch
from quant.formats.base import CodedWeight, Format
from quant.formats.kernels.trust import note_again, noting
from quant.methods.codebook import CodebookMethod
from quant.methods.contract import Job, Method, Sharing
from quant.methods.work import Work
from quant.models.cached_tensors import (
    fingerprint,
    host_copy,
    keep_tensors,
    recall_description,
    recall_tensors,
)
from quant.models.layers import Layer
from quant.progress import advance
from quant.stored import DenseWeight, StoredWeight


@contextlib.contextmanager
def rounded_cache(method: Method, work: Work) -> Iterator["RoundedCache | None"]:
    """The cache for one rounding of all the layers, if the method shares its tensors."""
    if method.sharing is None or not isinstance(method, CodebookMethod):
        yield None
        return
    with disk.in_background() as submit:
        yield RoundedCache(method, method.sharing, work, submit)


class RoundedCache:
    """Gives the work the layers that some trial has rounded, and keeps those that this one rounds."""

    def __init__(
        self,
        method: CodebookMethod,
        sharing: Sharing,
        work: Work,
        submit: Later,
    ) -> None:
        self._method, self._sharing, self._work, self.submit = method, sharing, work, submit
        self._key = digest([sharing.key, method.rounding_identity, [layer.name for layer in work.layers]])
        self._paths: dict[tuple[Layer, ...], Path] = {}
        self.has_room = False

    def begin(self) -> None:
        """Recalls the layers that need no statistics now, and makes room for the others.

        Experts are not among them: their sums depend on the batch, which is known only with its statistics.
        """
        layers, budget = self._work.layers, self._sharing.budget_bytes
        found = {layer for layer in layers if layer.kind != "experts" and self.recall([layer])}
        row_bytes = functools.cache(
            lambda format, columns: format.row_bytes(columns) if format else 2 * columns
        )
        sizes = {
            layer: layer.rows * row_bytes(self._method.chosen_format(layer), layer.columns)
            for layer in layers
        }
        if (size := sum(sizes[layer] for layer in layers if layer not in found)) and sum(
            sizes.values()
        ) <= budget:
            self.has_room = disk.make_room(self._sharing.folder, size, budget - size, yielding=True)

    def name(self, layer: Layer) -> str:
        """What the layer's stored form depends on."""
        return self._path([layer]).stem

    def recall(self, layers: Sequence[Layer], anywhere: bool = False) -> bool:
        """Stores the layers in the work, if they were rounded together from these very matrices.

        They are looked for on this node, unless it is known that they are `anywhere`.
        """
        method, work, path = self._method, self._work, self._path(layers)
        if (anywhere and not fetch(path)) or (found := recall_tensors(path)) is None:
            return False
        tensors, about = found[0], json.loads(found[1])
        weights = [work.original.weight(layer) for layer in layers]
        if not torch.equal(_sketch(list(map(work.transformed, layers, weights))), tensors["sketch"]):
            return False
        with contextlib.suppress(OSError):
            os.utime(path)
        note_again(about["notes"])
        for layer, weight in zip(layers, weights, strict=True):
            advance(len(work.weights), len(work.layers))
            own = about["layers"][layer.name]
            parts = {
                name: tensors[f"{layer.name}:{name}"].to(method.device, copy=True) for name in own["parts"]
            }
            if own["format"] is None:
                stored: StoredWeight = DenseWeight(parts["matrix"])
            else:
                stored = self._formats(layer)[own["format"]].stored(
                    layer.columns, parts, kernel=method.kernel
                )
            stored.kernel = own["kernel"]
            work.store(layer, stored, weight)
            if own["unreached"]:
                work.calibration.reach.unreached.add(layer)
        self._sharing.files.update(dict.fromkeys(layers, path))
        self._sharing.seconds.setdefault(path, about["seconds"])
        return True

    def quantize_together(self, jobs: Sequence[Job]) -> list[StoredWeight]:
        """As the method's. The results are written in the background."""
        start, notes = time.perf_counter(), dict[str, str]()
        with noting(notes):
            found = self._method.quantize_together(jobs)
        note_again(notes)
        if not self.has_room:
            return found
        layers = [job.layer for job in jobs]
        tensors, described = {"sketch": _sketch([job.weight for job in jobs])}, {}
        for layer, stored in zip(layers, found, strict=True):
            parts = dict(stored.named_buffers())
            tensors |= {f"{layer.name}:{name}": host_copy(part) for name, part in parts.items()}
            described[layer.name] = {
                "parts": list(parts),
                "format": self._formats(layer).index(stored.format)
                if isinstance(stored, CodedWeight)
                else None,
                "kernel": stored.kernel,
                "unreached": layer in self._work.calibration.reach.unreached,
            }
        about = {"layers": described, "notes": notes, "seconds": time.perf_counter() - start}
        self.submit(functools.partial(_write, path := self._path(layers), tensors, about))
        self._sharing.files.update(dict.fromkeys(layers, path))
        self._sharing.seconds[path] = 0.0
        return found

    def _formats(self, layer: Layer) -> Sequence[Format]:
        return self._method.formats(layer, self._method.bits_of(layer))

    def _path(self, layers: Sequence[Layer]) -> Path:
        if (key := tuple(layers)) not in self._paths:
            name = digest([self._key, *map(self._identity, layers)])
            self._paths[key] = self._sharing.folder / f"rounded-{name}.safetensors"
        return self._paths[key]

    def _identity(self, layer: Layer) -> list[object]:
        formats = [*map(repr, self._formats(layer))]
        return [repr(layer), self._method.bits_of(layer), formats, self._work.changes(layer)]


def held_in(path: Path) -> dict[str, str]:
    """The `fingerprint` of each `layer:part` that a file says it holds."""
    try:
        return dict(json.loads(recall_description(path) or "")["fingerprints"])
    except (ValueError, KeyError, TypeError):
        return {}


def _write(path: Path, tensors: dict[str, Tensor], about: dict[str, Any]) -> None:
    fingerprints = {name: fingerprint(part) for name, part in tensors.items()}
    keep_tensors(path, tensors, json.dumps(about | {"fingerprints": fingerprints}))


def _sketch(matrices: Sequence[Tensor]) -> Tensor:
    """A number for each row that tells it from other rows, so that no matrix need leave the device to be compared.

    The key names the model already. This guards against a file of weights that was written while it was mapped.
    """
    probe = torch.arange(matrices[0].shape[1], device=matrices[0].device).float().cos()
    return torch.cat([matrix @ probe for matrix in matrices]).cpu()
