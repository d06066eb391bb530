"""Takes chats through a model's chat template, and finds the assistant's tokens."""

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError, UndefinedError

from quant.data.chats import REASONING_KEYS, Chat, Message
from quant.errors import InputError

_MARK = "\ue000\ue001"  # stands in for a turn's text, to show where the template puts it
_GENERATION = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
# Some templates write today's date, which would change the scores from one night to the next. A template can be
# given only plain data, so its clock is replaced by a macro.
_DATE_CODES = ["%-d", "%-m", *(f"%{letter}" for letter in "aAbBdHIjmMpSyY")]
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('{code}', '{datetime(2025, 1, 1).strftime(code)}')" for code in _DATE_CODES)
    + " }}{% endmacro %}\n"
)
_PROBE = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}]
Span = tuple[int, int]


class Conversation(NamedTuple):
    """The tokens of one chat, and for each whether its prediction is scored. The first never is."""

    ids: np.ndarray
    scored: np.ndarray
    cut: bool = False
    """Whether the chat was longer than a window."""


class ChatEncoder:
    """A chat's tokens are those of `apply_chat_template`, cut off at the end of one window."""

    def __init__(self, tokenizer: Any, window: int, bos: str, score: str) -> None:
        self.tokenizer, self.window, self.score = tokenizer, window, score
        self.start = tokenizer.bos_token_id if bos == "window" else None
        if bos == "window" and self.start is None:
            raise InputError("eval.bos is `window`, but the model's tokenizer has no BOS token")
        controls = sorted((token for token in tokenizer.get_added_vocab() if token.strip()), key=len)
        self._control = re.compile("|".join(map(re.escape, reversed(controls))) or "(?!)")

    def encode(self, chats: Iterable[Chat], label: str) -> Iterator[Conversation]:
        """Encodes the chats one by one, as they are asked for."""
        for chat in chats:
            try:
                yield self._encode(chat.messages, chat.tools)
            except Exception as error:  # a template can raise anything
                opening = " ".join(chat.said_by("user", "assistant").split())[:60]
                raise InputError(
                    f"{label}: the chat template of the model fails on the conversation {opening!r}...: {error}"
                ) from error

    def prompt(self, messages: Sequence[Message], tools: Any = None, **options: Any) -> list[int]:
        """The tokens after which the model writes its reply to these turns. The options go to the template."""
        try:
            text = self._render(messages, tools, add_generation_prompt=True, **options)
        except Exception as error:  # a template can raise anything
            raise InputError(f"the chat template of the model fails on a plain request: {error}") from error
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def started(self, ids: list[int]) -> list[int]:
        """The tokens with the BOS token in front, if `eval.bos` asks for it."""
        return ids if self.start is None or ids[:1] == [self.start] else [self.start, *ids]

    def _encode(self, messages: list[Message], tools: Any) -> Conversation:
        text = self._render(messages, tools)
        found = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=self.tokenizer.is_fast, verbose=False
        )
        ids = np.array(found["input_ids"], dtype=np.int64)
        if self.score == "all":
            scored = np.ones(len(ids), bool)
        elif not self.tokenizer.is_fast:
            scored = np.zeros(len(ids), bool)
            for start, stop in self._spans(messages, tools, text):
                before, after = (self._count(part) for part in (text[:start].rstrip(" "), text[:stop]))
                scored[before:after] = True
        elif _GENERATION.search(template := dated_template(self.tokenizer, tools)):
            marked = self.tokenizer.apply_chat_template(
                self._shaped(messages),
                tools,
                chat_template=template,
                return_dict=True,
                return_assistant_tokens_mask=True,
            )
            scored = np.array(marked["assistant_masks"], bool)
        else:
            scored = np.zeros(len(ids), bool)
            starts, stops = np.array(found["offset_mapping"]).reshape(-1, 2).T
            for start, stop in self._spans(messages, tools, text):
                scored |= (stops > start) & (starts < stop)
                if scored[self.window :].any():
                    break
        if self.start is not None and ids[:1].tolist() != [self.start]:
            ids, scored = np.insert(ids, 0, self.start), np.insert(scored, 0, False)
        scored[:1] = False
        return Conversation(ids[: self.window].copy(), scored[: self.window].copy(), len(ids) > self.window)

    def _count(self, text: str) -> int:
        return len(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _render(self, messages: Sequence[Message], tools: Any, **options: Any) -> str:
        template = dated_template(self.tokenizer, tools)
        return self.tokenizer.apply_chat_template(
            self._shaped(messages), tools, chat_template=template, tokenize=False, **options
        )

    def _shaped(self, messages: Sequence[Message]) -> list[Message]:
        if not self._wants_parts:
            return list(messages)
        return [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]

    @cached_property
    def _wants_parts(self) -> bool:
        """Whether the template drops a turn's text unless it is a list of parts, as some for images do."""
        try:
            return _MARK not in self.tokenizer.apply_chat_template(_PROBE, tokenize=False)
        except (TypeError, UndefinedError):
            return True
        except TemplateError:  # it refuses this conversation, which says nothing of others
            return False

    def _spans(self, messages: list[Message], tools: Any, text: str) -> Iterator[Span]:
        """Where each of the assistant's turns stands in the text, with the token that ends it.

        The whole conversation is rendered again with a mark in the turn's place. That holds for templates which
        write a turn differently once others follow it, as rendering ever longer starts does not.
        """
        for place, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            rest, calls = messages[place + 1 :], "tool_calls" in message
            while (
                calls and rest and rest[0]["role"] != "user"
            ):  # a tool's answer makes no sense without its call
                rest = rest[1:]
            kept = {
                key: value for key, value in message.items() if key not in ("tool_calls", *REASONING_KEYS)
            }
            marked = self._render([*messages[:place], kept | {"content": _MARK}, *rest], tools)
            head, shown, tail = marked.rpartition(_MARK)
            if not shown:
                continue
            start = _common_start(text, head)
            if calls:
                yield (
                    start,
                    self._end_of_call(text, start, self._render(messages[: place + 1], tools).rstrip()),
                )
            else:
                stop = max(start, len(text) - _common_start(text[::-1], tail[::-1]))
                yield start, self._end_of_turn(text, stop)

    def _end_of_call(self, text: str, start: int, so_far: str) -> int:
        """A call ends as the conversation up to it does, or at the usual end of a turn if that comes first."""
        own = text.startswith(so_far)
        endings = [self._closer, *([] if own else self._control.findall(so_far)[-1:])]
        stops = [found + len(end) for end in endings if end and (found := text.find(end, start)) >= 0]
        if not (own or stops):
            raise InputError("the end of its tool call cannot be found; set `eval.score: all`")
        return min(stops + [len(so_far)] * own)

    @cached_property
    def _closer(self) -> str:
        """What ends a turn. A model writes that token, but not the line break that a template adds after it."""
        tail = self._render(_PROBE, None).rpartition(_MARK)[2].rstrip()
        return tail[: found.end()] if (found := self._control.search(tail)) else tail

    def _end_of_turn(self, text: str, stop: int) -> int:
        if text.startswith(self._closer, stop):
            return stop + len(self._closer)
        found = self._control.search(text, stop)
        return found.end() if found and not text[stop : found.start()].strip() else stop


def dated_template(tokenizer: Any, tools: Any = None) -> str:
    """The tokenizer's chat template, in which it is always the same day."""
    template = tokenizer.get_chat_template(None, tools)
    return _FIXED_DATE + template if "strftime_now" in template else template


def _common_start(text: str, other: str) -> int:
    if text.startswith(other):
        return len(other)
    return next((place for place, (a, b) in enumerate(zip(text, other, strict=False)) if a != b), len(text))
