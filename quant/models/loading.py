"""Loading a model and what prepares its input."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from quant.config.trial import ResolvedModel
from quant.errors import InputError
from quant.models.checkpoint import tensor_summary


def silence_libraries() -> None:
    """Turns off the libraries' progress bars and advice. What matters among it is checked here instead."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in ("torchao", "torch.utils._pytree"):  # both speak up when transformers imports torchao
        logging.getLogger(name).setLevel(logging.ERROR)


@contextlib.contextmanager
def _explained(model: ResolvedModel, what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        if "trust_remote_code" in str(error):
            cause = (
                "it runs code of its own; if you trust that code, set `trust_remote_code: true` on the model"
            )
        raise InputError(f"model {model.name}: cannot load its {what}: {cause}") from error


def _auto_class(model: ResolvedModel) -> Any:
    return (
        transformers.AutoModelForSpeechSeq2Seq
        if model.kind == "speech"
        else transformers.AutoModelForCausalLM
    )


def load_preprocessor(model: ResolvedModel, folder: Path) -> Any:
    """The tokenizer of a text model, or the processor of a speech model."""
    cls = transformers.AutoProcessor if model.kind == "speech" else transformers.AutoTokenizer
    with _explained(model, "tokenizer"):
        loaded = cls.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
    tokenizer = getattr(loaded, "tokenizer", loaded)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # without its files, an empty one is made
        raise InputError(f"model {model.name}: {folder} holds no tokenizer")
    return loaded


def load_skeleton(model: ResolvedModel, folder: Path) -> nn.Module:
    """The model's modules and shapes, without weights."""
    trust = model.trust_remote_code
    with _explained(model, "architecture"), torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
        return _auto_class(model).from_config(config, trust_remote_code=trust)


def stored_dtype(folder: Path) -> torch.dtype | None:
    """The floating-point type of a checkpoint, where it has only one."""
    name = tensor_summary(folder)[1]
    return name and getattr(torch, name)


def load_weights(model: ResolvedModel, folder: Path, dtype: torch.dtype) -> tuple[nn.Module, torch.dtype]:
    """The model in host memory, and the type that it is held in.

    A 16-bit checkpoint that is to run in float32 stays in 16 bits, which widen exactly. Its weights are
    then the file's mapped pages, and a node holds one copy however many workers it has.
    """
    narrow = stored_dtype(folder)
    if dtype == torch.float32 and narrow in (torch.bfloat16, torch.float16):
        assert narrow is not None
        loaded = _load(model, folder, narrow)
        if all(buffer.dtype != narrow for buffer in loaded.buffers()):  # else a constant was rounded
            return loaded, narrow
    return _load(model, folder, dtype), dtype


def _load(model: ResolvedModel, folder: Path, dtype: torch.dtype) -> nn.Module:
    with _explained(model, "weights"):
        loaded, report = _auto_class(model).from_pretrained(
            folder,
            dtype=dtype,
            trust_remote_code=model.trust_remote_code,
            experts_implementation="eager",  # as its quantized copies must, so that times compare
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"model {model.name}: its checkpoint lacks {', '.join(missing[:5])}, which would be random"
        )
    return loaded.eval().requires_grad_(False)
