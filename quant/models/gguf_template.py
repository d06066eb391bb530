"""Pins a model's `gguf_template` to its content, and gets it onto a node. It imports no torch."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from quant.config.model import ResolvedModel
from quant.errors import InputError
from quant.models.foreign import checkpoint_files, checkpoint_fingerprint, fetch_checkpoint


def with_pinned_template(model: ResolvedModel) -> ResolvedModel:
    """The model with the hash of its template, or for one on the Hub the commit."""
    if model.gguf_template is None:
        return model
    with _as_template():
        return model.model_copy(update={"gguf_fingerprint": checkpoint_fingerprint(model.gguf_template)})


def fetch_template(model: ResolvedModel) -> list[Path]:
    """The parts of the template on this node, which hold exactly the content that was planned."""
    with _as_template():
        return checkpoint_files(fetch_checkpoint(str(model.gguf_template), model.gguf_fingerprint))


@contextlib.contextmanager
def _as_template() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        cause = str(error).partition("; for a compressed-tensors")[0]
        raise InputError(cause.replace("checkpoint ", "gguf_template ", 1)) from error
