"""The candidates for a runtime that loads compressed-tensors."""

import math
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from quant.config import MethodConfig
from quant.errors import InputError, UnsupportedError
from quant.targets.base import Verdict, noted_causes
from quant.targets.compressed import COMPRESSED
from quant.targets.compressed.container import Compressed
from quant.targets.compressed.layout import CompressedLayout
from quant.targets.compressed.leaving import leave_misfits
from quant.targets.compressed.schemes import Scheme
from quant.targets.container import Plan, Shipment
from quant.targets.menu import Entry, Menu, Shapes

_WIDTHS = (2, 3, 4, 5, 6, 8)
_GROUPS = (128, 64, 32)
_USUAL_DAMPING = 0.01  # that of the paper on GPTQ, and of llm-compressor
_HEADER_BYTES = 4096  # a safetensors header grows with the digits of its offsets
# The schemes whose matrix products run in the narrow type itself. A server loads each only where that is so.
_FAST: tuple[Entry, ...] = (
    {"method": "nvfp4", "weighted": True, "rounding": "gptq", "activations": "fp4"},
    {"method": "fp8", "rounding": "gptq", "activations": "fp8"},
    {"method": "woq", "bits": 8, "rounding": "gptq", "activations": "int8", "smoothquant": 0.5},
)


class _Export(NamedTuple):
    file_bytes: int
    verdict: Verdict
    bits_per_weight: float = 0.0
    """As `target_bits` counts them."""


class CompressedMenu(Menu):
    usual_name = "W4A16 with GPTQ"

    def __init__(self, skeleton: Shapes, runtime: str, local: bool, gpu: int | None = None) -> None:
        self._skeleton, self._runtime, self._gpu = skeleton, runtime, gpu
        self._exports: dict[str, _Export] = {}
        record = next(each for each in COMPRESSED.runtimes if each.name == runtime)
        options = product((*_GROUPS, None), (False, True))
        leave_misfits(skeleton, record, [Scheme("int", 4, size, symmetric) for size, symmetric in options])
        self.weights = sum(layer.rows * layer.columns for layer in skeleton.layers)
        widths = {layer.columns for layer in skeleton.layers}
        groups: list[int | None] = [size for size in _GROUPS if not any(width % size for width in widths)]
        schemes = [
            {"group_size": size, "symmetric": symmetric}
            for size, symmetric in product(groups or [None], (False, True))
        ]
        self._schemes = [scheme for scheme in schemes if self._loads(_weighted(scheme) | {"bits": 4})]
        if not self._schemes:
            verdict = self._export(_weighted(schemes[-1]) | {"bits": 4}).verdict
            causes = " ".join([*verdict.notes, *noted_causes(" ".join(verdict.unnoted), runtime)])
            if needs := verdict.loads.get(runtime):
                raise InputError(
                    f"{runtime} needs {needs.hardware[0]} for this model, and that GPU is SM{gpu}"
                )
            raise InputError(f"{runtime} loads no quantized export of this model. {causes}")
        first = next(filter(self._fills, self._schemes), None)
        self._schemes.sort(key=lambda scheme: scheme is not first)
        usual = {
            "method": "gptq",
            "bits": 4,
            "group_size": self._schemes[0]["group_size"],
            "served_scales": True,
            "damping": _USUAL_DAMPING,
        }
        self.usual = usual if self._loads(usual) else None
        self.usual_bytes = self._export(self.usual or _weighted(self._schemes[0]) | {"bits": 4}).file_bytes
        low, high = (end.file_bytes for end in self._ends(self._schemes[0]))
        # Where the runtime takes nothing below 4 bits, the usual choice is the smallest.
        self.smallest_bytes = max(low, min(low + 2 * _HEADER_BYTES, self.usual_bytes))
        self.largest_bytes = high + 2 * _HEADER_BYTES

    def filling(self, size: int) -> Entry:
        entry = self._mixed(_awq(self._schemes[0]), self._schemes[0], size)
        assert entry is not None
        return entry

    def within(self, budget: int) -> list[Entry]:
        entries: list[Entry | None] = []
        for scheme in self._schemes:
            entries += [self._mixed(method(scheme), scheme, budget) for method in (_awq, _weighted)]
            # Where a model's layers are all about as sensitive, one width may do as well.
            uniform = (_awq(scheme) | {"bits": bits} for bits in reversed(self._widths(scheme)))
            entries.append(next((each for each in uniform if self._export(each).file_bytes <= budget), None))
        fp4 = {"method": "nvfp4", "weighted": True, "rounding": "gptq"}
        entries.append(fp4 if self._loads(fp4) and self._export(fp4).file_bytes <= budget else None)
        return [entry for entry in entries if entry is not None]

    def fast(self) -> list[tuple[Entry, int]]:
        latent = any(layer.path.endswith(".kv_b_proj") for layer in self._skeleton.layers)
        caches: list[Entry] = [{}] if latent else [{}, {"kv_cache": "fp8"}]
        entries = (scheme | cache for scheme, cache in product(_FAST, caches))
        return [(entry, self._export(entry).file_bytes) for entry in entries if self._loads(entry)]

    def _fills(self, scheme: Entry) -> bool:
        """Whether it can fill a size, which takes several widths, down to that of the usual choice."""
        widths = self._widths(scheme)
        return len(widths) > 1 and (scheme["symmetric"] or widths[0] < 4)

    def _mixed(self, method: Entry, scheme: Entry, size: int) -> Entry | None:
        """A file's size is linear in its stored bits per weight, so two widths give the bits for any size."""
        low, high = self._ends(scheme)
        widths, room = self._widths(scheme), size - _HEADER_BYTES - low.file_bytes
        if size >= high.file_bytes:
            return method | {"bits": widths[-1]}
        if room <= 0:
            return method | {"bits": widths[0]} if size >= low.file_bytes else None
        slope = (high.bits_per_weight - low.bits_per_weight) / (high.file_bytes - low.file_bytes)
        bits = min(9.0, math.floor(1000 * (low.bits_per_weight + room * slope)) / 1000)
        if bits <= low.bits_per_weight:
            return method | {"bits": widths[0]}
        return method | {"target_bits": bits, "allowed_bits": "+".join(map(str, widths))}

    def _ends(self, scheme: Entry) -> tuple[_Export, _Export]:
        widths = self._widths(scheme)
        low, high = (self._export(_weighted(scheme) | {"bits": bits}) for bits in (widths[0], widths[-1]))
        return low, high

    def _widths(self, scheme: Entry) -> list[int]:
        return [bits for bits in _WIDTHS if self._loads(_weighted(scheme) | {"bits": bits})]

    def _loads(self, entry: Entry) -> bool:
        needs = self._export(entry).verdict.loads.get(self._runtime)
        return needs is not None and (self._gpu is None or needs.met_by(self._gpu))

    def _export(self, entry: Entry) -> _Export:
        if entry["method"] == "awq":  # its scales are folded away, so it stores what `woq` does
            entry = entry | _weighted({})
        if (key := MethodConfig(**entry).model_dump_json()) not in self._exports:
            self._exports[key] = self._planned(entry)
        return self._exports[key]

    def _planned(self, entry: Entry) -> _Export:
        try:
            shipment = self._skeleton.blank(entry)
            plan = _with_rounded_inputs(shipment) if "activations" in entry else Compressed().plan(shipment)
        except UnsupportedError as cause:
            return _Export(0, Verdict({}, (f"It has no compressed-tensors export, because {cause}.",)))
        assert plan is not None
        stored = sum(each.rows * each.format.row_bytes(each.columns) for each in shipment.weights.values())
        return _Export(*plan, 8 * stored / self.weights)


def _with_rounded_inputs(blank: Shipment) -> Plan:
    """Blank weights lack the rounding of their inputs and of the cache, which calibration gives them."""
    layout = CompressedLayout.of(blank.model, blank.export_dtype, blank.held_dtype)
    config, model = blank.config, layout.model
    inputs: Entry = {"activations": config.activation_number, "static": config.static_inputs}
    layers = [replace(each, scheme=each.scheme and replace(each.scheme, **inputs)) for each in model.layers]
    served = replace(model, layers=layers, kv_cache=config.kv_cache != "none")
    return Plan(layout.file_bytes(), Verdict.of(COMPRESSED.runtimes, served))


def _awq(scheme: Entry) -> Entry:
    return {"method": "awq", **scheme, "rounding": "gptq"}


def _weighted(scheme: Entry) -> Entry:
    return {"method": "woq", **scheme, "weighted": True, "rounding": "gptq", "served_scales": True}
