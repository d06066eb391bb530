"""Text or chats as one model's tokens: those that are scored, calibrated on and raced on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import accumulate, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quant.config.trial import Trial
from quant.data import ChatData, Data, MixedData, TextData
from quant.data.conversations import ChatEncoder, Conversation
from quant.data.corpus import RACE_WINDOW, evenly_spaced
from quant.data.identity import no_chat_template, text_key
from quant.data.mixed import MIXED, OWN, Amount, starts
from quant.data.windows import cut_windows
from quant.errors import InputError
from quant.metrics.layout import Windows
from quant.runtime.loaded_model import LoadedModel
from quant.runtime.writing import write_documents

Batch = dict[str, Tensor]
RaceWindows = Tensor | Sequence[Sequence[Conversation]]
"""Each has equally many scored tokens. Of chats, it takes as many conversations as that needs."""
_RACE_SHARE = 4  # of chats and of held-out text, calibration leaves one part in so many to searches
_FEWEST_RACE_WINDOWS = 4
# Of a written document. The prediction from one token alone can have 100 times the KL of the others, and would be
# half of a short document's.
_UNSCORED = 1 / 8


class TokenSource(ABC):
    """Cheap to make: its tokens live in the worker's cache."""

    def __init__(self, trial: Trial, loaded: LoadedModel, data: Any, label: str) -> None:
        assert trial.eval.window
        self.trial, self.loaded, self.label, self.window = trial, loaded, label, trial.eval.window
        self.data = data
        self._key = (trial.model.fingerprint, data.fingerprint, self.window, trial.eval.bos)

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

    @property
    def given(self) -> "TokenSource | None":
        """The part that is there without the model writing it."""
        return self

    def kinds(self) -> Sequence[str] | None:
        """The kind of each scored window, if there are several."""
        return None

    def remark(self) -> str | None:
        """What a row should say about data that was not scored."""
        return None

    def _shuffled(self, count: int, seed: int) -> Tensor:
        return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


class TextTokens(TokenSource):
    """A text, cut into whole windows."""

    data: TextData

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

    data: ChatData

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


class MixedTokens(TokenSource):
    """Documents that the model has written, each a window of its own, and as many tokens of the user's own data."""

    data: MixedData

    def __init__(self, trial: Trial, loaded: LoadedModel, data: MixedData, label: str) -> None:
        super().__init__(trial, loaded, data, label)
        self._tested = data.tested(trial.eval.max_tokens, self.window)
        half = trial.eval.model_copy(
            update={"max_tokens": max(1, self._tested.tokens // self.window) * self.window}
        )
        self._own = None
        if data.own is not None:
            self._own = token_source(trial.model_copy(update={"eval": half}), loaded, data.own, label)

    @property
    def given(self) -> TokenSource | None:
        return self._own

    def _documents(self, amount: Amount) -> np.ndarray:
        key = text_key(self.trial, amount)
        if self.data.written is None:
            return self._cached(
                (key,), lambda: write_documents(self.loaded, self.trial, [amount])[0], lambda ids: ids.nbytes
            )
        if key not in self.data.written:
            raise InputError(f"the results lack texts/{key}.json, which {self.trial.model.name} had to write")
        return self.data.written[key]

    def _own_scored(self) -> list[Conversation]:
        return _conversations(self._own.scored()) if self._own else []

    def everything(self) -> list[Conversation]:
        return self.scored()

    def scored(self) -> list[Conversation]:
        return self._own_scored() + _conversations(self._documents(self._tested), _UNSCORED)

    def kinds(self) -> list[str]:
        written = starts(self._tested.part, self._tested.count)
        return [OWN] * len(self._own_scored()) + [start.kind for start in written]

    def remark(self) -> str | None:
        blend = f"The scores are of a blend of this data and `{MIXED}`, and `kl_by_kind` has each apart."
        return " ".join(filter(None, [blend, self._own.remark()])) if self._own else None

    def calibration(self, windows: int) -> list[Batch]:
        own = self._own.calibration(_half(windows)) if self._own else []
        return own + token_batches(torch.tensor(self._documents(self.data.calibrated(windows, self.window))))

    def race_windows(self, reserved: int, length: int = RACE_WINDOW) -> list[Sequence[Conversation]]:
        """The kinds take turns, and every other window is of the user's data for as long as that lasts."""
        documents = self._documents(self.data.raced(self.window))[:, :length]
        each = max(1, min(min(length, self.window) // documents.shape[1], len(documents) // 2))
        written = [
            _conversations(documents[n : n + each], _UNSCORED)
            for n in range(0, len(documents) - each + 1, each)
        ]
        own = self._own.race_windows(_half(reserved), length) if self._own else []
        own = [[chat] for chat in _conversations(own)] if isinstance(own, Tensor) else own
        return [window for pair in zip_longest(own[: len(written) + 1], written) for window in pair if window]


def _half(windows: int) -> int:
    return -(-windows // 2)


def _conversations(windows: Windows | np.ndarray, unscored: float = 0.0) -> list[Conversation]:
    """Windows of text as conversations in which every token counts, but for a share at the start."""
    if not isinstance(windows, Tensor | np.ndarray):
        return list(windows)
    scored = np.arange(windows.shape[1]) >= max(1, unscored * windows.shape[1])
    return [Conversation(ids, scored) for ids in np.array(windows.tolist(), dtype=np.int64)]


def token_source(trial: Trial, loaded: LoadedModel, data: Data, label: str) -> TokenSource:
    """The tokens of some data under a trial's protocol. The label names the data in errors."""
    if isinstance(data, MixedData):
        return MixedTokens(trial, loaded, data, label)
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
