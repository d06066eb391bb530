"""Conversations, in the forms that people store them in."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from quant.errors import InputError

Message = dict[str, Any]
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "ipython", "observation", "function_response"), "tool"),
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_OTHER_KEYS = ("name", "tool_call_id", *REASONING_KEYS)


@dataclass(frozen=True, slots=True)
class Chat:
    """One conversation. It has the same `encoded` JSON whatever form it was stored in."""

    encoded: str

    @classmethod
    def of(cls, turns: Iterable[Any], system: Any = None, tools: Any = None) -> Self:
        """From turns with `role` and `content`, or with ShareGPT's `from` and `value`."""
        messages = [_message(turn) for turn in turns]
        if not messages:
            raise InputError("the conversation has no turns")
        if isinstance(system, str) and system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        tools = _present(parsed(tools))
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            tools = None
        return cls(json.dumps([messages, tools or None], ensure_ascii=False))

    def __len__(self) -> int:
        return len(self.encoded)

    @property
    def messages(self) -> list[Message]:
        return json.loads(self.encoded)[0]

    @property
    def tools(self) -> list[dict[str, Any]] | None:
        return json.loads(self.encoded)[1]

    def said_by(self, *roles: str) -> str:
        """The text of these roles' turns."""
        return "\n\n".join(message["content"] for message in self.messages if message["role"] in roles)


def parsed(value: Any) -> Any:
    """A list or an object that a table keeps as JSON text. Any other value stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return value


def turns_in(value: Any) -> list[dict[str, Any]] | None:
    """The turns that a cell holds, or None if it does not hold a conversation."""
    value = parsed(value)
    if isinstance(value, dict) and value and all(isinstance(column, list) for column in value.values()):
        value = [dict(zip(value, turn, strict=True)) for turn in zip(*value.values(), strict=False)]
    if not isinstance(value, list) or not value:
        return None
    turns = [parsed(turn) for turn in value]
    is_chat = all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns)
    return turns if is_chat else None


def _message(turn: dict[str, Any]) -> Message:
    turn = _present(turn)
    speaker = turn.get("role", turn.get("from"))
    role = _ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise InputError(f"the role {speaker!r} is not one of system, user, assistant and tool")
    content = turn.get("content", turn.get("value"))
    message: Message = {
        "role": role,
        "content": "" if content is None and "tool_calls" in turn else _text(content),
    }
    if calls := parsed(turn.get("tool_calls")):
        if not isinstance(calls, list):
            raise InputError("`tool_calls` is not a list")
        message["tool_calls"] = [_call(parsed(call)) for call in calls]
    return message | {key: turn[key] for key in _OTHER_KEYS if turn.get(key)}


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InputError("a turn has no text under `content` or `value`")
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise InputError("a turn has a part that is not text, such as an image; only text is measured")
    return "".join(part["text"] for part in content)


def _call(call: Any) -> Any:
    """OpenAI's form keeps the arguments as JSON text, and chat templates expect an object."""
    if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
        return call | {"function": function | {"arguments": parsed(function.get("arguments", {}))}}
    return call


def _present(value: Any) -> Any:
    """Without the nulls that a table puts in for the keys of other rows."""
    if isinstance(value, dict):
        return {key: _present(each) for key, each in value.items() if each is not None}
    return [_present(each) for each in value] if isinstance(value, list) else value
