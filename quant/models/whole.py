"""The checkpoint that a model was loaded from, and the towers of it that transformers left out."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange
from transformers.utils import cached_file

from quant.config.model import ResolvedModel
from quant.models.adapter import BASE
from quant.models.dequantizing import plain_checkpoint
from quant.models.files import CONFIG, has_all_weights, read_json
from quant.models.loading import loading_errors, stored_dtype
from quant.models.sources import fetch_model
from quant.models.swap import place, shallow_copy
from quant.models.ties import untie
from quant.models.towers import has_towers, language_path, put_language_model


def source_folder(model: Any) -> Path | None:
    """The folder or the Hub snapshot that a model was loaded from, if it is still there."""
    try:
        commit = getattr(model.config, "_commit_hash", None)
        found = cached_file(model.name_or_path, CONFIG, revision=commit, local_files_only=True)
    except (AttributeError, OSError, TypeError, ValueError):
        return None
    return Path(found).parent if found else None


def export_dtype(model: ResolvedModel, held: torch.dtype) -> torch.dtype:
    """The type of a server's export: the 16-bit one that the model is held in, or else the checkpoint's own."""
    if held != torch.float32:
        return held
    source = model.base or model  # an adapter is merged in float32
    return stored_dtype(fetch_model(source)) or getattr(torch, source.config_dtype or "float32")


def published_conversions(model: Any) -> list[Any]:
    """What transformers does to the names and tensors of a published checkpoint, and undoes as it saves the model.

    It cannot know whether a checkpoint had an optional prefix, and would write none. A CLIP or SigLIP tower was
    published with `vision_model.`, and vLLM needs that.
    """
    return [
        each
        for each in get_model_conversion_mapping(model, add_legacy=False)
        if not isinstance(each, PrefixChange) or each.prefix_to_remove == "vision_model"
    ]


def with_towers(model: Any) -> Any:
    """The whole image-and-text model, where transformers has loaded only its language model."""
    source = source_folder(model)
    if source is None or has_towers(model.config) or not has_all_weights(source):
        return model
    if not read_json(source / CONFIG).get("text_config") or model._auto_class is not None:
        return model
    source = plain_checkpoint(source / BASE if (source / BASE).is_dir() else source)
    with loading_errors(f"cannot load the other towers in {source}", "save its language model by itself"):
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return model
        config.text_config.num_hidden_layers = 0  # we have those blocks already
        whole, report = transformers.AutoModelForImageTextToText.from_pretrained(
            source, config=config, dtype="auto", output_loading_info=True
        )
    if report["missing_keys"]:  # the checkpoint holds no whole towers, and random ones are worse than none
        return model
    place(
        whole,
        "cpu",
        model.dtype,
        whole.dtype,
        [whole.get_submodule(language_path(whole)), whole.get_output_embeddings()],
    )
    put_language_model(whole, shallow_copy(model))
    if not getattr(model.config, "tie_word_embeddings", False):
        untie(whole.config)
    return whole
