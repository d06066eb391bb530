"""Weighs each calibration token by the loss's gradient at a layer's output, as GuidedQuant does."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quant.algorithms.calibration.sensitivity import MAX_TOKENS, backward_passes
from quant.algorithms.calibration.stream import Batches, Sharing, Stream
from quant.models.layers import Layer

# A few tokens have most of the gradient. In full, these weights would leave a Hessian too few to rest on.
_FLOOR, _POWER = 0.02, 0.5


def token_weights(
    model: nn.Module,
    layers: Sequence[Layer],
    batches: Batches,
    seed: int,
    unscored: int = 0,
    key: str | None = None,
) -> Iterator[tuple[list[Layer], Tensor]]:
    """Each group of layers with one input, and a weight for every token of the batches in turn. Their mean is 1.

    A long window is taken in pieces, each behind the window's first token, on which attention rests. Experts, and
    layers that are not called once for each token, get no weights.
    """
    dense = [layer for layer in layers if layer.kind == "linear"]
    stream, sharing = Stream(model, dense, batches), Sharing()
    pieces = [
        (torch.cat([ids[:1], ids[start : start + MAX_TOKENS - 1]])[None], int(start > 1))
        for batch in batches
        for ids in batch["input_ids"]
        for start in range(1, max(2, len(ids)), MAX_TOKENS - 1)
    ]
    squares: dict[Layer, list[Tensor]] = {layer: [] for layer in dense}
    groups: dict[Layer, list[Layer]] = {}

    def watch(found: list[Any], place: int, x: Tensor) -> Callable[[Tensor], None]:
        layer = dense[place]
        group = sharing.groups[layer] if sharing.leads(layer, x) else None
        return lambda gradient: found.append(
            (layer, group, gradient.flatten(0, -2).float().square().sum(dim=1))
        )

    modules, windows = [*map(stream.module_of, dense)], [{"input_ids": ids} for ids, _ in pieces]
    name = key and [key, "tokens", [layer.name for layer in dense]]
    for layer, group, values in backward_passes(stream, modules, watch, windows, seed, name, unscored):
        squares[layer].append(values)
        groups |= {layer: group} if group else {}
    lengths = [ids.numel() for ids, _ in pieces]
    for group in (groups[layer] for layer in dense if layer in groups):
        if all([len(part) for part in squares[layer]] == lengths for layer in group):
            each = torch.stack(
                [
                    torch.cat([part[again:] for part, (_, again) in zip(squares[layer], pieces, strict=True)])
                    for layer in group
                ]
            )
            weights = (
                (each / each.mean(dim=1, keepdim=True)).nan_to_num_(1.0).mean(dim=0) + _FLOOR
            ) ** _POWER
            yield group, weights / weights.mean()
