"""Giving a quantized model's inputs and KV cache their rounding, with any scales that need calibration."""

from typing import Any

import torch
from torch import Tensor

from quant.algorithms.peaks import tensor_peaks
from quant.errors import UnsupportedError
from quant.formats.activations import WithRoundedInputs, static_scale
from quant.methods.contract import Method
from quant.methods.work import Work
from quant.models.kv_cache import attention_modules
from quant.progress import phase
from quant.targets.compressed.schemes import fused_name


def check_cache(method: Method, work: Work) -> None:
    """Refuses a model whose KV cache is not one that a server quantizes."""
    if method.config.kv_cache == "none":
        return
    attentions = attention_modules(model := work.original.model)
    if not attentions or getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        raise UnsupportedError("kv_cache needs a text model whose attention keeps keys and values in a cache")
    if latent := next((path for path, module in attentions.items() if hasattr(module, "kv_b_proj")), None):
        raise UnsupportedError(f"kv_cache cannot do {latent}, for which servers cache a latent vector")


def round_activations(method: Method, work: Work) -> None:
    """Gives the weights the rounding of their inputs, and the model the scales of its KV cache.

    A static scale holds the largest value that the quantized weights give on the calibration data. The layers that a
    server fuses share one, and so do the experts of a tensor. The head's inputs are never rounded.
    """
    original, weights = work.original.adjusted(work.adjustments), work.weights
    config, dtype = method.config, getattr(torch, method.scale_dtype)
    head = getattr(original.model, "get_output_embeddings", lambda: None)()
    names = {
        layer: layer.path if layer.kind == "experts" else _shared_name(layer.path)
        for layer in (weights if config.activation_number else ())
        if layer.kind == "experts"
        or (layer.kind == "linear" and original.model.get_submodule(layer.path) is not head)
    }
    peaks: dict[Any, Tensor] = {}
    if config.static_inputs or config.kv_cache == "fp8":
        model = original.copy(weights, method.compute_dtype)
        inputs = {weights[layer]: name for layer, name in names.items() if config.static_inputs}
        attentions = attention_modules(model) if config.kv_cache == "fp8" else {}
        with phase("calibration", detail="activation peaks"):
            peaks = tensor_peaks(model, inputs, attentions, work.calibration.batches)
        if peaks and not torch.stack(list(peaks.values())).isfinite().all():
            raise FloatingPointError("the activations on the calibration data are not finite")

    number = str(config.activation_number)
    for layer, name in names.items():
        scale = None
        if config.static_inputs:
            if name not in peaks:
                raise UnsupportedError(
                    f"calibration never reaches {layer.name}, so its inputs have no static scale"
                )
            scale = static_scale(number, peaks[name], dtype).to(next(weights[layer].buffers()).device)
        weights[layer] = WithRoundedInputs(weights[layer], number, scale)
    inputs_named = set(names.values())
    cache = {
        name: static_scale("fp8", peak, dtype) for name, peak in peaks.items() if name not in inputs_named
    }
    if config.kv_cache == "fp8" and not cache:
        raise UnsupportedError("kv_cache needs a model whose attention puts keys and values into its cache")
    work.adjustments |= cache


def _shared_name(path: str) -> str:
    """Experts that are modules of their own share a scale for each of their projections."""
    name = fused_name(path)
    return f"{name}.{fused_name(path.rpartition('.')[2])}" if ".experts." in path else name
