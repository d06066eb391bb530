"""How much a model's predictions move when a layer's outputs do."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from quant.algorithms.calibration.stream import Batches, Stream
from quant.errors import UnsupportedError
from quant.models.head import float32_logits
from quant.models.layers import Layer
from quant.models.streaming import recomputed
from quant.progress import advance

_MAX_TOKENS = 512  # of each window: a backward pass keeps every block's activations


def sensitivities(
    model: nn.Module, layers: Sequence[Layer], batches: Batches, seed: int
) -> Iterator[tuple[list[Layer], Tensor]]:
    """For each output of each layer, the Fisher information: KL ≈ ½ Σ Fisher · mean squared change.

    It is the squared gradient of the loss, on tokens drawn from the model's own predictions.
    """
    stream = Stream(model, layers, batches)
    device = stream.device
    totals = {layer: torch.zeros(layer.rows, device=device) for layer in stream.layers}

    def watch(layer: Layer, output: Tensor) -> None:
        def add(gradient: Tensor) -> None:
            totals[layer] += gradient.flatten(0, -2).float().square().sum(dim=0)

        if not output.requires_grad:
            starts.append(output.requires_grad_())
        output.register_hook(add)

    starts: list[Tensor] = []
    generator = torch.Generator(device).manual_seed(seed)
    windows = [
        {key: x[row : row + 1, :_MAX_TOKENS] if x.ndim == 2 else x[row : row + 1] for key, x in batch.items()}
        for batch in batches
        for row in range(len(next(iter(batch.values()))))
    ]
    head = stream.model.get_output_embeddings()
    with float32_logits(stream.model), recomputed(stream.model), contextlib.ExitStack() as hooks:
        for layer, weight in stream.weights.items():
            watched = head if getattr(head, "stored", None) is weight else weight
            hooks.enter_context(watched.register_forward_hook(lambda _, __, y, layer=layer: watch(layer, y)))
        for done, window in enumerate(windows):
            advance(done, len(windows))
            with torch.enable_grad():
                logits = stream.forward(window).logits[0].float()
                loss = nn.functional.cross_entropy(logits, _draw(logits.detach(), generator), reduction="sum")
                torch.autograd.grad(loss, tuple(starts), allow_unused=True)
            starts.clear()
    for layer in layers:
        if layer not in totals:
            raise UnsupportedError(f"target_bits cannot weigh the embedding {layer.name}")
        yield [layer], totals[layer]


def _draw(logits: Tensor, generator: torch.Generator) -> Tensor:
    cumulative = logits.softmax(dim=-1).cumsum_(dim=-1)
    at = torch.rand(len(logits), 1, generator=generator, device=logits.device) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, at)[:, 0].clamp_(max=logits.shape[-1] - 1)
