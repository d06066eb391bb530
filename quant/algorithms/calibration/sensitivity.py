"""How much a model's predictions move when a layer's outputs do."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from typing import Any

import torch
from torch import Tensor, nn

from quant.algorithms.calibration.stream import Batches, Stream, forward
from quant.config.trial import digest
from quant.crew import shared
from quant.models.head import float32_logits
from quant.models.layers import Layer
from quant.models.sampling import drawn
from quant.models.streaming import recomputed
from quant.progress import advance

_EMBEDDING_WINDOWS = 2
_SAMPLED, _FEWEST_TOKENS, _MOST_TOKENS = 4, 2048, 16384  # one window in so many, within these limits
_ENOUGH_ROUTED = 32  # tokens, for an expert to borrow no sensitivity
MAX_TOKENS = 512  # of each window: a backward pass keeps every block's activations


def sensitivities(
    model: nn.Module,
    layers: Sequence[Layer],
    batches: Batches,
    seed: int,
    unscored: int = 0,
    borrows: bool = True,
    key: str | None = None,
) -> Iterator[tuple[list[Layer], Tensor]]:
    """For each output of each layer, the Fisher information: KL ≈ ½ Σ Fisher · mean squared change.

    It is the squared gradient of the loss, on tokens drawn from the model's own predictions. It has two rows,
    for the windows' first tokens and for the later ones, each as if all `summed_tokens` were of its sort.
    The loss leaves out so many `unscored` predictions at each window's start.

    The experts of one tensor come together, along a further axis in front. If it `borrows`, see `_borrowed`.
    With a `key` that names the batches, a crew divides the windows.
    """
    stream = Stream(model, layers, batches)
    watched, windows = [stream.module_of(layer) for layer in stream.layers], _sample(batches)
    routed = {
        weight: torch.zeros((), device=stream.device)
        for layer, weight in stream.weights.items()
        if borrows and layer.kind == "experts"
    }
    name = key and [key, [layer.name for layer in layers]]
    summed = _fisher(stream, watched, windows, seed, name, unscored, routed)
    totals = dict(zip(stream.layers, summed, strict=True))
    tokens = _tokens(windows)
    for _, same in groupby(layers, key=lambda layer: layer.path):
        layer, *_ = group = list(same)
        if layer.kind == "embedding":  # each row counts as often as it is looked up
            ids = torch.cat([window["input_ids"].flatten() for window in windows])
            yield group, ids.bincount(minlength=layer.rows).float().to(stream.device).repeat(2, 1)
            continue
        first, everywhere = torch.stack([totals.pop(each).expand(2, layer.rows) for each in group]).unbind(1)
        found = torch.stack([first * (tokens / len(windows)), (everywhere - first).clamp(min=0)], dim=1)
        if stream.weights[layer] in routed:
            found = _borrowed(found, torch.stack([routed[stream.weights[each]] for each in group]))
        yield group, found if layer.kind == "experts" else found[0]


def embedding_sensitivity(
    model: Any, batches: Batches, seed: int, path: str = "", key: str | None = None
) -> Tensor:
    """The Fisher information of each column of one token's embedding. A few windows are enough for that.

    The `path` names a table other than the model's input embeddings.
    """
    stream, windows = Stream(model, [], batches), _windows(batches)[:_EMBEDDING_WINDOWS]
    table = stream.model.get_submodule(path) if path else stream.model.get_input_embeddings()
    (total,) = _fisher(stream, [table], windows, seed, key and [key, path])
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
    fewest, most = (
        -(-each * len(windows) // max(1, _tokens(windows))) for each in (_FEWEST_TOKENS, _MOST_TOKENS)
    )
    count = max(min(len(windows) // _SAMPLED, most), fewest)
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0), device="cpu")
    return [windows[place] for place in sorted(order[:count].tolist())]


def _borrowed(fisher: Tensor, tokens: Tensor) -> Tensor:
    """Moves an expert with few tokens towards the mean of its tensor, since other text may well need it more."""
    enough = tokens.mean().clamp(1e-6, _ENOUGH_ROUTED)
    return fisher.lerp(fisher.mean(dim=0), (1 - tokens / enough).clamp(min=0)[:, None, None])


def _windows(batches: Batches) -> Batches:
    return [
        {key: x[row : row + 1, :MAX_TOKENS] if x.ndim == 2 else x[row : row + 1] for key, x in batch.items()}
        for batch in batches
        for row in range(len(next(iter(batch.values()))))
    ]


def _fisher(
    stream: Stream,
    modules: Sequence[nn.Module],
    windows: Batches,
    seed: int,
    name: object,
    unscored: int = 0,
    routed: dict[Any, Tensor] | None = None,
) -> list[Tensor]:
    """The squared gradient of each module's outputs, summed over the first tokens and over all. It may be 0.

    For the modules in `routed`, only tokens whose input is not zero count, and their number is added there.
    """
    totals = [torch.zeros(2, 1, device=stream.device) for _ in modules]

    def watch(found: list[Any], place: int, x: Tensor) -> Callable[[Tensor], None]:
        own = x.flatten(0, -2).any(dim=1, keepdim=True) if routed and modules[place] in routed else None

        def add(gradient: Tensor) -> None:
            squares = gradient.flatten(0, -2).float().square()
            if own is not None:
                squares *= own
            first = squares[: gradient.ndim == 3].sum(dim=0)
            found.append(
                (place, torch.stack([first, squares.sum(dim=0)]), None if own is None else own.sum())
            )

        return add

    for place, sums, tokens in backward_passes(stream, modules, watch, windows, seed, name, unscored):
        totals[place] = totals[place] + sums
        if routed and tokens is not None:
            routed[modules[place]] += tokens
    return totals


def backward_passes(
    stream: Stream,
    modules: Sequence[nn.Module],
    watcher: Callable[[list[Any], int, Tensor], Callable[[Tensor], None]],
    windows: Batches,
    seed: int,
    name: object,
    unscored: int = 0,
) -> Iterator[Any]:
    """What a watcher finds on each window in turn. With a `name` for all of that, a crew divides the windows.

    It is given a list to add to, and a module's place and input. It returns a function, which is shown the gradient of
    that module's output. The loss is that of tokens drawn from the model's own predictions, after the first `unscored`.
    """
    starts: list[Tensor] = []
    found: list[Any] = []

    def watch(place: int, module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not output.requires_grad:
            starts.append(output.requires_grad_())
        output.register_hook(watcher(found, place, args[0]))
        return output.clone()  # which the model may change in place

    def through(number: int) -> list[Any]:
        advance(number, len(windows))
        found.clear()
        with torch.enable_grad():
            logits = forward(stream.model, windows[number]).logits[0, unscored:].float()
            targets = drawn(logits.detach(), chances[number])
            loss = nn.functional.cross_entropy(logits, targets, reduction="sum")
            if loss.requires_grad:
                torch.autograd.grad(loss, tuple(starts), allow_unused=True)
        starts.clear()
        return [*found]

    generator = torch.Generator(stream.device if stream.device.type == "cuda" else "cpu").manual_seed(seed)
    chances = [
        torch.rand(max(0, _tokens([window]) - unscored), generator=generator, device=stream.device)
        for window in windows
    ]
    about = digest([name, seed])
    named = None if name is None else lambda number: ["gradients", about, number]
    with float32_logits(stream.model), recomputed(stream.model), contextlib.ExitStack() as hooks:
        for place, module in enumerate(modules):
            hooks.enter_context(module.register_forward_hook(partial(watch, place)))
        yield from chain.from_iterable(shared(named, range(len(windows)), through))
