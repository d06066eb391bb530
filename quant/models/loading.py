"""Loads a model, and its tokenizer or processor."""

import contextlib
import logging
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from quant.config import Kind
from quant.config.model import ResolvedModel
from quant.errors import InputError
from quant.models.adapter import ADAPTER, BASE
from quant.models.checkpoint import read_config, tensor_shapes, tensor_summary
from quant.models.dequantizing import plain_checkpoint, restoring_note
from quant.models.files import ADAPTER_CONFIG, QUANTIZATION_KEYS, chat_templates, has_all_weights
from quant.models.merging import merge_adapter, narrow_like
from quant.models.tensors import mtp_root
from quant.models.ties import correct_tie, has_own_head, untie
from quant.models.towers import has_towers

_NOTES = "quantsweep_notes"
_CONSTANTS = re.compile(
    r"(inv_freq|position_ids|masked_bias|causal_mask|(attn|attention)\.bias)$"
)  # once saved
_SCALES = re.compile(r"(\.weight_scale|_scale_inv)$")
_LOST_UPDATE = 0.05


def silence_libraries() -> None:
    """Turns off the libraries' progress bars and warnings. This module checks for the faults that matter."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in ("torchao", "torch.utils._pytree"):  # both log warnings when transformers imports torchao
        logging.getLogger(name).setLevel(logging.ERROR)


@contextlib.contextmanager
def loading_errors(failure: str, how_to_trust: str) -> Iterator[None]:
    """Turns an error of transformers into an `InputError` whose message starts with `failure`."""
    try:
        yield
    except (OSError, ValueError, KeyError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        if "trust_remote_code" in str(error):
            cause = f"it runs code of its own; if you trust that code, {how_to_trust}"
        raise InputError(f"{failure}: {cause}") from error


def _explained(model: ResolvedModel, what: str) -> contextlib.AbstractContextManager[None]:
    failure = f"model {model.name}: cannot load its {what}"
    return loading_errors(failure, "set `trust_remote_code: true` on the model")


def auto_class(kind: Kind, config: Any, whole: bool = False) -> Any:
    """Returns the class of transformers that builds a model.

    Of some image-and-text models it builds only the language model, unless the `whole` is wanted.
    """
    if kind == "speech":
        return transformers.AutoModelForSpeechSeq2Seq
    own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    causal = own_code or (type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not whole)
    if (
        not causal
        and has_towers(config)
        and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    ):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _class_and_config(model: ResolvedModel, folder: Path) -> tuple[Any, Any]:
    """An adapter is given the class that it was trained on, which the names of its tensors tell."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
    for part, key in product((config, config.get_text_config()), QUANTIZATION_KEYS):
        vars(part).pop(key, None)  # its weights are restored before they are loaded
    whole = model.base is not None and any(
        ".language_model." in name for name in tensor_shapes(folder / ADAPTER)
    )
    return auto_class(model.kind, config, whole), config


def load_preprocessor(model: ResolvedModel, folder: Path) -> Any:
    """Loads the tokenizer of a text model, or the processor of a speech model."""
    cls = transformers.AutoProcessor if model.kind == "speech" else transformers.AutoTokenizer
    with _explained(model, "tokenizer"):
        loaded = cls.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
    tokenizer = getattr(loaded, "tokenizer", loaded)
    if len(tokenizer) <= len(
        tokenizer.all_special_ids
    ):  # transformers makes an empty one if files are missing
        raise InputError(f"model {model.name}: {folder} holds no tokenizer")
    if not tokenizer.chat_template and (templates := chat_templates(folder)):  # they are the processor's
        tokenizer.chat_template = templates["default"] if list(templates) == ["default"] else templates
    return loaded


def load_skeleton(model: ResolvedModel, folder: Path) -> nn.Module:
    """Builds the model on the meta device, so that it has its modules and shapes but no weights."""
    trust = model.trust_remote_code
    with _explained(model, "architecture"):
        auto, config = _class_and_config(model, folder)
        config.get_text_config().name_or_path = str(folder)  # for a language model that is built alone
        with torch.device("meta"):
            skeleton = auto.from_config(config, trust_remote_code=trust)
        if not has_all_weights(folder) or not has_own_head(skeleton, folder):
            return skeleton
        untie(config)
        with torch.device("meta"):
            return auto.from_config(config, trust_remote_code=trust)


def stored_dtype(folder: Path) -> torch.dtype | None:
    """Returns the floating-point type of a checkpoint, if it has only one. An adapter is merged in float32."""
    name = "float32" if (folder / ADAPTER).exists() else tensor_summary(folder)[1]
    return name and getattr(torch, name)


def load_weights(model: ResolvedModel, folder: Path, dtype: torch.dtype) -> tuple[nn.Module, torch.dtype]:
    """Loads the model into host memory, and returns it with the type that it is held in.

    A 16-bit checkpoint that is to run in float32 stays in 16 bits, which widen exactly. Its weights are
    then the file's mapped pages, and a node holds one copy however many workers it has.
    """
    if model.base:
        return _load_merged(model, folder, dtype), dtype
    narrow = stored_dtype(folder)
    if dtype == torch.float32 and narrow in (torch.bfloat16, torch.float16):
        assert narrow is not None
        loaded = _load(model, folder, narrow)
        if all(buffer.dtype != narrow for buffer in loaded.buffers()):  # else a constant was rounded
            for (
                weight
            ) in loaded.parameters():  # some routers were widened, which a row's sizes could not tell
                if weight.dtype == torch.float32:
                    weight.data = weight.data.to(narrow)
            return loaded, narrow
    return _load(model, folder, dtype), dtype


def load_notes(model: nn.Module) -> list[str]:
    """What every row of a loaded model, or of a copy of it, must say about its checkpoint."""
    return vars(model).setdefault(_NOTES, [])


def _load(model: ResolvedModel, folder: Path, dtype: torch.dtype) -> Any:
    source = folder / BASE if model.base else folder
    plain = plain_checkpoint(source)
    with _explained(model, "weights"):
        auto, config = _class_and_config(model, folder)
        loaded, report = auto.from_pretrained(
            plain,
            dtype=dtype,
            trust_remote_code=model.trust_remote_code,
            experts_implementation="eager",  # its quantized copies must run so, and their times must compare
            adapter_kwargs={
                "subfolder": ADAPTER
            },  # or it would apply an adapter that lies beside the weights
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"model {model.name}: its checkpoint lacks {', '.join(missing[:5])}, which would get random values"
        )
    loaded.eval().requires_grad_(False)
    loaded.name_or_path = loaded.config.name_or_path = str(source)
    if note := restoring_note(source):
        load_notes(loaded).append(note)
    if correct_tie(loaded):
        load_notes(loaded).append(
            "Its config.json ties the head to the embeddings, but the checkpoint has a head of its own, "
            "which is measured and exported."
        )
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and has_towers(config):
        _check_causal(model, loaded)
    settings = read_config(source)
    unused = sorted(
        n for n in report["unexpected_keys"] if not (_CONSTANTS.search(n) or mtp_root(n, settings))
    )
    if scales := [name for name in unused if _SCALES.search(name)]:
        raise InputError(
            f"model {model.name} is quantized, as {scales[0]} shows, but its config.json does not say how"
        )
    if has_towers(config) and not has_towers(loaded.config):  # the other towers are left out on purpose
        unused = [
            name for name in unused if re.match(r"(model\.)?(language_model|text_model|layers)\.", name)
        ]
    if unused:
        load_notes(loaded).append(
            f"Its config.json leaves {len(unused)} of the checkpoint's tensors unused, such as {unused[0]}, "
            "so they are neither measured nor exported."
        )
    if (folder / ADAPTER_CONFIG).exists():
        load_notes(loaded).append("An adapter lies beside the checkpoint's own weights, and is not applied.")
    return loaded


def _check_causal(model: ResolvedModel, loaded: Any) -> None:
    """Some image-and-text models read a prompt in both directions, and would score far too well."""
    try:
        first, second = (loaded(input_ids=torch.tensor([[5, 6, last]])).logits[0].float() for last in (7, 8))
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"model {model.name} does not run on text alone: {error}") from error
    if (first[1] - second[1]).norm() > 0.05 * (first[2] - second[2]).norm():
        raise InputError(f"model {model.name} sees later tokens; only causal language models can be measured")


def _load_merged(model: ResolvedModel, folder: Path, dtype: torch.dtype) -> nn.Module:
    """Merges in float32, since an update is often smaller than the steps between 16-bit numbers."""
    base = _load(model, folder, torch.float32)
    try:
        merged, changed = merge_adapter(base, folder / ADAPTER)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError, ImportError) as error:
        cause = " ".join(str(error).split())[:400]
        raise InputError(f"adapter {model.name} cannot be merged into its base: {cause}") from error
    merged.name_or_path = merged.config.name_or_path = str(folder)
    if (folder / "generation_config.json").exists():
        merged.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    if dtype != torch.float32:
        lost = narrow_like(merged, _load(model, folder, dtype), changed)
        merged.config.dtype = dtype
        if lost > _LOST_UPDATE:
            load_notes(merged).append(
                f"Rounding the merged weights to {str(dtype).removeprefix('torch.')} makes an error of {lost:.0%} "
                "of the adapter's update. `dtype: float32` on the model keeps the update whole."
            )
    return merged.eval().requires_grad_(False)
