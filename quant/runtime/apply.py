"""Quantizing a model that is already in memory."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError
from torch import Tensor, nn

from quant.algorithms.calibration.shared import Calibration
from quant.config import Kernel, LayerSelection, MethodConfig
from quant.errors import InputError
from quant.methods.contract import method_class
from quant.models.original import Original
from quant.models.swap import shallow_copy
from quant.models.ties import correct_tie
from quant.runtime.pipeline import quantize_layers
from quant.runtime.tokens import token_batches


def quantize(
    model: nn.Module,
    method: str = "woq",
    *,
    layers: LayerSelection | Mapping[str, Sequence[str]] | None = None,
    calibration: Tensor | Sequence[Mapping[str, Tensor]] | None = None,
    seed: int = 0,
    kernel: Kernel = "auto",
    **settings: Any,
) -> nn.Module:
    """A quantized copy of a model, on the same device. The model is unchanged, and shares what is not quantized.

    Args:
        model: A transformers model, or any module built from `nn.Linear`.
        method: A method's name, as in a spec.
        layers: `include` and `skip` patterns, as in a spec.
        calibration: For calibrated methods, token ids [windows, tokens] or a list of the model's inputs.
        seed: Seeds the methods that draw random numbers.
        kernel: As `eval.kernel` in a spec.
        **settings: One value for each setting of the method, such as `bits=4, group_size=64`.
    """
    try:
        config = MethodConfig(method=method, **settings)
        selection = LayerSelection.model_validate(layers or {})
    except ValidationError as error:
        causes = (
            ": ".join([*map(str, e["loc"]), e["msg"].removeprefix("Value error, ")]) for e in error.errors()
        )
        raise InputError("; ".join(causes)) from None
    data = None
    if config.calibrated:
        if calibration is None or not len(calibration):
            raise InputError(f"{config.label} {config.params_label} needs `calibration` data")
        data = Calibration(token_batches(calibration) if isinstance(calibration, Tensor) else calibration)
        _check_tokens(model, data.batches)

    like = next(model.parameters())
    correct_tie(model := shallow_copy(model).eval())
    original = Original(model, like.dtype, like.dtype, like.device)
    chosen = method_class(config)(config, like.device, like.dtype, seed, kernel)
    found = chosen.select(model, selection)
    return quantize_layers(original, found, chosen, data).model(original)


def _check_tokens(model: Any, batches: Sequence[Mapping[str, Tensor]]) -> None:
    """On CUDA, an id outside the embeddings would end in a fault that names nothing."""
    for ids in (batch["input_ids"] for batch in batches if "input_ids" in batch):
        if known := getattr(getattr(model, "get_input_embeddings", lambda: None)(), "num_embeddings", 0):
            for token in ids[(ids < 0) | (ids >= known)][:1].tolist():
                raise InputError(
                    f"calibration has the token id {token}, but the model knows 0 to {known - 1}"
                )
