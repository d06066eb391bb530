"""Loads a model, and its tokenizer or processor."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from quant.config import Kind
from quant.config.model import ResolvedModel
from quant.errors import InputError
from quant.models.checkpoint import tensor_summary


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


def auto_class(kind: Kind) -> Any:
    """Returns the class of transformers that builds a text or a speech model."""
    return transformers.AutoModelForSpeechSeq2Seq if kind == "speech" else transformers.AutoModelForCausalLM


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
    return loaded


def load_skeleton(model: ResolvedModel, folder: Path) -> nn.Module:
    """Builds the model on the meta device, so that it has its modules and shapes but no weights."""
    trust = model.trust_remote_code
    with _explained(model, "architecture"), torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
        return auto_class(model.kind).from_config(config, trust_remote_code=trust)


def stored_dtype(folder: Path) -> torch.dtype | None:
    """Returns the floating-point type of a checkpoint, if it has only one."""
    name = tensor_summary(folder)[1]
    return name and getattr(torch, name)


def load_weights(model: ResolvedModel, folder: Path, dtype: torch.dtype) -> tuple[nn.Module, torch.dtype]:
    """Loads the model into host memory, and returns it with the type that it is held in.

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
        loaded, report = auto_class(model.kind).from_pretrained(
            folder,
            dtype=dtype,
            trust_remote_code=model.trust_remote_code,
            experts_implementation="eager",  # its quantized copies must run so, and their times must compare
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"model {model.name}: its checkpoint lacks {', '.join(missing[:5])}, which would get random values"
        )
    return loaded.eval().requires_grad_(False)
