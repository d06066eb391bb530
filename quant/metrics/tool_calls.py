"""Reads the tool calls in a reply, in the syntaxes that chat models write them in."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

_JSON_START = re.compile(r'(?:\[\s*)?\{\s*"')
_MARKER = re.compile(r"(?i)<[^<>\s=]*(?:call|python_tag)[^<>\s=]*>|\[TOOL_CALLS\]")
_BEFORE_ARGUMENTS = r"(?:\s|<[^<>\s]+>|\[ARGS\]|```|json|commentary)*(?=\{)"
_TAGGED = (
    r"<function=NAME>\s*(?:<parameter=[^<>]+>(?:(?!<parameter=).)*?</parameter>\s*)*</function>",
    r"<tool_call>\s*NAME\s*(?:<arg_key>[^<>]+</arg_key>\s*<arg_value>.*?</arg_value>\s*)*</tool_call>",
    r"call:NAME\{.*?\}\s*<[^<>\s]+>",
)


class Calls(NamedTuple):
    """What a server's parser needs of a reply."""

    functions: tuple[str, ...]
    markers: frozenset[str]
    """The tokens, such as `<tool_call>`, by which it finds the calls."""

    def repeats(self, original: "Calls") -> bool:
        """Whether these call the same functions as the original's, between the same markers."""
        return self.functions == original.functions and self.markers >= original.markers


def read_calls(reply: str, offered: Sequence[str]) -> Calls:
    """The calls that parse. JSON with a `name` may call any function, and the other syntaxes an offered one.

    >>> read_calls('<tool_call>{"name": "ring", "arguments": {"who": "Tom"}}</tool_call>', []).functions
    ('ring',)
    >>> read_calls('<tool_call>{"name": "ring", "arguments": {"who": "Tom"}</tool_call>', []).functions
    ()
    """
    names = _in_json(reply) or [name for name in offered for _ in _by_name(reply, name)]
    return Calls(tuple(sorted(names)), frozenset(_MARKER.findall(reply)))


def _json_at(text: str, start: int) -> tuple[Any, int] | None:
    """The value and where it ends, unless it is broken or a bracket too many follows it."""
    try:
        value, stop = json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        return None
    return None if text[stop:].lstrip().startswith(("}", "]")) else (value, stop)


def _in_json(reply: str) -> list[str]:
    names, place = [], 0
    while start := _JSON_START.search(reply, place):
        if not (found := _json_at(reply, start.start())):
            return []
        names += _named(found[0])
        place = found[1]
    return names


def _named(value: Any) -> list[str]:
    if isinstance(value, list):
        return [name for each in value for name in _named(each)]
    if not isinstance(value, dict):
        return []
    name, arguments = (
        value.get("name", value.get("tool_name")),
        value.get("arguments", value.get("parameters")),
    )
    if isinstance(arguments, str) and (found := _json_at(arguments, 0)):
        arguments = found[0]
    if isinstance(name, str) and isinstance(arguments, dict):
        return [name]
    return _named(value.get("function", value.get("tool_calls")))


def _by_name(reply: str, name: str) -> Iterator[re.Match[str]]:
    """Each call as the name and then JSON, as Python, or in tags."""
    word = rf"(?<![\w-]){re.escape(name)}"
    for found in re.finditer(f"{word}>?{_BEFORE_ARGUMENTS}", reply):
        if not reply[: found.start()].endswith("call:") and _json_at(reply, found.end()):
            yield found
    for found in re.finditer(rf"{word}(?=\()", reply):
        rest = reply[found.end() :]
        if any(_is_call(f"f{rest[: end.end()]}") for end in re.finditer(r"\)", rest)):
            yield found
    for pattern in _TAGGED:
        yield from re.finditer(pattern.replace("NAME", re.escape(name)), reply, re.DOTALL)


def _is_call(code: str) -> bool:
    try:
        return isinstance(ast.parse(code, mode="eval").body, ast.Call)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
