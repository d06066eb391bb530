"""The hf format holds the restored weights as a plain checkpoint, which loads without quantsweep."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from quant.config import MethodConfig
from quant.config.trial import Trial
from quant.errors import InputError
from quant.formats.activations import WithRoundedInputs
from quant.models.kv_cache import quantized_caches
from quant.models.loading import auto_class
from quant.models.modules import QuantizedExperts, quantized_modules, stored_in, unquantized
from quant.models.mtp import mtp_heads
from quant.models.parts import fill, without_weights
from quant.models.whole import published_conversions, with_towers
from quant.targets.container import HERE, Container, code_block

_WEIGHTS_ONLY = (
    "the hf format holds weights alone, and this model also quantizes its activations or its KV cache; "
    "use the compressed-tensors or packed format"
)


class Plain(Container):
    note = (
        "The weights are restored from their codes: this checkpoint has the quantized model's quality, "
        "and the original's size and speed."
    )

    def check(self, config: MethodConfig, row: Mapping[str, Any]) -> None:
        if {config.activations, config.kv_cache} != {"none"}:
            raise InputError(_WEIGHTS_ONLY)

    def write(self, model: Any, folder: Path, trial: Trial | None) -> None:
        if quantized_caches(model) or any(isinstance(each, WithRoundedInputs) for each in model.modules()):
            raise InputError(_WEIGHTS_ONLY)
        tensors = unquantized(model)
        restored: dict[int, Tensor] = {}
        for path, layer in quantized_modules(model).items():
            fused, key = isinstance(layer, QuantizedExperts), id(stored_in(layer)[0])
            if key not in restored:
                restored[key] = (layer.tensor() if fused else layer.weight).cpu().contiguous()  # type: ignore[operator]
            tensors[path if fused else f"{path}.weight"] = restored[key]
        plain = plain_copy(model, tensors)
        plain.save_pretrained(folder, state_dict=plain.state_dict() | dict(mtp_heads(model).tensors()))

    def usage(self, model: Any, folder: Path) -> list[str]:
        return [loading_code(with_towers(model))]


def loading_code(model: Any, dtype: str | None = None, unpacked: bool = False) -> str:
    """How transformers loads an export. One in compressed-tensors may have to be `unpacked` at once."""
    auto = auto_class(
        "speech" if model.config.is_encoder_decoder else "text", model.config, whole=True
    ).__name__
    options = ", quantization_config=unpacked" * unpacked + f', dtype="{dtype}"' * bool(dtype)
    return code_block(
        "python",
        f"from transformers import {auto}{', CompressedTensorsConfig' * unpacked}",
        "",
        *["unpacked = CompressedTensorsConfig(dequantize=True)"] * unpacked,
        f'model = {auto}.from_pretrained("{HERE}"{options})',
    )


def plain_copy(model: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Builds a plain transformers model around these tensors, so that it saves them in its own names and layouts."""
    config = copy.deepcopy(model.config)
    # Where only one of a tied pair is quantized, tying them again on loading would discard the other.
    if not _head_is_tied(model):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    with without_weights():
        plain = type(model)._from_config(config, dtype=model.dtype)
    fill(plain, tensors)
    plain._weight_conversions = published_conversions(plain)
    return plain


def _head_is_tied(model: Any) -> bool:
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    table, head = (end.stored if hasattr(end, "stored") else getattr(end, "weight", None) for end in ends)
    return table is head
