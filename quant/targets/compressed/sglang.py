"""What SGLang 1.0.1 serves on NVIDIA GPUs, as its source decides it.

`_get_scheme_from_parts` chooses a scheme there, and each `compressed_tensors_w*.py` has one's rules. The kernels'
limits are in `gptq_marlin.cuh` and `marlin_utils_fp4.py`. Its W8A8 ignores static scales. Some rules are cautious,
where the source was not followed to the end: Marlin's tiles for FP8 weights, experts and NVFP4 with activations,
multiples of 16 with 8-bit activations, and SM89 and heads of 32 for an FP8 cache.
"""

from quant.errors import UnsupportedError
from quant.targets.base import Conditions, Runtime
from quant.targets.compressed.schemes import (
    GPUS,
    Scheme,
    ServedModel,
    check_fused,
    fused_name,
    fused_rows,
    rotary_schemes,
    tensor_parallel,
)

_SPLIT_EXPERTS = ("Gemma4", "GraniteMoeFor", "Llama4ForConditional")


def _support(model: ServedModel) -> Conditions:
    """The GPUs and tensor-parallel degrees with which SGLang computes what was scored."""
    if not model.pluggable_attention or model.encoder_decoder or model.stateful:
        raise UnsupportedError(f"it is not known to serve {model.architecture}")
    if model.kv_cache and (model.kv_number != "fp8" or min(model.head_sizes) < 32):
        raise UnsupportedError("a quantized KV cache must be FP8, with heads of 32 numbers or more")
    if model.kv_cache and model.shares_cache:
        raise UnsupportedError("it is not known to scale an FP8 KV cache that blocks share")
    check_fused(model)
    if rotary_schemes(model):
        raise UnsupportedError(
            "it reorders the rows of Llama 4's queries and keys only if they are unquantized"
        )
    split = any(layer.stacked and layer.scheme for layer in model.layers)
    if split and not model.architecture.startswith(_SPLIT_EXPERTS):
        raise UnsupportedError(f"it is not known to load the quantized experts of {model.architecture}")
    needs = [_oldest_gpu(layer.scheme, layer.expert) for layer in model.layers if layer.scheme]
    gpus = f"SM{max([89 if model.kv_cache else 80, *needs])}+"
    # It would serve a float32 checkpoint in float16, and the scales are rounded for bfloat16.
    dtype = "bfloat16" if model.dtype == "float32" else None
    return Conditions((gpus, tensor_parallel(model, _misfit)), dtype=dtype)


def _oldest_gpu(scheme: Scheme, expert: bool) -> int:
    if scheme.number == "fp8":
        if expert and (scheme.static or not scheme.activations):
            raise UnsupportedError("FP8 experts need dynamic FP8 activations")
        return 89 if scheme.activations else 80
    if scheme.number != "int":
        if scheme.activations == "mxfp4":
            raise UnsupportedError("it leaves MXFP4's activations unquantized")
        return 100 if scheme.activations else 80
    if scheme.activations:
        if scheme.container != "int-quantized" or scheme.static or expert:
            raise UnsupportedError(
                "integer weights take quantized activations only as dynamic W8A8, without experts"
            )
    elif scheme.bits not in (4, 8) or (scheme.bits == 8 and not scheme.symmetric):
        raise UnsupportedError("its kernels take integers only of 4 bits, or of 8 symmetric ones")
    elif scheme.group_size not in (None, 32, 64, 128):
        raise UnsupportedError(f"its kernels take groups of 32, 64 or 128, not {scheme.group_size}")
    return 80


def _misfit(model: ServedModel, degree: int) -> str | None:
    """Why the layers cannot be split over this many GPUs, if they cannot."""
    fused = fused_rows(model)
    for layer in model.layers:
        if (scheme := layer.scheme) is None:
            continue
        outputs = layer.rows if layer.expert else fused[fused_name(layer.name)]
        rows, columns = (
            (outputs, layer.columns / degree) if layer.by_columns else (outputs / degree, layer.columns)
        )
        if scheme.number == "int" and not scheme.activations and not layer.expert:
            rows += -rows % 64  # it pads them
        if columns % (scheme.group_size or 1) or not _has_kernel(scheme, layer.expert, rows, columns):
            return f"it has no kernel for the {columns:g} inputs and {rows:g} outputs of {fused_name(layer.name)}"
    return None


def _has_kernel(scheme: Scheme, expert: bool, rows: float, columns: float) -> bool:
    if scheme.activations in ("int8", "fp8"):
        return not (rows % 16 or columns % 16)
    if scheme.number.endswith("fp4") and not scheme.activations and not expert:
        return True  # it pads both sides
    return not (rows % 64 or columns % 64 or (rows % 128 and columns % 128))  # Marlin's tiles


SGLANG = Runtime(
    "sglang",
    "SGLang",
    container="compressed-tensors",
    command=("sglang", "serve"),
    menu="quant.targets.compressed.menu:CompressedMenu",
    support=_support,
    gpus=GPUS,
    limits="SGLang takes integers only of 4 bits or of 8 symmetric ones, in layers whose widths fit its tiles.",
)
