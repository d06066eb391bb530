"""Decides which columns of a table hold its text or its chats, and refuses where that is in doubt."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quant.data.chats import Chat, turns_in
from quant.data.words import words
from quant.errors import InputError, suggest

Record = Mapping[str, Any]
TEXT_COLUMNS = ("text", "content", "sentence", "transcription", "transcript")
CHAT_COLUMNS = ("messages", "conversations", "conversation")
PAIR_COLUMNS = ("prompt", "completion")
_IDENTIFIER = re.compile(r"(?i:(.*[_ .-])?(id|idx|index|uuid|url|hash))|.*[a-z]I[dD]")


@dataclass(frozen=True)
class TextColumn:
    """Each row is a text."""

    name: str

    @property
    def names(self) -> list[str]:
        return [self.name]

    def read(self, record: Record) -> str | None:
        text = _cell(record, self.name)
        if not isinstance(text, str | None):
            raise InputError(f"{self.name!r} is not text")
        return text


@dataclass(frozen=True)
class ChatColumns:
    """Each row is a conversation: in one column, or as a prompt and its completion."""

    parts: Sequence[str]

    @property
    def names(self) -> list[str]:
        return [*self.parts, "system", "tools"]

    def read(self, record: Record) -> Chat:
        turns = []
        for name, role in zip(self.parts, ("user", "assistant"), strict=False):
            cell = _cell(record, name)
            if len(self.parts) > 1 and isinstance(cell, str):
                turns.append({"role": role, "content": cell})
            elif found := turns_in(cell):
                turns += found
            else:
                raise InputError(f'{name!r} is not a list of turns such as {{"role": ..., "content": ...}}')
        return Chat.of(turns, record.get("system"), record.get("tools"))


def match(names: Iterable[str], wanted: Sequence[str]) -> str | None:
    """The first of the wanted names that is there, in any letter case."""
    names = list(names)
    folded = {name.strip().casefold(): name for name in reversed(names)}
    found = (want if want in names else folded.get(want.casefold()) for want in wanted)
    return next((name for name in found if name is not None), None)


def choose_columns(first: Sequence[Record], column: str | None, source: object) -> TextColumn | ChatColumns:
    """Takes the named column; else a conventional name or a chat; else the only column that holds text."""
    cells = {name: [row[name] for row in first if row.get(name) is not None] for name in first[0]}
    strings = [name for name, found in cells.items() if not found or isinstance(found[0], str)]
    chats = [name for name, found in cells.items() if found and turns_in(found[0])]
    listed = ", ".join(name for name in cells if name.strip())
    if column:
        named = match(cells, [column])
        if named is None:
            raise InputError(f"{source} has no column {column!r}; {suggest(column, cells)}")
        if named not in (*chats, *strings):
            raise InputError(f"{source}: {named!r} holds neither text nor chats; its columns are {listed}")
        return ChatColumns([named]) if named in chats else TextColumn(named)

    text = match((name for name in strings if name not in chats), TEXT_COLUMNS)
    if text is not None and cells[text]:
        return TextColumn(text)
    if (name := match(chats, (*CHAT_COLUMNS, *TEXT_COLUMNS))) is not None:
        return ChatColumns([name])
    pair = [name for want in PAIR_COLUMNS if (name := match((*strings, *chats), [want])) is not None]
    if len(pair) == 2:
        return ChatColumns(pair)
    if text is not None:
        return TextColumn(text)
    for name in filter(None, (match(cells, TEXT_COLUMNS), match(cells, CHAT_COLUMNS))):
        if cells[name] and isinstance(cells[name][0], list | dict):
            wrong = "a list of turns" if match([name], CHAT_COLUMNS) else "text"
            raise InputError(f"{source}: {name!r} is not {wrong}; its columns are {listed}")

    texts = [name for name in strings if name not in chats and not _holds_labels(name, cells[name])]
    if len(chats) == 1 and not any(is_prose(cells[name]) for name in texts):
        return ChatColumns(chats)
    if len(texts) == 1 and not chats:
        longest = max(cells, key=lambda name: 0 if name in strings else _characters(cells[name]))
        outweighed = longest not in strings and _characters(cells[longest]) > _characters(cells[texts[0]])
        if len(cells) == 1 or (is_prose(cells[texts[0]]) and not outweighed):
            return TextColumn(texts[0])
    raise InputError(f"{source} has no column named 'text' or 'messages'; set `column` to one of {listed}")


def is_prose(texts: Iterable[Any]) -> bool:
    """Whether any of these has two words with letters, as ids, dates and most labels do not."""
    return any(sum(any(map(str.isalpha, word)) for word in words(str(text)[:200])) > 1 for text in texts)


def _holds_labels(name: str, texts: Sequence[Any]) -> bool:
    """Ids, or the numbers and dates that a CSV file keeps as text."""
    lettered = any(any(map(str.isalpha, str(text))) for text in texts)
    return not lettered or bool(_IDENTIFIER.fullmatch(name.strip()))


def _characters(value: Any) -> int:
    if isinstance(value, dict):
        return _characters(list(value.values()))
    if isinstance(value, list):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) and is_prose([value]) else 0


def _cell(record: Record, name: str) -> Any:
    found = name if name in record else match(record, [name])
    if found is None:
        raise InputError(f"it has no {name!r}, as the first row has; it has {', '.join(record) or 'nothing'}")
    return record[found]
