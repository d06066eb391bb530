"""How much a model's predictions move when a layer's outputs do."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quant.algorithms.calibration.stream import Batches, Stream
from quant.models.head import float32_logits
from quant.models.layers import Layer
from quant.models.sampling import drawn
from quant.models.streaming import recomputed
from quant.progress import advance

_EMBEDDING_WINDOWS = 2
_MAX_TOKENS = 512  # of each window: a backward pass keeps every block's activations


def sensitivities(
    model: nn.Module, layers: Sequence[Layer], batches: Batches, seed: int
) -> Iterator[tuple[list[Layer], Tensor]]:
    """For each output of each layer, the Fisher information: KL ≈ ½ Σ Fisher · mean squared change.

    It is the squared gradient of the loss, on tokens drawn from the model's own predictions.
    """
    stream = Stream(model, layers, batches)
    head, windows = stream.model.get_output_embeddings(), _windows(batches)
    watched = [
        head if getattr(head, "stored", None) is weight else weight for weight in stream.weights.values()
    ]
    totals = dict(zip(stream.layers, _fisher(stream, watched, windows, seed), strict=True))
    for layer in layers:
        if layer.kind == "embedding":  # each row counts as often as it is looked up
            ids = torch.cat([window["input_ids"].flatten() for window in windows])
            yield [layer], ids.bincount(minlength=layer.rows).float().to(stream.device)
        else:
            yield [layer], totals[layer].expand(layer.rows).contiguous()


def embedding_sensitivity(model: Any, batches: Batches, seed: int) -> Tensor:
    """The Fisher information of each column of one token's embedding. A few windows are enough for that."""
    stream, windows = Stream(model, [], batches), _windows(batches)[:_EMBEDDING_WINDOWS]
    (total,) = _fisher(stream, [stream.model.get_input_embeddings()], windows, seed)
    return total / sum(window["input_ids"].numel() for window in windows)


def summed_tokens(batches: Batches) -> int:
    """The number of tokens that `sensitivities` sums over."""
    return sum(window["input_ids"].numel() for window in _windows(batches))


def _windows(batches: Batches) -> Batches:
    return [
        {key: x[row : row + 1, :_MAX_TOKENS] if x.ndim == 2 else x[row : row + 1] for key, x in batch.items()}
        for batch in batches
        for row in range(len(next(iter(batch.values()))))
    ]


def _fisher(stream: Stream, modules: Sequence[nn.Module], windows: Batches, seed: int) -> list[Tensor]:
    """The squared gradient of each module's outputs, summed over the tokens. It is 0 for one that never runs."""
    totals = [torch.zeros(1, device=stream.device) for _ in modules]
    starts: list[Tensor] = []

    def watch(place: int, _: nn.Module, args: object, output: Tensor) -> Tensor:
        def add(gradient: Tensor) -> None:
            totals[place] = totals[place] + gradient.flatten(0, -2).float().square().sum(dim=0)

        if not output.requires_grad:
            starts.append(output.requires_grad_())
        output.register_hook(add)
        return output.clone()  # which the model may change in place

    generator = torch.Generator(stream.device if stream.device.type == "cuda" else "cpu").manual_seed(seed)
    with float32_logits(stream.model), recomputed(stream.model), contextlib.ExitStack() as hooks:
        for place, module in enumerate(modules):
            hooks.enter_context(module.register_forward_hook(partial(watch, place)))
        for done, window in enumerate(windows):
            advance(done, len(windows))
            with torch.enable_grad():
                logits = stream.forward(window).logits[0].float()
                chances = torch.rand(len(logits), generator=generator, device=logits.device)
                loss = nn.functional.cross_entropy(logits, drawn(logits.detach(), chances), reduction="sum")
                if loss.requires_grad:
                    torch.autograd.grad(loss, tuple(starts), allow_unused=True)
            starts.clear()
    return totals
