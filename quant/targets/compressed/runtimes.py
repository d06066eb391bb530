"""Which runtimes load a checkpoint. A row and an export both ask here. Imports no torch."""

from typing import NamedTuple

from quant.errors import UnsupportedError
from quant.targets.compressed import vllm
from quant.targets.compressed.schemes import ServedModel


class Verdict(NamedTuple):
    runs_on: list[str]
    """As in the column of that name."""
    notes: list[str]
    """Whole sentences on why a runtime is missing, or on where it differs."""


def verdict(model: ServedModel) -> Verdict:
    """For an original checkpoint, or for a compressed-tensors one."""
    runs_on, notes = [], []
    try:
        runs_on.append(f"vllm ({vllm.conditions(model)})")
        notes += vllm.remarks(model)
    except UnsupportedError as cause:
        notes.append(f"vLLM rejects it, because {cause}.")
    try:
        runs_on.append(_transformers(model))
    except UnsupportedError as cause:
        notes.append(f"transformers does not load its export, because {cause}.")
    return Verdict(runs_on, notes)


def _transformers(model: ServedModel) -> str:
    schemes = {layer.scheme for layer in model.layers if layer.scheme}
    if schemes and model.stateful:
        raise UnsupportedError("the model's code may read a packed layer's weight directly")
    if model.encoder_decoder and any(scheme.activations for scheme in schemes):
        raise UnsupportedError("it leaves a speech model's activations unquantized")
    if any(layer.expert and layer.scheme for layer in model.layers):
        raise UnsupportedError("it misreads many kinds of quantized experts")
    fp4 = any(scheme.number in ("nvfp4", "mxfp4") for scheme in schemes)
    return "transformers (bfloat16)" if fp4 else "transformers"
