"""What each method is called and accepts, known without importing torch."""

import functools
import hashlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from quant.config.recipe import parse_recipe
from quant.errors import InputError, suggest
from quant.targets.registry import CONTAINERS, DEFAULT_CONTAINER

ENTRY_POINT_GROUP = "quantsweep.methods"
ALL_BITS = (2, 3, 4, 5, 6, 7, 8)


@dataclass(frozen=True)
class MethodInfo:
    """One method, as a spec and a plan see it."""

    implementation: str
    """Its class, as `module:Class`."""
    version: str = "1"
    """Part of `trial_id`. Raise it whenever the method's output changes, or stale rows are reused."""
    earlier_versions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The versions whose rows still export, each with the settings under which today's code does what it did."""
    bits: tuple[int, ...] = ALL_BITS
    settings: frozenset[str] = frozenset()
    """The fields of `MethodConfig` that it accepts, besides `bits`."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Its own defaults for those fields."""
    calibrated: bool = False
    """Whether it needs calibration data whatever its settings."""
    bfloat16_bits: tuple[int, ...] = ()
    """The widths at which it computes in bfloat16, whatever the model's dtype."""
    activations: Mapping[str, str] = field(default_factory=lambda: {"int8": "int8", "fp8": "fp8"})
    """If it takes that setting, each value with the kind of number that the inputs are then rounded to."""
    caches: tuple[str, ...] = ("fp8",)
    """If it takes `kv_cache`, the values of that."""
    required: Mapping[str, str] = field(default_factory=dict)
    """The settings that a spec must give, each with what an error suggests."""
    varies_in_fit: frozenset[str] = frozenset()
    """Uncalibrated trials that differ only in these settings are siblings: one worker can fit them together."""
    fit_cost: Callable[[Any], float] = lambda config: 0
    """From its `MethodConfig` to the time that fitting takes, where plain rounding with its probes takes 1."""
    random: bool = False
    """Whether it draws on the seed whatever its settings."""
    export_format: str = DEFAULT_CONTAINER
    """What `quantsweep export` writes unless it is told otherwise."""
    check: str | None = None
    """A `module:function` that raises `InputError` for a model's folder that it cannot do, without loading torch."""
    program: str | None = None
    """The program that it runs, which its container finds. A hash of that file is part of its trials' ids."""
    plugin: bool = False

    @property
    def holds_template(self) -> bool:
        """Whether its export has the chat templates inside its file of weights."""
        return CONTAINERS[self.export_format].single_file

    @property
    def takes_gguf_template(self) -> bool:
        return CONTAINERS[self.export_format].takes_gguf_template


_ROUNDED = {"rounding", "sequential", "guided", "damping"}
_FITTED = _ROUNDED | {
    "clip",
    "group_size",
    "weighted",
    "column_scales",
    "target_bits",
    "reallocate",
    "tune",
    "tune_batch",
}
_CACHE = frozenset({"kv_cache"})
_SERVED = _CACHE | {"activations", "static_activations", "smoothquant", "served_scales"}
_UNIFORM = _SERVED | {"clip", "group_size", "symmetric", "tune", "tune_batch", "damping", "rotate"}
_GROUPED = _CACHE | {"group_size"}
_FP4 = _CACHE | _ROUNDED | {"activations", "smoothquant", "weighted", "tune", "tune_batch"}

BUILT_IN = {
    "base": MethodInfo("quant.methods.base:Base", bits=()),
    "woq": MethodInfo("quant.methods.woq:Woq", settings=_UNIFORM | _FITTED | {"allowed_bits"}),
    "ao_woq": MethodInfo("quant.methods.ao_woq:AoWoq", bits=(4, 8), settings=_GROUPED, bfloat16_bits=(4,)),
    "comb": MethodInfo(
        "quant.methods.comb:Comb",
        settings=_CACHE | {"function", "params", *_FITTED},
        defaults={"params": "nlr"},
        required={"function": "such as asinh; `quantsweep functions` lists them"},
        varies_in_fit=frozenset({"function", "params", "bits"}),
        fit_cost=lambda config: 3 if parse_recipe(config.params).decay else 1,
    ),
    "hqq": MethodInfo("quant.methods.hqq:Hqq", bits=(4,), settings=_GROUPED, bfloat16_bits=(4,)),
    "nf4": MethodInfo("quant.methods.nf4:Nf4", bits=(4,), settings=_CACHE),
    "fp8": MethodInfo(
        "quant.methods.fp8:Fp8",
        bits=(8,),
        settings=_SERVED | _ROUNDED,
        activations={"fp8": "fp8"},
    ),
    "nvfp4": MethodInfo("quant.methods.fp4:Nvfp4", bits=(4,), settings=_FP4, activations={"fp4": "nvfp4"}),
    "mxfp4": MethodInfo("quant.methods.fp4:Mxfp4", bits=(4,), settings=_FP4, activations={"fp4": "mxfp4"}),
    "gptq": MethodInfo("quant.methods.gptq:Gptq", settings=_UNIFORM, calibrated=True),
    **{
        name: MethodInfo(**fields, export_format=container.name)
        for container in CONTAINERS.values()
        for name, fields in container.methods.items()
    },
    "checkpoint": MethodInfo(
        "quant.methods.checkpoint:Checkpoint",
        version="2",
        bits=(),
        settings=frozenset({"path"}),
        required={"path": "to a GGUF file or a compressed-tensors folder"},
    ),
    "awq": MethodInfo(
        "quant.methods.awq:Awq",
        version="2",
        earlier_versions={"1": {"column_scales": True}},
        settings=(_UNIFORM - {"smoothquant"})
        | {"column_scales", "rounding", "sequential", "guided", "target_bits", "allowed_bits", "reallocate"},
        calibrated=True,
    ),
}


_introduced: dict[str, EntryPoint] = {}


def introduce(name: str, implementation: str) -> None:
    """Makes a planned method known on a node that was sent a plug-in's code, and lacks its entry point."""
    _introduced[name] = EntryPoint(name, implementation, ENTRY_POINT_GROUP)


@functools.cache
def method_info(name: str) -> MethodInfo:
    """A built-in method, or one that an installed package offers through its entry point."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    installed = {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}
    if name not in (offered := _introduced | installed):
        raise InputError(f"unknown method {name[:80]!r}; {suggest(name, [*BUILT_IN, *sorted(installed)])}")
    try:
        cls = offered[name].load()
        # An edit to the class's file must not be served the scores of the code before it.
        source = hashlib.sha256(Path(inspect.getfile(cls)).read_bytes()).hexdigest()[:12]
        return MethodInfo(
            f"{cls.__module__}:{cls.__qualname__}",
            version=f"{cls.version}+{source}",
            bits=tuple(cls.supported_bits),
            settings=frozenset({"options", *cls.settings}),
            calibrated=cls.calibrated,
            plugin=True,
        )
    except Exception as error:
        raise InputError(f"the method {name!r} ({offered[name].value}) does not load: {error!r}") from error
