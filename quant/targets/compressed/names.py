"""The names that a checkpoint gives a model's tensors, and those by which runtimes look for a layer's scheme."""

import copy
import re
from typing import Any

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from quant.models.towers import language_path
from quant.models.whole import published_conversions

# vLLM matches these layers against the config under a name that neither a checkpoint nor transformers has.
_IN_VLLM = {
    "granitemoehybrid": (r"\.mamba\.", ".mixer."),
    "gemma3n_text": (r"model\.(?=altup_projections|per_layer_model_projection)", "model.self_decoder."),
}


def renamed(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tensors as published checkpoints hold them, however the model was loaded."""
    model = copy.copy(model)
    model._weight_conversions = published_conversions(model)
    return revert_weight_conversion(model, tensors)


def aliases(model: Any, names: list[str]) -> list[str]:
    """These layers' names, followed by the others that a runtime may know them by.

    transformers loads an image-and-text model's language model either inside it or by itself.
    """
    found = list(names)
    if language := language_path(model):
        inside = (name.removeprefix(f"{language}.") for name in names if name.startswith(f"{language}."))
        found += [name if name.startswith(("model.", "lm_head")) else f"model.{name}" for name in inside]
    if change := _IN_VLLM.get(model.config.get_text_config().model_type):
        found += [re.sub(*change, name) for name in names]
    # Where Gemma 4's keys serve as values, vLLM still asks for the scheme of all three projections.
    keys = tuple(
        f".{'.'.join(path.split('.')[-2:])}.k_proj"
        for path, module in model.named_modules()
        if hasattr(module, "k_proj") and getattr(module, "v_proj", module) is None
    )
    found += [f"{name.removesuffix('k_proj')}v_proj" for name in found if name.endswith(keys)]
    return list(dict.fromkeys(found))
