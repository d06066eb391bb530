"""What transformers loads of compressed-tensors."""

from dataclasses import replace

from quant.errors import UnsupportedError
from quant.targets.base import Conditions, Runtime
from quant.targets.compressed.schemes import Scheme, ServedModel, check_fused


def _support(model: ServedModel) -> Conditions:
    schemes = {layer.scheme for layer in model.layers if layer.scheme}
    if schemes and model.stateful and not model.architecture.startswith("GraniteMoeHybrid"):
        raise UnsupportedError("the model's code may read a packed layer's weight directly")
    if model.encoder_decoder and any(scheme.activations for scheme in schemes):
        raise UnsupportedError("it leaves a speech model's activations unquantized")
    _check_experts(model, schemes)
    if model.kv_cache and not model.plain_heads:
        raise UnsupportedError("a quantized KV cache needs one `num_key_value_heads` and one size of head")
    fp4 = any(scheme.number in ("nvfp4", "mxfp4") for scheme in schemes)
    return Conditions(dtype="bfloat16" if fp4 else None)


def _check_experts(model: ServedModel, schemes: set[Scheme]) -> None:
    """It keeps Llama 4's experts as layers. Any others it restores as it loads them, all by one scheme."""
    experts = [layer for layer in model.layers if layer.expert]
    if model.architecture.startswith("Llama4"):
        check_fused(replace(model, layers=experts))
        return
    if any(layer.stacked and layer.scheme for layer in experts):
        raise UnsupportedError("it reads this architecture's experts only unquantized")
    own = {layer.scheme for layer in experts if not layer.stacked}
    if None in own and any(scheme.number != "fp8" for scheme in schemes):
        raise UnsupportedError("it drops unquantized experts unless the other layers are FP8")
    if len(quantized := set(filter(None, own))) > 1:
        raise UnsupportedError("it reads all experts by one scheme")
    if any(scheme.activations or not scheme.symmetric or scheme.number == "nvfp4" for scheme in quantized):
        raise UnsupportedError("it misreads experts that are asymmetric, NVFP4 or with quantized activations")


TRANSFORMERS = Runtime(
    "transformers",
    "transformers",
    container="compressed-tensors",
    command=("transformers", "serve"),
    menu="quant.targets.compressed.menu:CompressedMenu",
    support=_support,
    rejects="does not load its export",
)
