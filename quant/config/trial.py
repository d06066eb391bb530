"""One trial with nothing left to default, and the two hashes that name it. Imports no torch."""

import hashlib
import json
from typing import Any, Literal

from pydantic import Field

from quant.config.catalog import method_info
from quant.config.method import MethodConfig
from quant.config.model import ResolvedModel
from quant.config.settings import (
    DTYPE_BITS,
    CalibrationConfig,
    DatasetConfig,
    DatasetStart,
    Dtype,
    EvalConfig,
    Frozen,
    LayerSelection,
)
from quant.errors import InputError

DEFAULT_WINDOW = 2048
GGUF_TEMPLATE = "gguf_template"
"""A key of `Trial.inputs`."""
# Raise it when a change alters what a measurement means: stored rows are then measured again.
PROTOCOL_VERSION = 1


def canonical_json(value: Any) -> str:
    """JSON with one spelling for each value."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)


def digest(value: Any) -> str:
    """A short, stable hash of JSON data."""
    return hashlib.sha256(canonical_json(value).encode()).hexdigest()[:16]


class Trial(Frozen):
    """Everything that decides a row. Its JSON is the row's `settings` column. Build it with `make_trial`."""

    model: ResolvedModel
    dataset: DatasetStart | DatasetConfig
    dataset_fingerprint: str
    calibration: CalibrationConfig | None = None
    calibration_fingerprint: str | None = None
    method: MethodConfig
    method_version: str
    implementation: str
    """The method's class, as `module:Class`: a worker may have a plug-in's code but not its entry point."""
    layers: LayerSelection = LayerSelection()
    eval: EvalConfig
    dtype: Dtype
    device: Literal["cpu", "cuda"]
    seed: int = 0
    inputs: dict[str, str] = Field(default_factory=dict)
    """Hashes of whatever else it reads, such as a checkpoint that was quantized elsewhere."""
    logits_dtype: Literal["float32"] | None = None
    """Set where the model computes in 16 bits, so that the id differs from that of format 1's rounded logits."""
    held_out: bool = False
    """Whether its Hessians leave windows out to check by. Rows of results format 1 and 2 used them all."""

    @property
    def protocol(self) -> str:
        """The `protocol` column: rows with the same protocol, dataset and dtype can be compared."""
        return canonical_json(self.eval.changed())

    @property
    def trial_id(self) -> str:
        """The hash of what is measured, whatever it is called."""
        calibration = self.calibration and [self.calibration_fingerprint, self.calibration.windows]
        content: list[Any] = [self.model.fingerprint, self.dataset_fingerprint, calibration]
        content += [self.inputs] if self.inputs else []
        logits = [self.logits_dtype] if self.logits_dtype else []
        marks = logits + ["held out"] * self.held_out
        return digest([PROTOCOL_VERSION, content, self.method_version, self._settings(), self.seed, *marks])

    def trial_key(self, device_name: str) -> str:
        """The hash that follows this trial while the checkpoint, the data or the libraries change."""
        labels = [self.model.name, self.dataset.name, self.calibration_label, self.params_label]
        return digest([labels, self._settings(), device_name])

    def _settings(self) -> list[Any]:
        return [self.method.changed(), self.layers.changed(), self.eval.changed(), self.dtype]

    @property
    def fit_key(self) -> tuple[Any, ...] | None:
        """Equal for siblings, which one worker can fit together. It is None for a trial that shares no fit."""
        varying = method_info(self.method.method).varies_in_fit
        if not varying or self.calibration is not None:
            return None
        shared = self.method.model_dump_json(exclude=set(varying))
        return self.model.fingerprint, self.dtype, self.layers, shared

    @property
    def untuned(self) -> "Trial":
        """The same trial without `tune`."""
        method = self.method.model_copy(update={"tune": 0, "tune_batch": 1})
        unused = {} if method.calibrated else {"calibration": None, "calibration_fingerprint": None}
        held_out = self.held_out and method.needs_hessians
        return self.model_copy(update={"method": method, "held_out": held_out, **unused})

    @property
    def calibration_label(self) -> str | None:
        """The `calibration` column: the data's name and how many windows of it are used."""
        if self.calibration is None:
            return None
        source = self.calibration
        name = (source.path or self.dataset.name).rstrip("/").rpartition("/")[
            2
        ] + "+mixed" * self.dataset.blend
        return ":".join(filter(None, [name, source.config, source.split, source.column, str(source.windows)]))

    @property
    def params_label(self) -> str:
        """The `params` column."""
        layers = self.layers.changed()
        return (
            self.method.params_label
            + (f"_l{digest(layers)[:6]}" if layers else "")
            + (f"_s{self.seed}" if self.seed and self.method.random else "")
        )

    @property
    def nominal_bits(self) -> int | None:
        """The `bits` column, or None where only the measurement can tell (`target_bits`)."""
        return self.method.nominal_bits if self.method.quantizes else DTYPE_BITS[self.dtype]


def make_trial(
    model: ResolvedModel,
    dataset: DatasetConfig,
    dataset_fingerprint: str,
    method: MethodConfig,
    *,
    device: Literal["cpu", "cuda"],
    eval: EvalConfig | None = None,
    layers: LayerSelection | None = None,
    calibration: CalibrationConfig | None = None,
    calibration_fingerprint: str | None = None,
    seed: int = 0,
    inputs: dict[str, str] | None = None,
    chats: bool = False,
) -> Trial:
    """Fills in defaults and drops settings that do not apply, so that equal work gets equal ids.

    `chats` says whether the scored data is conversations.
    """
    if method.calibrated and calibration_fingerprint is None:
        raise InputError(f"{method.label} {method.params_label} needs calibration data")
    dtype = model.dtype or default_dtype(model, device)
    in_16_bits = DTYPE_BITS[dtype] == 16 or method.bits in method_info(method.method).bfloat16_bits
    if model.gguf_fingerprint and method_info(method.method).takes_gguf_template:
        inputs = {**(inputs or {}), GGUF_TEMPLATE: model.gguf_fingerprint}
    return Trial(
        model=model,
        dataset=dataset,
        dataset_fingerprint=dataset_fingerprint,
        calibration=(calibration or CalibrationConfig()) if method.calibrated else None,
        calibration_fingerprint=calibration_fingerprint if method.calibrated else None,
        method=method,
        method_version=method_info(method.method).version,
        implementation=method_info(method.method).implementation,
        layers=layers if layers and method.quantizes and not method.path else LayerSelection(),
        eval=resolve_eval(eval or EvalConfig(), model, device, chats),
        dtype=dtype,
        device=device,
        seed=seed,
        inputs=inputs or {},
        logits_dtype="float32" if in_16_bits else None,
        held_out=method.needs_hessians,
    )


def default_dtype(model: ResolvedModel, device: str) -> Dtype:
    """Float32 on the CPU. On CUDA it is the 16-bit type that config.json names, or else bfloat16."""
    if device != "cuda":
        return "float32"
    return "float16" if model.config_dtype == "float16" else "bfloat16"


def resolve_eval(settings: EvalConfig, model: ResolvedModel, device: str, chats: bool = False) -> EvalConfig:
    """The protocol as it applies to one model on one device."""
    if device != "cuda" and (settings.cuda_graphs or settings.kernel == "triton"):
        asked = "cuda_graphs" if settings.cuda_graphs else "kernel: triton"
        raise InputError(f"eval.{asked} needs a CUDA device, and this sweep runs on the CPU")
    if not chats:
        settings = settings.model_copy(update={"score": "assistant"})
    if not settings.answers:
        settings = settings.model_copy(update={"answer_tokens": EvalConfig().answer_tokens})
    if model.kind == "speech":
        return EvalConfig(**settings.model_dump(include={"max_samples", "language", "kernel", "cuda_graphs"}))
    limit = model.max_positions
    window = settings.window or min(DEFAULT_WINDOW, limit or DEFAULT_WINDOW)
    if limit is not None and window > limit:
        raise InputError(f"eval.window is {window}, but {model.name} takes at most {limit} tokens")
    if settings.max_tokens is not None and settings.max_tokens < window:
        raise InputError(
            f"eval.max_tokens is {settings.max_tokens}, less than one window of {window} tokens for "
            f"{model.name}; raise it or set a smaller eval.window"
        )
    max_tokens = settings.max_tokens and settings.max_tokens // window * window
    max_samples = settings.max_samples if chats else None
    return settings.model_copy(
        update={"window": window, "max_tokens": max_tokens, "max_samples": max_samples, "language": "en"}
    )
