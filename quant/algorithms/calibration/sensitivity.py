"""How much a model's predictions move when a layer's outputs do."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quant.algorithms.calibration.stream import Batches, Stream, forward
from quant.models.head import float32_logits
from quant.models.layers import Layer
from quant.models.sampling import drawn
from quant.models.streaming import recomputed
from quant.progress import advance

_EMBEDDING_WINDOWS = 2
_SAMPLED, _FEWEST_TOKENS = 4, 2048  # one window in so many, and at least so many tokens
_MAX_TOKENS = 512  # of each window: a backward pass keeps every block's activations


def sensitivities(
    model: nn.Module, layers: Sequence[Layer], batches: Batches, seed: int, unscored: int = 0
) -> Iterator[tuple[list[Layer], Tensor]]:
    """For each output of each layer, the Fisher information: KL ≈ ½ Σ Fisher · mean squared change.

    It is the squared gradient of the loss, on tokens drawn from the model's own predictions. It has two rows,
    for the windows' first tokens and for the later ones, each as if all `summed_tokens` were of its sort.
    The loss leaves out so many `unscored` predictions at each window's start.
    """
    stream = Stream(model, layers, batches)
    head, windows = stream.model.get_output_embeddings(), _sample(batches)
    watched = [
        head if getattr(head, "stored", None) is weight else weight for weight in stream.weights.values()
    ]
    totals = dict(zip(stream.layers, _fisher(stream, watched, windows, seed, unscored), strict=True))
    tokens = _tokens(windows)
    for layer in layers:
        if layer.kind == "embedding":  # each row counts as often as it is looked up
            ids = torch.cat([window["input_ids"].flatten() for window in windows])
            yield [layer], ids.bincount(minlength=layer.rows).float().to(stream.device).repeat(2, 1)
        else:
            first, everywhere = totals[layer].expand(2, layer.rows)
            yield [layer], torch.stack([first * (tokens / len(windows)), (everywhere - first).clamp(min=0)])


def embedding_sensitivity(model: Any, batches: Batches, seed: int, path: str = "") -> Tensor:
    """The Fisher information of each column of one token's embedding. A few windows are enough for that.

    The `path` names a table other than the model's input embeddings.
    """
    stream, windows = Stream(model, [], batches), _windows(batches)[:_EMBEDDING_WINDOWS]
    table = stream.model.get_submodule(path) if path else stream.model.get_input_embeddings()
    (total,) = _fisher(stream, [table], windows, seed)
    scale = getattr(table, "embed_scale", None)
    return total[1] / _tokens(windows) * (1.0 if scale is None else float(scale) ** 2)


def summed_tokens(batches: Batches) -> int:
    """The number of tokens that `sensitivities` sums over."""
    return _tokens(_sample(batches))


def _tokens(windows: Batches) -> int:
    return sum(
        window.get("input_ids", window.get("decoder_input_ids", Tensor())).numel() for window in windows
    )


def _sample(batches: Batches) -> Batches:
    """A sum for each row needs far fewer tokens than a Hessian. The windows are drawn, since kinds take turns."""
    windows = _windows(batches)
    count = max(len(windows) // _SAMPLED, -(-_FEWEST_TOKENS * len(windows) // max(1, _tokens(windows))))
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0), device="cpu")
    return [windows[place] for place in sorted(order[:count].tolist())]


def _windows(batches: Batches) -> Batches:
    return [
        {key: x[row : row + 1, :_MAX_TOKENS] if x.ndim == 2 else x[row : row + 1] for key, x in batch.items()}
        for batch in batches
        for row in range(len(next(iter(batch.values()))))
    ]


def _fisher(
    stream: Stream, modules: Sequence[nn.Module], windows: Batches, seed: int, unscored: int = 0
) -> list[Tensor]:
    """The squared gradient of each module's outputs, summed over the first tokens and over all. It may be 0."""
    totals = [torch.zeros(2, 1, device=stream.device) for _ in modules]
    starts: list[Tensor] = []

    def watch(place: int, _: nn.Module, args: object, output: Tensor) -> Tensor:
        def add(gradient: Tensor) -> None:
            squares = gradient.flatten(0, -2).float().square()
            first = squares[: gradient.ndim == 3].sum(dim=0)
            totals[place] = totals[place] + torch.stack([first, squares.sum(dim=0)])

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
                logits = forward(stream.model, window).logits[0, unscored:].float()
                chances = torch.rand(len(logits), generator=generator, device=logits.device)
                loss = nn.functional.cross_entropy(logits, drawn(logits.detach(), chances), reduction="sum")
                if loss.requires_grad:
                    torch.autograd.grad(loss, tuple(starts), allow_unused=True)
            starts.clear()
    return totals
