"""Which trials `auto` lets compete for a goal. Their sizes come from the model's shapes alone."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any

from orchestrator.choice.goal import Goal, OutOfReachError
from quant.config import MethodConfig
from quant.config.gguf_types import BLOCK_TYPES, MIX_NAMES, canonical_mix
from quant.errors import InputError

if TYPE_CHECKING:
    from quant.runtime.skeleton import Export, Skeleton

Entry = dict[str, Any]
"""An entry of a spec's `methods`, with one value for each setting."""

_MIXES = 12  # how many of llama.cpp's own mixes compete, from the largest that fits down
_RUNGS_PER_BIT = 6  # KL falls fourfold with each bit, and so by a fifth with each rung
_WIDTHS = (2, 3, 4, 5, 6, 8)
_GROUPS = (128, 64, 32)
_USUAL_DAMPING = 0.01  # that of the paper on GPTQ, and of llm-compressor
_HEADER_BYTES = 4096  # a safetensors header grows with the digits of its offsets


@dataclass(frozen=True)
class Candidates:
    """The entries of a search, and those of them that are scored in full for comparison."""

    goal: Goal
    """It has a limit, even if the user gave none."""
    entries: list[Entry]
    usual: Entry | None
    """The runtime's usual choice, unless it does not load that of this model."""
    usual_name: str
    trade_off: list[Entry]
    """Without a limit from the user, a smaller and a larger file show what other limits would give."""


def choose_candidates(skeleton: "Skeleton", goal: Goal, has_llama_quantize: bool = False) -> Candidates:
    """Raises `OutOfReachError` if even the smallest file is too large."""
    gguf = goal.runtime == "llama.cpp"
    menu = _Gguf(skeleton, has_llama_quantize) if gguf else _Compressed(skeleton, goal.runtime)
    usual_bytes = menu.usual_bytes
    limited = goal.or_size(_megabytes(usual_bytes))
    budget = math.inf if limited.max_size_mb is None else round(limited.max_size_mb * 1e6)
    if budget < menu.smallest_bytes:
        raise OutOfReachError(
            f"Nothing fits in {goal.max_size_mb:,.12g} MB. The closest is the smallest file that {goal.runtime} "
            f"loads of this model, which takes {_megabytes(menu.smallest_bytes):,.12g} MB."
        )
    one_bit = menu.weights // 8
    if goal.max_kl is None:
        entries = menu.within(int(budget))
    else:
        top = int(min(budget, menu.largest_bytes))
        sizes = [*range(menu.smallest_bytes, top, max(1000, one_bit // _RUNGS_PER_BIT)), top]
        entries = [menu.filling(size) for size in sizes]
    neighbours = (max(menu.smallest_bytes, usual_bytes - one_bit), usual_bytes + one_bit)
    trade_off = [] if goal.has_limit else [menu.filling(size) for size in neighbours if size != usual_bytes]
    everything = [*entries, *trade_off, *filter(None, [menu.usual])]
    distinct = {MethodConfig(**entry).model_dump_json(): entry for entry in everything}
    return Candidates(limited, list(distinct.values()), menu.usual, menu.usual_name, trade_off)


def _megabytes(size: int) -> float:
    """Rounds up to a whole kilobyte."""
    return -(-size // 1000) / 1000


class _Menu(ABC):
    """What one kind of file can hold."""

    usual: Entry | None
    usual_name: str
    usual_bytes: int
    smallest_bytes: int
    largest_bytes: int
    weights: int
    """The number of weights that are quantized."""

    @abstractmethod
    def filling(self, size: int) -> Entry:
        """The trial that spends this many bytes where they remove the most KL."""

    @abstractmethod
    def within(self, budget: int) -> list[Entry]:
        """The trials that may have the lowest KL within this many bytes."""


class _Gguf(_Menu):
    usual_name = "Q4_K_M"

    def __init__(self, skeleton: "Skeleton", has_llama_quantize: bool) -> None:
        self._skeleton, self.weights = skeleton, skeleton.parameters
        self.usual = {
            "method": "llama_quantize" if has_llama_quantize else "imatrix",
            "type": self.usual_name,
        }
        self.usual_bytes, _ = skeleton.gguf_mix(self.usual_name)
        self.smallest_bytes = 1000 * -(-skeleton.smallest_gguf_bytes() // 1000)
        self.largest_bytes = max(self.smallest_bytes, skeleton.gguf_mix("Q8_0")[0])

    def filling(self, size: int) -> Entry:
        return {"method": "gguf", "target_mb": size // 1000 / 1000, "fold_scales": True}

    def within(self, budget: int) -> list[Entry]:
        names = dict.fromkeys([self.usual_name, *map(canonical_mix, MIX_NAMES)])
        mixes: list[Entry] = [{"type": name} for name in names]
        mixes += [{"type": name, "pure": True} for name in BLOCK_TYPES]
        distinct: dict[tuple[int, tuple[str, ...]], Entry] = {}
        for mix in mixes:  # where a width makes types fall back, several names give the same file
            distinct.setdefault(self._skeleton.gguf_mix(canonical_mix(mix["type"]), "pure" in mix), mix)
        fitting = sorted((key for key in distinct if key[0] <= budget), reverse=True)[:_MIXES]
        return [
            self.filling(budget),
            *({"method": "gguf", **distinct[key], "fold_scales": True} for key in fitting),
        ]


class _Compressed(_Menu):
    usual_name = "W4A16 with GPTQ"

    def __init__(self, skeleton: "Skeleton", runtime: str) -> None:
        self._skeleton, self._runtime = skeleton, runtime
        self._exports: dict[str, Export] = {}
        self.weights = sum(layer.rows * layer.columns for layer in skeleton.layers)
        widths = {layer.columns for layer in skeleton.layers}
        groups: list[int | None] = [size for size in _GROUPS if not any(width % size for width in widths)]
        schemes = [
            {"group_size": size, "symmetric": symmetric}
            for size, symmetric in product(groups or [None], (False, True))
        ]
        self._schemes = [scheme for scheme in schemes if self._loads(_weighted(scheme) | {"bits": 4})]
        if not self._schemes:
            causes = " ".join(self._export(_weighted(schemes[-1]) | {"bits": 4}).notes)
            raise InputError(f"{runtime} loads no quantized export of this model. {causes}")
        usual = {
            "method": "gptq",
            "bits": 4,
            "group_size": self._schemes[0]["group_size"],
            "served_scales": True,
            "damping": _USUAL_DAMPING,
        }
        self.usual = usual if self._loads(usual) else None
        self.usual_bytes = self._export(self.usual or _weighted(self._schemes[0]) | {"bits": 4}).file_bytes
        self.smallest_bytes = self._ends(self._schemes[0])[0].file_bytes + 2 * _HEADER_BYTES
        self.largest_bytes = self._ends(self._schemes[0])[1].file_bytes + 2 * _HEADER_BYTES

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

    def _ends(self, scheme: Entry) -> tuple["Export", "Export"]:
        widths = self._widths(scheme)
        low, high = (self._export(_weighted(scheme) | {"bits": bits}) for bits in (widths[0], widths[-1]))
        return low, high

    def _widths(self, scheme: Entry) -> list[int]:
        return [bits for bits in _WIDTHS if self._loads(_weighted(scheme) | {"bits": bits})]

    def _loads(self, entry: Entry) -> bool:
        return any(name.partition(" (")[0] == self._runtime for name in self._export(entry).runs_on)

    def _export(self, entry: Entry) -> "Export":
        if entry["method"] == "awq":  # its scales are folded away, so it stores what `woq` does
            entry = entry | _weighted({})
        config = MethodConfig(**entry)
        if (key := config.model_dump_json()) not in self._exports:
            self._exports[key] = self._skeleton.compressed(config)
        return self._exports[key]


def _awq(scheme: Entry) -> Entry:
    return {"method": "awq", **scheme, "rounding": "gptq"}


def _weighted(scheme: Entry) -> Entry:
    return {"method": "woq", **scheme, "weighted": True, "rounding": "gptq", "served_scales": True}
