"""The largest magnitudes that a model's activations reach on calibration data."""

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quant.algorithms.calibration.stream import Batches, Stream, forward
from quant.models.kv_cache import SCALES, intercept
from quant.models.layers import Layer
from quant.models.streaming import Lockstep, find_blocks
from quant.progress import advance
from quant.stored import StoredWeight


def input_peaks(
    model: nn.Module,
    layers: Sequence[Layer],
    batches: Batches,
    changes: Sequence[Callable[[Layer, Tensor], Tensor]] = (),
) -> dict[Layer, Tensor]:
    """Those of each input column of some layers of the unquantized model, after any `changes` to the inputs."""
    stream = Stream(model, layers, batches)
    peaks = {layer: torch.zeros(layer.columns, device=stream.device) for layer in layers}

    def see(layer: Layer, x: Tensor) -> None:
        for change in changes:
            x = change(layer, x)
        peaks[layer] = torch.maximum(peaks[layer], x.flatten(0, -2).abs().amax(dim=0))

    stream.watch(see)
    return peaks


def tensor_peaks(
    model: Any, inputs: Mapping[StoredWeight, str], attentions: Mapping[str, nn.Module], batches: Batches
) -> dict[Hashable, Tensor]:
    """One peak for each name that `inputs` gives to the inputs of some of a model's stored weights.

    The peaks of each attention module's keys and values come under the names of their scales. Whatever the data
    never reaches is left out.
    """
    peaks: dict[Hashable, Tensor] = {}

    def see(name: str, x: Tensor) -> None:
        if x.numel():
            peak = torch.linalg.vector_norm(x, torch.inf)
            peaks[name] = torch.maximum(peaks.get(name, peak), peak)

    def see_states(path: str, _: nn.Module, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        for name, states in zip(SCALES, (keys, values), strict=True):
            see(f"{path}.{name}", states)
        return keys, values

    blocks, head = list(find_blocks(model)), getattr(model, "get_output_embeddings", lambda: None)()
    with contextlib.ExitStack() as hooks:
        for stored, name in inputs.items():
            hooks.enter_context(
                stored.register_forward_pre_hook(lambda _, args, name=name: see(name, args[0]))
            )
        for path, attention in attentions.items():
            hooks.enter_context(intercept(attention, partial(see_states, path)))
        stops = [*blocks, *([] if head is None else [head])]
        passes = hooks.enter_context(Lockstep(stops, [partial(forward, model, batch) for batch in batches]))
        done = 0
        while passes.advance() and passes.waiting[0].module is not head:
            advance(min(done := done + 1, len(stops)), len(stops))
    return peaks
