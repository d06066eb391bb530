"""How windows of text or conversations lie in batches, and which of their positions are scored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from quant.data.conversations import Conversation

Windows = Tensor | Sequence[Conversation]
"""Token ids [windows, window], or conversations that each have a scored token."""
FIRST_WINDOWS = 2


class Batch(NamedTuple):
    """Windows of one width that go through the model together."""

    windows: slice
    tokens: slice
    positions: slice
    """Its share of the scored positions."""


@dataclass(frozen=True)
class Layout:
    """All windows end to end. A batch is a slice of these tensors, so it needs no upload and no read."""

    widths: Sequence[int]
    """Each window's tokens, with its padding."""
    counts: Sequence[int]
    """Each window's scored positions."""
    tokens: Tensor
    targets: Tensor
    """The token that each scored position predicts."""
    picks: Tensor | None = None
    """Which of all predicting positions are scored. It is None for text, where all are."""
    order: Sequence[int] | None = None
    """Conversations: each one's place among those that were given."""
    halved: bool = False
    """Whether its first batch takes up to half of the windows, so that two workers can share even a few."""

    @classmethod
    def of(cls, windows: Windows) -> Self:
        """Conversations are sorted by length and padded at the end, which a causal model never looks ahead to."""
        if isinstance(windows, Tensor):
            count, width = windows.shape
            return cls([width] * count, [width - 1] * count, windows.flatten(), windows[:, 1:].flatten())
        order = sorted(range(len(windows)), key=lambda place: -_padded(len(windows[place].ids)))
        chats, longest = [windows[place] for place in order], widest(windows)
        widths = [min(_padded(len(chat.ids)), longest) for chat in chats]
        pairs = list(zip(chats, widths, strict=True))
        tokens = [np.pad(chat.ids, (0, width - len(chat.ids)), "edge") for chat, width in pairs]
        scored = [np.pad(chat.scored[1:], (0, width - len(chat.ids))) for chat, width in pairs]
        return cls(
            widths,
            [int(chat.scored.sum()) for chat in chats],
            torch.from_numpy(np.concatenate(tokens)),
            torch.from_numpy(np.concatenate([chat.ids[chat.scored] for chat in chats])),
            torch.from_numpy(np.flatnonzero(np.concatenate(scored))),
            order,
        )

    def to(self, device: torch.device | str) -> Self:
        picks = None if self.picks is None else self.picks.to(device)
        return replace(self, tokens=self.tokens.to(device), targets=self.targets.to(device), picks=picks)

    def batches(self, tokens: int) -> Iterator[Batch]:
        """Batches of up to so many tokens. Unless `halved`, the first is small, so that a collapse costs little."""
        token_at, position_at = (list(accumulate(sizes, initial=0)) for sizes in (self.widths, self.counts))
        start = 0
        for width, alike in groupby(self.widths):
            end = start + len(list(alike))
            while start < end:
                most = max(1, tokens // width)
                first = min(most, -(-len(self.widths) // 2)) if self.halved else FIRST_WINDOWS
                stop = min(end, start + (most if start else first))
                yield Batch(
                    slice(start, stop),
                    slice(token_at[start], token_at[stop]),
                    slice(position_at[start], position_at[stop]),
                )
                start = stop

    def ids(self, batch: Batch) -> Tensor:
        return self.tokens[batch.tokens].view(-1, self.widths[batch.windows.start])

    def pick(self, batch: Batch, hidden: Tensor) -> Tensor:
        """The scored positions among all that predict a token."""
        if self.picks is None:
            return hidden
        before = batch.tokens.start - batch.windows.start
        return hidden.index_select(0, (self.picks[batch.positions] - before).to(hidden.device))

    def contexts(self) -> Tensor:
        """How many tokens each scored position has seen."""
        each = torch.cat([torch.arange(1, width) for width in self.widths])
        return each if self.picks is None else each[self.picks]

    def window_means(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the scored positions of each window that `values` reach, in the order they were given in."""
        if self.order is None:
            means = values.double().view(-1, self.counts[0]).mean(dim=1)
            return means, torch.full_like(means, self.counts[0])
        counts = torch.tensor(self.counts)
        counts = counts[counts.cumsum(0) <= len(values)]
        means = torch.segment_reduce(values.double(), "mean", lengths=counts)
        given = torch.tensor(self.order[: len(counts)]).argsort()
        return means[given], counts[given].double()


def _padded(length: int) -> int:
    """Adds at most a quarter, and never passes a power of two, at which some models change their rotary scale."""
    step = 1 << max(2, (length - 1).bit_length() - 3)
    return -(-length // step) * step


def widest(windows: Windows) -> int:
    """The tokens of the longest window."""
    return windows.shape[1] if isinstance(windows, Tensor) else max(len(chat.ids) for chat in windows)


def scored_positions(windows: Windows) -> int:
    """How many predictions are scored."""
    if isinstance(windows, Tensor):
        return windows.numel() - len(windows)
    return sum(int(chat.scored.sum()) for chat in windows)


def content_key(windows: Windows) -> bytes:
    """Equal for windows that give equal scores."""
    if isinstance(windows, Tensor):
        return windows.numpy().tobytes()
    return b"|".join(chat.ids.tobytes() + chat.scored.tobytes() for chat in windows)


def first_windows(windows: Windows) -> Windows:
    """The first two windows, or the first conversations that have as many tokens as two of the longest."""
    if isinstance(windows, Tensor):
        return windows[:FIRST_WINDOWS]
    room = FIRST_WINDOWS * widest(windows)
    return windows[: sum(total <= room for total in accumulate(len(chat.ids) for chat in windows))]
