"""Image-and-text models: where the language model is, and which parts are other towers."""

from itertools import zip_longest
from typing import Any

from torch import nn


def has_towers(config: Any) -> bool:
    """Whether a configuration describes a language model among other parts."""
    return getattr(config, "text_config", None) is not None and not config.is_encoder_decoder


def language_path(model: Any) -> str:
    """The path of the language model, which is empty if there is nothing else."""
    if not has_towers(getattr(model, "config", None)):
        return ""
    wanted, table = type(model.config.text_config), model.get_input_embeddings()
    for path, module in model.named_modules():
        if type(getattr(module, "config", None)) is wanted and table in module.modules():
            return path
    return ""


def tower_of(path: str, language: str) -> str | None:
    """The name of the tower that a module belongs to, or None if it is inside the language model."""
    if not language or path.startswith(f"{language}."):
        return None
    return next(
        (own for own, other in zip_longest(path.split("."), language.split(".")) if own != other), None
    )


def put_language_model(whole: Any, language: Any) -> None:
    """Replaces an image-and-text model's language model and head by those of a causal model."""
    path = language_path(whole)
    alone: nn.Module = (
        language if type(whole.get_submodule(path)) is type(language) else language.get_decoder()
    )
    whole.set_submodule(path, alone)
    if alone is not language:
        whole.set_output_embeddings(language.get_output_embeddings())
    whole.config.text_config = language.config
    whole.generation_config = language.generation_config
