"""The hf format holds the restored weights as a plain checkpoint, which loads without quantsweep."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from quant.models.modules import QuantizedExperts, quantized_modules, stored_in, unquantized
from quant.models.parts import fill, without_weights
from quant.targets.packed.container import require_weights_only


def write_hf(model: Any, folder: Path) -> None:
    require_weights_only(model)
    tensors = unquantized(model)
    restored: dict[int, Tensor] = {}
    for path, layer in quantized_modules(model).items():
        fused, key = isinstance(layer, QuantizedExperts), id(stored_in(layer)[0])
        if key not in restored:
            restored[key] = (layer.tensor() if fused else layer.weight).cpu().contiguous()  # type: ignore[operator]
        tensors[path if fused else f"{path}.weight"] = restored[key]
    plain_copy(model, tensors).save_pretrained(folder)


def plain_copy(model: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Builds a plain transformers model around these tensors, so that it saves them in its own names and layouts."""
    config = copy.deepcopy(model.config)
    # Where only one of a tied pair is quantized, tying them again on loading would discard the other.
    if not _head_is_tied(model):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    with without_weights():
        plain = type(model)._from_config(config, dtype=model.dtype)
    fill(plain, tensors)
    return plain


def _head_is_tied(model: Any) -> bool:
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    table, head = (end.stored if hasattr(end, "stored") else getattr(end, "weight", None) for end in ends)
    return table is head
