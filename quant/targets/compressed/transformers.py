"""What transformers loads of compressed-tensors."""

from quant.errors import UnsupportedError
from quant.targets.base import Conditions, Runtime
from quant.targets.compressed.schemes import ServedModel


def _support(model: ServedModel) -> Conditions:
    schemes = {layer.scheme for layer in model.layers if layer.scheme}
    if schemes and model.stateful:
        raise UnsupportedError("the model's code may read a packed layer's weight directly")
    if model.encoder_decoder and any(scheme.activations for scheme in schemes):
        raise UnsupportedError("it leaves a speech model's activations unquantized")
    if any(layer.expert and layer.scheme for layer in model.layers):
        raise UnsupportedError("it misreads many kinds of quantized experts")
    if model.kv_cache and not model.plain_heads:
        raise UnsupportedError("a quantized KV cache needs one `num_key_value_heads` and one size of head")
    fp4 = any(scheme.number in ("nvfp4", "mxfp4") for scheme in schemes)
    return Conditions(dtype="bfloat16" if fp4 else None)


TRANSFORMERS = Runtime(
    "transformers",
    "transformers",
    container="compressed-tensors",
    command=("transformers", "serve"),
    menu="quant.targets.compressed.menu:CompressedMenu",
    support=_support,
    rejects="does not load its export",
)
