"""What vLLM 0.35 serves on NVIDIA GPUs, as its source decides it.

`_get_scheme_from_parts` chooses a scheme there, and each `compressed_tensors_w*.py` has one's rules. The kernels'
limits are in Marlin, Humming, `mixed_precision/cutlass.py` and `kernels/linear/{nvfp4,mxfp4}/`, and the CUTLASS
kernel for W8A8 refuses SM100. For mixed widths see `should_ignore_layer` and `find_matched_target`, for experts
`compressed_tensors_moe/`, and for the cache `validate_kv_cache_scheme` and the FlashInfer and Triton back ends.
"""

from typing import NamedTuple

from quant.errors import UnsupportedError
from quant.targets.base import Conditions, Runtime
from quant.targets.compressed.schemes import (
    GPUS,
    Scheme,
    ServedLayer,
    ServedModel,
    check_fused,
    fused_name,
    fused_rows,
    rotary_schemes,
    tensor_parallel,
)

_REMOVED = frozenset(
    f"{name}ForCausalLM"
    for name in "Bamba Dbrx Dots1 FalconMamba Fuyu Jamba Mamba MiniMax Mpt Persimmon Phi4Multimodal".split()  # noqa: SIM905
)
# vLLM has code of its own for these. Most others run through transformers' code if it has none.
_NATIVE = ("BloomForCausalLM", "Mamba2ForCausalLM", "WhisperForConditionalGeneration")
_SPLIT_EXPERTS = ("Gemma4", "GptOss", "GraniteMoe", "Llama4")
_NO_CACHE_SCALES = ("Lfm2", "Zamba2")  # their attention is built without the quantization's config
_FLASHINFER_HEAD_SIZES = (64, 128, 256, 512)
_NEWEST = 999


class _Gpus(NamedTuple):
    """A range of compute capabilities, and any option that the server must be started with."""

    oldest: int = 75
    newest: int = _NEWEST
    option: str | None = None


def _support(model: ServedModel) -> Conditions:
    """The GPUs and tensor-parallel degrees with which vLLM computes what was scored."""
    generic = model.pluggable_attention and not model.encoder_decoder
    if model.architecture in _REMOVED or not (generic or model.architecture in _NATIVE):
        raise UnsupportedError(f"it does not serve {model.architecture}")
    check_fused(model)
    _check_stacks(model)
    if any(layer.scheme and layer.name.endswith(".altup.modality_router") for layer in model.layers):
        raise UnsupportedError("its code for Gemma 3n reads the weight of modality_router directly")
    if any(not scheme.symmetric for scheme in rotary_schemes(model)):
        raise UnsupportedError(
            "it reorders the rows of Llama 4's queries and keys, but not their zero points"
        )
    kinds = {(layer.scheme, layer.expert) for layer in model.layers}
    needs = [_Gpus(80 if model.dtype == "bfloat16" else 75), *([_cache(model)] if model.kv_cache else [])]
    for scheme, expert in sorted(kinds, key=repr):
        if scheme is not None:
            needs += [_linear(scheme, model), *([_experts(scheme)] if expert else [])]
    oldest, newest = max(need.oldest for need in needs), min(need.newest for need in needs)
    if oldest > newest:
        raise UnsupportedError("no one generation of GPUs has kernels for all of its parts")
    splits = tensor_parallel(model, _misfit)
    gpus = f"SM{oldest}" + ("+" if newest == _NEWEST else f" to SM{newest}" * (newest > oldest))
    return Conditions((gpus, splits), tuple({need.option for need in needs if need.option}))


def _check_stacks(model: ServedModel) -> None:
    """Experts that the original checkpoint stacks are read by the code of each architecture."""
    schemes = {layer.scheme for layer in model.layers if layer.stacked}
    if not any(schemes):
        return
    if not model.architecture.startswith(_SPLIT_EXPERTS):
        raise UnsupportedError(f"it is not known to load the quantized experts of {model.architecture}")
    if model.architecture.startswith("GptOss") and any(
        scheme.number != "int" or not scheme.symmetric or scheme.activations == "fp8"
        for scheme in filter(None, schemes)
    ):
        raise UnsupportedError("GPT-OSS's experts must be symmetric integers, without FP8 activations")


def _remarks(model: ServedModel) -> list[str]:
    found = []
    if any(
        one.scheme and (one.scheme.number, one.scheme.activations) == ("int", "fp8") for one in model.layers
    ):
        found.append("vLLM rounds the groups' scales to FP8 as it loads this scheme, which was not scored.")
    if model.architecture == "Gemma3nForCausalLM":
        found.append(
            "vLLM leaves out the per-layer embeddings of a Gemma 3n without its towers, quantized or not, "
            "so it does not predict as was scored."
        )
    if past := model.scales_queries_past:
        found.append(
            f"vLLM does not read `llama_4_scaling_beta`, "
            f"so its predictions differ past {past} tokens, quantized or not."
        )
    return found


def _linear(scheme: Scheme, model: ServedModel) -> _Gpus:
    if scheme.number == "fp8":
        return _Gpus(89 if scheme.activations else 75)
    if scheme.number != "int":
        if scheme.activations:
            return _Gpus(100)
        # From SM100 on, MXFP4's activations are quantized whatever the checkpoint says.
        return _Gpus(80, 90) if scheme.number == "mxfp4" else _Gpus()
    if scheme.container == "int-quantized":
        return _Gpus(75, 90)
    if scheme.static:
        raise UnsupportedError("static activations need FP8 weights, or symmetric int8 ones in whole rows")
    if scheme.activations == "fp8":
        if (scheme.bits, scheme.group_size, scheme.symmetric) != (4, 128, True) or model.dtype == "float16":
            raise UnsupportedError(
                "integer weights take FP8 activations only at 4 symmetric bits in groups of 128, in bfloat16"
            )
        return _Gpus(90, 90)
    if scheme.activations and scheme.bits == 8 and not scheme.symmetric:
        raise UnsupportedError("8-bit weights take int8 activations only if they are symmetric")
    size, least = scheme.group_size, 32 if scheme.activations else 16
    if size and (size < least or size & (size - 1)):
        raise UnsupportedError(f"its kernels take groups of a power of two from {least} up, not {size}")
    # The kernels that it prefers would leave the activations in 16 bits.
    return _Gpus(option="--linear-backend humming" if scheme.activations else None)


def _experts(scheme: Scheme) -> _Gpus:
    if scheme.number == "fp8" and not scheme.activations:
        raise UnsupportedError("FP8 experts need FP8 activations")
    if scheme.static and scheme.number != "nvfp4":
        raise UnsupportedError("experts with a scale for each row need dynamic activations")
    if scheme.activations == "int8" and scheme.container != "int-quantized":
        raise UnsupportedError("experts take int8 activations only with symmetric int8 weights in whole rows")
    return _Gpus()


def _cache(model: ServedModel) -> _Gpus:
    if model.kv_number != "fp8":
        raise UnsupportedError("its KV cache is not FP8")
    if model.architecture.startswith(_NO_CACHE_SCALES):
        raise UnsupportedError(f"its {model.architecture} has no place for the scales of an FP8 KV cache")
    if model.shares_cache:
        raise UnsupportedError("blocks that read another's FP8 KV cache would do so without its scales")
    if (smallest := min(model.head_sizes)) < 32:
        raise UnsupportedError(f"an FP8 KV cache needs heads of 32 numbers or more, not {smallest}")
    return _Gpus(80 if model.head_sizes.issubset(_FLASHINFER_HEAD_SIZES) else 89)


def _misfit(model: ServedModel, degree: int) -> str | None:
    """Why the model cannot be split over this many GPUs, if it cannot."""
    fused = fused_rows(model)
    for layer in model.layers:
        by_columns = layer.by_columns
        if degree > 1 and model.stateful and layer.name.endswith(".in_proj") and _is_packed(layer):
            return f"it cannot split the packed rows of {layer.name}"
        if layer.scheme is None and not by_columns:
            continue
        steps, rows = _multiples(layer, by_columns), layer.rows
        if layer.scheme and layer.scheme.activations == "fp8" and not layer.expert:
            rows = fused[fused_name(layer.name)]  # that kernel's tiles run across the fused layers
        for what, size, step, split in zip(
            ("outputs", "inputs"),
            (rows, layer.columns),
            steps,
            (not by_columns, by_columns),
            strict=True,
        ):
            if size % (step := step * (degree if split else 1)):
                return f"the {size} {what} of {layer.name} are no multiple of {step}"
    return None


def _is_packed(layer: ServedLayer) -> bool:
    return layer.scheme is not None and layer.scheme.container.endswith("pack-quantized")


def _multiples(layer: ServedLayer, by_columns: bool) -> tuple[int, int]:
    """What the rows and the columns of one GPU's part of a layer must be multiples of."""
    if (scheme := layer.scheme) is None:
        return 1, 1
    rows, columns = 1, scheme.group_size or 1
    if scheme.container != "pack-quantized":
        return rows, columns
    if scheme.activations == "fp8":
        return (256, 256) if layer.expert else (128, 128)
    word = 32 // scheme.bits if 32 % scheme.bits == 0 else 32  # the codes that fill whole 32-bit words
    rows, columns = rows if scheme.symmetric else word, max(columns, word)
    if layer.expert and scheme.group_size is None:  # only Marlin takes these, and it has no room to pad
        if scheme.bits not in (4, 8) or (scheme.bits == 8 and not scheme.symmetric):
            raise UnsupportedError("experts in whole rows must have 4 bits, or 8 symmetric ones")
        return (128, columns) if by_columns else (rows, 128)
    return rows, columns


VLLM = Runtime(
    "vllm",
    "vLLM",
    container="compressed-tensors",
    command=("vllm", "serve"),
    menu="quant.targets.compressed.menu:CompressedMenu",
    support=_support,
    gpus=GPUS,
    remarks=_remarks,
)
