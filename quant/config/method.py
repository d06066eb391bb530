"""The settings of one method, and the labels that follow from them. Imports no torch."""

from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

import quant.config.functions as pool
from quant.config.catalog import ALL_BITS, method_info
from quant.config.gguf_types import canonical_mix
from quant.config.recipe import parse_recipe
from quant.config.settings import Frozen
from quant.errors import InputError


class MethodConfig(Frozen):
    """One method with one value for each of its settings."""

    method: str
    bits: int | None = None
    """The code width. None for `base`, and with `target_bits`."""
    clip: float = Field(default=0.0, ge=0.0, lt=0.5)
    """Saturates each row at the (1 − clip) quantile of its magnitudes."""
    group_size: int | None = Field(default=None, ge=8, le=65536, multiple_of=8)
    """Weights that share their parameters. None is a whole row, or the method's own choice."""
    symmetric: bool = True
    function: str | None = None
    """A name of the pool, a composition, or `auto`."""
    params: str | None = None
    """The recipe of `comb`."""
    weighted: bool = False
    """Weighs each column's error by its mean squared input."""
    rounding: Literal["nearest", "gptq"] = "nearest"
    damping: float | None = Field(default=None, ge=1e-4, le=1e4)
    """The share of a Hessian's mean diagonal that GPTQ adds to it. By default, held-out windows choose how much."""
    sequential: bool = False
    """Takes each layer's statistics behind the layers already quantized, and corrects their error."""
    guided: bool = False
    """With `sequential`, weighs each calibration token by the loss's gradient at the layer's output."""
    reallocate: bool = False
    """Spends `target_bits` or `target_mb` a second time, by the KL that the first allocation is measured to have."""
    column_scales: bool = False
    """Keeps one 16-bit scale per input column, so that important columns get finer steps."""
    fold_scales: bool = False
    """Evens out each layer's inputs by scales that are folded into the norm or the layer before it."""
    target_bits: float | None = Field(default=None, gt=2.0, le=9.0)
    """A budget of stored bits per weight, within which each layer gets its own width."""
    type: str | None = None
    """Of `gguf`: a block type or a mix, by the name that llama-quantize gives it."""
    pure: bool = False
    """Gives every tensor the `type` itself, where llama-quantize would give some of them more bits."""
    target_mb: float | None = Field(default=None, gt=0.0)
    """A budget for the whole file, within which each tensor gets its own type."""
    tune: int = Field(default=0, ge=0, le=100_000)
    """The steps for which the scales are trained to match the original's output."""
    tune_batch: int = Field(default=1, ge=1, le=64)
    """The windows of each of those steps, which several workers can share."""
    allowed_bits: str | None = None
    """The widths that `target_bits` chooses among, such as `4+8`. Layers that a server fuses then get one width."""
    activations: Literal["none", "int8", "fp8", "fp4"] = "none"
    """What the inputs of the quantized layers are rounded to."""
    static_activations: bool = False
    """Gives each layer's inputs one scale from calibration, where otherwise each token gets its own."""
    smoothquant: float = Field(default=0.0, ge=0.0, le=1.0)
    """The strength with which the inputs' outliers are moved into the weights. 0 is off, and true is 0.5."""
    rotate: bool = False
    """Spreads outliers by random rotations of the residual stream and of the values, which fold into the weights."""
    kv_cache: Literal["none", "fp8", "q8_0", "q4_0"] = "none"
    """What attention's keys and values are rounded to. The last two are llama.cpp's, and go with `gguf`."""
    served_scales: bool = False
    """Rounds the scales to the 16-bit type that a server holds them in. The settings for serving all imply it."""
    path: str | None = None
    """Of `checkpoint`: the absolute GGUF file or compressed-tensors folder, or a Hub id."""
    options: dict[str, str | int | float | bool] = Field(default_factory=dict)
    """Settings of a plug-in method."""

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, data: Any) -> Any:
        if not isinstance(data, dict) or not isinstance(data.get("method"), str):
            return data
        try:
            info = method_info(data["method"])
        except InputError:
            return data  # `_known_method` reports it, under its field
        defaults = {**info.defaults, **({"bits": info.bits[0]} if len(info.bits) == 1 else {})}
        if data.get("tune") in (0, "0"):  # so that a grid's untuned trial is the one without either setting
            data = {key: value for key, value in data.items() if key != "tune_batch"}
        return {**data, **{key: value for key, value in defaults.items() if data.get(key) is None}}

    @field_validator("method")
    @classmethod
    def _known_method(cls, method: str) -> str:
        method_info(method)
        return method

    @field_validator("bits")
    @classmethod
    def _supported_bits(cls, bits: int | None, info: ValidationInfo) -> int | None:
        method = info.data.get("method")
        if bits is None or method is None or bits in (supported := method_info(method).bits):
            return bits
        if not supported:
            raise InputError(f"{method} takes no bits")
        nearest = min(supported, key=lambda width: abs(width - bits))
        raise InputError(f"{method} does {', '.join(map(str, supported))} bits; did you mean {nearest}?")

    @field_validator("function")
    @classmethod
    def _canonical_function(cls, function: str | None) -> str | None:
        return None if function is None else pool.canonical(function)

    @field_validator("type")
    @classmethod
    def _known_type(cls, name: str | None) -> str | None:
        return None if name is None else canonical_mix(name.strip().upper())

    @field_validator("activations", "kv_cache", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return (
            "none"
            if value is None or value is False
            else value.strip().lower()
            if isinstance(value, str)
            else value
        )

    @field_validator("smoothquant", mode="before")
    @classmethod
    def _on_or_off(cls, value: Any) -> Any:
        return {"true": 0.5, "false": 0.0, "none": 0.0}.get(str(value).lower(), value)

    @field_validator("allowed_bits", mode="before")
    @classmethod
    def _known_widths(cls, value: Any) -> str | None:
        if value is None or str(value).lower() == "none":
            return None
        widths = sorted({part.strip() for part in str(value).split("+")})
        if len(widths) < 2 or not set(widths) <= set(map(str, ALL_BITS)):
            raise InputError("join two or more widths from 2 to 8 with a plus sign, as in 4+8")
        return "+".join(widths)

    @field_validator("params")
    @classmethod
    def _known_recipe(cls, params: str | None) -> str | None:
        if params is not None:
            parse_recipe(params)
        return params

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        info = method_info(self.method)
        if foreign := sorted(self.changed().keys() - info.settings - {"method", "bits"}):
            accepted = ", ".join(sorted(info.settings | ({"bits"} if info.bits else set()))) or "nothing"
            raise InputError(f"{self.method} does not take {', '.join(foreign)}; it takes {accepted}")
        sizes = [name for name in ("bits", "target_bits", "target_mb") if getattr(self, name) is not None]
        if len(sizes) > 1:
            raise InputError(f"give {sizes[0]} or {sizes[1]}, not both")
        if info.bits and not sizes:
            raise InputError(f"{self.method} needs bits: one or more of {', '.join(map(str, info.bits))}")
        if "target_mb" in info.settings and not info.bits and (self.type is None) == (self.target_mb is None):
            raise InputError(f"{self.method} needs either a type, such as Q4_K_M, or target_mb")
        if self.tune_batch > 1 and not self.tune:
            raise InputError("tune_batch goes with `tune`")
        if self.damping is not None and not self.needs_hessians:
            raise InputError("damping goes with `rounding: gptq`")
        if self.guided and not self.sequential:
            raise InputError("guided goes with `sequential: true`")
        if self.reallocate and self.target_bits is None and self.target_mb is None:
            raise InputError("reallocate goes with a budget: target_bits or target_mb")
        if self.pure and self.type is None:
            raise InputError("pure goes with a type, not with target_mb")
        if self.allowed_bits and self.target_bits is None:
            raise InputError("allowed_bits goes with target_bits")
        if self.activations not in ("none", *info.activations):
            raise InputError(f"{self.method} takes activations: {' or '.join(['none', *info.activations])}")
        if self.kv_cache not in ("none", *info.caches):
            raise InputError(f"{self.method} takes kv_cache: {' or '.join(['none', *info.caches])}")
        if self.activations == "none" and (self.static_activations or self.smoothquant):
            name = "smoothquant" if self.smoothquant else "static_activations"
            raise InputError(
                f"{name} goes with quantized activations, so give `activations: none` an entry of its own"
            )
        for name, hint in info.required.items():
            if getattr(self, name) is None:
                raise InputError(f"{self.method} needs a {name}, {hint}")
        return self

    @property
    def quantizes(self) -> bool:
        """False for `base`, the model as it is."""
        return self.method != "base"

    @property
    def calibrated(self) -> bool:
        """Whether it needs calibration data."""
        return self.needs_hessians or self.static_inputs or self.smoothquant > 0 or self.kv_cache != "none"

    @property
    def activation_number(self) -> str | None:
        """`int8`, `fp8`, `nvfp4` or `mxfp4`, if the inputs are quantized."""
        return method_info(self.method).activations.get(self.activations)

    @property
    def static_inputs(self) -> bool:
        """Whether the inputs have a scale from calibration, as NVFP4's always do beside those of their groups."""
        return self.static_activations or self.activation_number == "nvfp4"

    @property
    def for_serving(self) -> bool:
        """Whether its scales are rounded as a server holds them."""
        rounds = self.activations != "none" or self.kv_cache == "fp8"
        return self.served_scales or bool(self.allowed_bits) or self.rotate or rounds

    @property
    def needs_hessians(self) -> bool:
        """Whether it chooses its weights by the statistics of their inputs."""
        return (
            method_info(self.method).calibrated
            or self.weighted
            or self.rounding == "gptq"
            or self.sequential
            or self.column_scales
            or self.function == pool.AUTO
            or self.target_bits is not None
            or self.tune > 0
        )

    @property
    def random(self) -> bool:
        """Whether its result may depend on the seed."""
        drawn = self.rotate or (self.params is not None and parse_recipe(self.params).random)
        info = method_info(self.method)
        sampled = self.target_bits is not None or self.tune > 0 or self.guided
        return drawn or sampled or info.random or info.plugin

    @property
    def nominal_bits(self) -> int | None:
        """The `bits` column, or None where only the measurement can tell. A GGUF type's is in its name."""
        return int(self.type.removeprefix("I")[1]) if self.type else self.bits

    @property
    def label(self) -> str:
        """The `method` column."""
        return self.method if self.function is None else pool.method_label(self.function)

    @property
    def params_label(self) -> str:
        """The recipe, with a suffix for each setting that has no column in the tables and is off its default."""
        if not self.quantizes:
            return "----"
        words = [
            self.params or self.type or (f"{self.target_mb:.12g}MB" if self.target_mb else "fixed"),
            self.pure and "pure",
            self.path and "/".join(self.path.rstrip("/").split("/")[-2:]),
            self.group_size and f"g{self.group_size}",
            not self.symmetric and "asym",
            self.weighted and "w",
            self.rounding == "gptq" and "gptq",
            self.damping and f"damp{self.damping:.12g}",
            self.sequential and "seq",
            self.guided and "guided",
            self.column_scales and "cs",
            self.fold_scales and "fold",
            self.target_bits and f"tb{self.target_bits}",
            self.allowed_bits,
            self.reallocate and "realloc",
            self.tune and f"tune{self.tune}" + f"x{self.tune_batch}" * (self.tune_batch > 1),
            self.served_scales and "served",
            self.activations != "none" and f"a-{self.activations}",
            self.static_activations and "static",
            self.rotate and "rot",
            self.smoothquant and f"sq{self.smoothquant:.12g}",
            self.kv_cache != "none" and f"kv-{self.kv_cache}",
            *(f"{key}={value}" for key, value in sorted(self.options.items())),
        ]
        return "_".join(word for word in words if isinstance(word, str))
