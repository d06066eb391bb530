"""What the user asks of `auto`, checked before the model is read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from orchestrator.choice.goal import Goal
from quant.errors import InputError
from quant.targets.base import Runtime
from quant.targets.registry import RUNTIMES

_LARGEST_LIMIT = 1e9
_MOST_SIZES = 32
_USUAL_CONTEXT = 8192
_UNITS = {"mb": 10**6, "gb": 10**9, "tb": 10**12, "mib": 2**20, "gib": 2**30, "tib": 2**40}


@dataclass(frozen=True)
class Request:
    """A goal, and the wishes that only the model's shapes can turn into one."""

    goal: Goal
    sizes_mb: tuple[float, ...] = ()
    bits: tuple[float, ...] = ()
    family: bool = False
    """With any of these three, each size gets a pick of its own."""
    memory: int | None = None
    """The bytes that serving it may take."""
    context: int | None = None
    gpu: int | None = None
    """Its compute capability."""

    @classmethod
    def of_flags(
        cls,
        runtime: str,
        sizes_mb: Sequence[float],
        bits: Sequence[float],
        max_kl: float | None,
        family: bool,
        fit: str | None,
        context: int | None,
        gpu: str | None,
        fastest: bool,
    ) -> Self:
        """Refuses flags that contradict each other, or that mean nothing to the runtime."""
        record = RUNTIMES[runtime]
        for flag, limits in (("--max-size-mb", sizes_mb), ("--max-bits", bits), ("--max-kl", [max_kl])):
            for limit in limits:
                if limit is not None and not 0 < limit <= _LARGEST_LIMIT:
                    raise InputError(
                        f"{flag} is {limit:g}; it must be a number above 0, and at most {_LARGEST_LIMIT:g}"
                    )
        sizes_mb, bits = (tuple(sorted(set(each))) for each in (sizes_mb, bits))
        several = family or len(sizes_mb) > 1 or len(bits) > 1
        if len(sizes_mb) + len(bits) > _MOST_SIZES:
            raise InputError(f"give at most {_MOST_SIZES} sizes")
        if several and (max_kl or fastest):
            raise InputError("several sizes each get the lowest KL; leave out --max-kl and --prefer")
        if fit is not None and not record.memory:
            raise InputError(
                f"--fit goes with --for {_having('memory')}. What {record.title} takes beside the weights cannot "
                "be foreseen here, so give the weights' share as --max-size-mb"
            )
        if fit is not None and (family or sizes_mb or bits or max_kl):
            raise InputError(
                "--fit sets the size; leave out --max-size-mb, --max-bits, --max-kl and --family"
            )
        if context and fit is None and not several:
            raise InputError("--context goes with --fit, or with several sizes")
        if (gpu is not None or fastest) and not record.gpus:
            raise InputError(f"--gpu and --prefer throughput go with --for {_having('gpus')}")
        if fastest and gpu is None:
            raise InputError("what is fastest depends on the GPU; name it, as in --gpu H100")
        capability = None if gpu is None else _capability(gpu, record)
        if several:
            return cls(Goal(runtime), sizes_mb, bits, family, None, context, capability)
        goal = Goal(runtime, min(sizes_mb, default=None), max_kl, min(bits, default=None), fastest=fastest)
        return cls(goal, memory=None if fit is None else parse_memory(fit), context=context, gpu=capability)

    @property
    def several(self) -> bool:
        return bool(self.sizes_mb or self.bits or self.family)

    @property
    def is_plain(self) -> bool:
        """Whether it leaves the size to the runtime's usual choice."""
        return not (self.goal.has_limit or self.goal.fastest or self.several or self.memory)

    @property
    def words(self) -> list[str]:
        """Tell it from other requests with the same limits in their goals."""
        words = [
            self.family and "family",
            self.sizes_mb and "+".join(f"{size:.12g}" for size in self.sizes_mb) + "MB",
            self.bits and "+".join(f"{bits:.12g}" for bits in self.bits) + "bits",
            self.memory and f"fit{self.memory / 1e9:.12g}GB",
            self.context and f"ctx{self.context}",
            self.gpu and f"SM{self.gpu}",
            self.goal.fastest and "throughput",
        ]
        return [word for word in words if isinstance(word, str)]

    def for_model(self, name: str, longest: int | None) -> Self:
        """Settles the context, for a model that reads at most `longest` tokens."""
        if self.context and longest and self.context > longest:
            raise InputError(f"--context is {self.context}, but {name} reads at most {longest} tokens")
        return replace(self, context=self.context or min(_USUAL_CONTEXT, longest or _USUAL_CONTEXT))


def parse_memory(text: str) -> int:
    """
    >>> parse_memory("8GB"), parse_memory("1.5 gib")
    (8000000000, 1610612736)
    """
    found = re.fullmatch(rf"(\d{{1,9}}(?:\.\d+)?) *({'|'.join(_UNITS)})", text.strip().lower())
    if not found or not (size := round(float(found[1]) * _UNITS[found[2]])):
        raise InputError(f"--fit is {text[:80]!r}; give an amount of memory, such as 8GB, 24GiB or 500MB")
    return size


def describe_memory(size: float) -> str:
    """
    >>> [describe_memory(size) for size in (8e9, 7_991_000_000, 143_200_000, 1500)]
    ['8 GB', '7.991 GB', '143.2 MB', '0.0015 MB']
    """
    return f"{size / 1e9:.4g} GB" if size >= 1e9 else f"{size / 1e6:.4g} MB"


def _capability(gpu: str, runtime: Runtime) -> int:
    """Takes a name as nvidia-smi gives it too, such as `NVIDIA H100 80GB HBM3`."""
    if found := re.fullmatch(r"sm_?([1-9]\d{1,2})", gpu.strip().lower()):
        return int(found[1])
    words = re.findall(r"[A-Z0-9]+", gpu.upper())
    for length in (3, 2, 1):
        for start in range(len(words)):
            if (name := "".join(words[start : start + length])) in runtime.gpus:
                return runtime.gpus[name]
    raise InputError(
        f"--gpu is {gpu[:80]!r}; give its compute capability, such as SM90, or one of {', '.join(runtime.gpus)}"
    )


def _having(field: str) -> str:
    return " or ".join(name for name, runtime in RUNTIMES.items() if getattr(runtime, field))
