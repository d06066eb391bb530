"""Text or chats as one model's tokens: those that are scored, calibrated on and raced on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quant.config.trial import Trial
from quant.data import ChatData, Data, TextData
from quant.data.conversations import ChatEncoder, Conversation
from quant.data.corpus import evenly_spaced
from quant.data.identity import no_chat_template
from quant.data.windows import cut_windows
from quant.errors import InputError
from quant.metrics.layout import Windows
from quant.runtime.loaded_model import LoadedModel

Batch = dict[str, Tensor]
RaceWindows = Tensor | Sequence[Sequence[Conversation]]
"""Each has equally many scored tokens. Of chats, it takes as many conversations as that needs."""
RACE_WINDOW = 128
_RACE_SHARE = 4  # of chats and of held-out text, calibration leaves one part in so many to searches
_FEWEST_RACE_WINDOWS = 4


class TokenSource(ABC):
    """Cheap to make: its tokens live in the worker's cache."""

    def __init__(self, trial: Trial, loaded: LoadedModel, fingerprint: str, label: str) -> None:
        assert trial.eval.window
        self.trial, self.loaded, self.label, self.window = trial, loaded, label, trial.eval.window
        self._key = (trial.model.fingerprint, fingerprint, self.window, trial.eval.bos)

    def _cached(self, key: tuple[Any, ...], make: Callable[[], Any], size: Callable[[Any], int]) -> Any:
        return self.loaded.cache.get((*key, *self._key), make, size)

    @abstractmethod
    def everything(self) -> Windows:
        """All of the data."""

    @abstractmethod
    def scored(self) -> Windows:
        """The start of the data, as far as `eval.max_tokens` reaches."""

    @abstractmethod
    def calibration(self, windows: int) -> list[Batch]:
        """The model's inputs for so many windows. They hold no padding."""

    @abstractmethod
    def race_windows(self, reserved: int, length: int = RACE_WINDOW) -> RaceWindows:
        """Windows of up to `length` tokens in a seeded order, apart from what `calibration(reserved)` takes."""

    def remark(self) -> str | None:
        """What a row should say about data that was not scored."""
        return None

    def _shuffled(self, count: int, seed: int) -> Tensor:
        return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


class TextTokens(TokenSource):
    """A text, cut into whole windows."""

    def __init__(self, trial: Trial, loaded: LoadedModel, data: TextData, label: str) -> None:
        super().__init__(trial, loaded, data.fingerprint, label)
        self.data = data

    def _cut(self, max_tokens: int | None) -> Tensor:
        settings = (self.window, self.trial.eval.bos, max_tokens, self.label)
        return self._cached(
            ("windows", max_tokens),
            lambda: cut_windows(self.loaded.preprocessor, self.data.text, *settings),
            lambda windows: windows.nbytes,
        )

    def everything(self) -> Tensor:
        return self._cut(None)

    def scored(self) -> Tensor:
        windows = self._cut(wanted := self.trial.eval.max_tokens)
        if self.data.cut_short and windows.numel() != wanted:
            raise InputError(
                f"{self.label} has only {windows.numel()} tokens in its first {len(self.data.text)} characters; "
                "the tokenizer does not suit it"
            )
        return windows

    def _reserved(self, count: int, wanted: int) -> list[int]:
        most = count - count // _RACE_SHARE if self.trial.dataset.hold_out else count
        return evenly_spaced(count, min(wanted, most))

    def calibration(self, windows: int) -> list[Batch]:
        full = self.everything()
        return token_batches(full[self._reserved(len(full), windows)])

    def race_windows(self, reserved: int, length: int = RACE_WINDOW) -> Tensor:
        full = self.everything()
        free = torch.ones(len(full), dtype=torch.bool)
        free[self._reserved(len(full), reserved)] = False
        each = int(self.trial.eval.bos == "window")
        body = min(length, full.shape[1]) - each
        pieces = full[free, each:].unfold(1, body, body).flatten(0, 1)
        pieces = torch.cat([full[:1, :each].expand(len(pieces), each), pieces], dim=1)
        return pieces[self._shuffled(len(pieces), self.trial.seed)]


class ChatTokens(TokenSource):
    """Conversations, each of which is a window of its own."""

    def __init__(self, trial: Trial, loaded: LoadedModel, data: ChatData, label: str) -> None:
        super().__init__(trial, loaded, data.fingerprint, label)
        self.data = data

    def _encoded(self, max_tokens: int | None) -> list[Conversation]:
        settings = self.trial.eval

        def encode() -> list[Conversation]:
            if not self.loaded.preprocessor.chat_template:
                raise no_chat_template(self.trial.model.name)
            encoder = ChatEncoder(self.loaded.preprocessor, self.window, settings.bos, settings.score)
            found, used = [], 0
            for chat in encoder.encode(self.data.chats, f"{self.label}, with model {self.trial.model.name}"):
                used += len(chat.ids) * bool(chat.scored.any())
                if max_tokens and used > max_tokens:
                    break
                found.append(chat)
            return found

        key = ("chats", self.trial.model.chat_template, settings.score, max_tokens)
        return self._cached(key, encode, lambda found: sum(9 * len(chat.ids) + 400 for chat in found))

    def everything(self) -> list[Conversation]:
        return [chat for chat in self._encoded(None) if len(chat.ids) > 1]

    def scored(self) -> list[Conversation]:
        if found := [chat for chat in self._encoded(self.trial.eval.max_tokens) if chat.scored.any()]:
            return found
        raise InputError(
            f"no conversation of {self.label} has an assistant's token among its first {self.window}, with the "
            f"chat template of {self.trial.model.name}; raise eval.window, or set `eval.score: all`"
        )

    def remark(self) -> str | None:
        chats = self._encoded(self.trial.eval.max_tokens)
        cut, empty = sum(chat.cut for chat in chats), sum(not chat.scored.any() for chat in chats)
        parts = [f"{cut} ran past {self.window} tokens, where each was cut"] if cut else []
        parts += [f"{empty} had no token to score"] if empty else []
        return f"Of {len(chats)} conversations, {', and '.join(parts)}." if parts else None

    def _divided(self, windows: int) -> tuple[list[Conversation], list[Conversation]]:
        """The conversations for calibration, which have up to the tokens of so many windows, and the others."""
        everything = self.everything()
        chats = [everything[place] for place in self._shuffled(len(everything), 0).tolist()]
        totals = accumulate(len(chat.ids) for chat in chats[: len(chats) - len(chats) // _RACE_SHARE])
        count = sum(total <= windows * self.window for total in totals)
        return chats[:count], chats[count:]

    def calibration(self, windows: int) -> list[Batch]:
        if not (chats := self._divided(windows)[0]):
            raise InputError(f"{self.label} has no tokens under the chat template of {self.trial.model.name}")
        return model_inputs(chats)

    def race_windows(self, reserved: int, length: int = RACE_WINDOW) -> list[list[Conversation]]:
        free = [chat for chat in self._divided(reserved)[1] if chat.scored.any()]
        total = sum(int(chat.scored.sum()) for chat in free)
        size = max(1, min(length, total // (2 * _FEWEST_RACE_WINDOWS)))
        windows, current, left = [], [], size
        for place in self._shuffled(len(free), self.trial.seed).tolist():
            targets = np.flatnonzero(free[place].scored)[:left]
            stop, left = targets[-1] + 1, left - len(targets)
            current.append(Conversation(free[place].ids[:stop], free[place].scored[:stop]))
            if not left:
                windows.append(current)
                current, left = [], size
        return windows


def token_source(trial: Trial, loaded: LoadedModel, data: Data, label: str) -> TokenSource:
    """The tokens of some data under a trial's protocol. The label names the data in errors."""
    if isinstance(data, ChatData):
        return ChatTokens(trial, loaded, data, label)
    assert isinstance(data, TextData)
    return TextTokens(trial, loaded, data, label)


def token_batches(windows: Tensor) -> list[Batch]:
    """Windows of token ids as a model's inputs, about 2048 tokens at a time."""
    return [{"input_ids": ids} for ids in torch.split(windows, max(1, 2048 // windows.shape[1]))]


def model_inputs(windows: Windows) -> list[Batch]:
    """Batches without padding, so only conversations of equal length share one."""
    if isinstance(windows, Tensor):
        return token_batches(windows)
    by_length: dict[int, list[np.ndarray]] = {}
    for chat in windows:
        by_length.setdefault(len(chat.ids), []).append(chat.ids)
    return [batch for ids in by_length.values() for batch in token_batches(torch.from_numpy(np.stack(ids)))]
