"""The KL on each kind of text."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quant.config.measurement import KindKl
from quant.metrics.layout import Layout

_FEWEST_STRETCHES = 4


def kl_by_kind(kl: Tensor, layout: Layout, kinds: Sequence[str]) -> list[KindKl]:
    """From the KL of every scored position, and the kind of each window in the order it was given in.

    Neighbouring tokens are alike, so the standard error is that of the means of equal stretches. There is one for
    each of the kind's windows, and at least four.
    """
    windows = dict(
        zip(layout.order or range(len(kinds)), kl.double().split(list(layout.counts)), strict=True)
    )
    found = []
    for kind in dict.fromkeys(kinds):
        own = [windows[place] for place, each in enumerate(kinds) if each == kind]
        tokens = torch.cat(own)
        count = min(len(tokens), max(len(own), _FEWEST_STRETCHES))
        means = torch.stack([stretch.mean() for stretch in tokens.tensor_split(count)])
        stderr = (means.std() / count**0.5).item() if count > 1 else None
        found.append(KindKl(kind=kind, kl=max(0.0, tokens.mean().item()), stderr=stderr, tokens=len(tokens)))
    return found
