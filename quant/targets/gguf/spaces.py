"""Whether llama.cpp should put SentencePiece's space before texts, for a tokenizer that does so only in places."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import gguf

PREPEND_SCHEME = "tokenizer.ggml.metaspace.prepend_scheme"
_CHAT = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
_PLAIN = "transformers puts a space before a text that does not start with a special token, and llama.cpp does not."


def choose_prefix(tokenizer: Any, template: str | None, where: str) -> tuple[bool, str]:
    """The `add_space_prefix` under which a chat has the fewest wrong tokens, and a sentence on what still differs.

    With it, llama.cpp puts a space before the text and after each added token. Metaspace puts one `where` it is
    told to, which is "first" or "always", and only before text that starts with none.
    """
    pieces = _pieces(_sample(tokenizer, template), tokenizer.get_added_vocab())
    wanted = [
        not text.startswith(" ") and (where == "always" or not at) for at, text in enumerate(pieces) if text
    ]
    lacking, extra = sum(wanted), len(wanted) - sum(wanted)
    if lacking < extra:
        lost = _PLAIN if where == "first" else f"{_PLAIN} The same goes for text right after a special token."
        return False, f"{_outcome(lacking)} {lost}"
    return True, (
        (f"{_outcome(extra)} " if wanted else "")
        + "llama.cpp puts a space before the text and after each special token, as SentencePiece does. "
        "transformers adds none where there is one already"
        + (", and none after a special token." if where == "first" else ".")
    )


def _outcome(wrong: int) -> str:
    if not wrong:
        return "llama.cpp gives a chat under this model's template the tokens that transformers does."
    return f"In a chat of three turns, llama.cpp and transformers differ by {wrong} of its spaces."


def _sample(tokenizer: Any, template: str | None) -> str:
    if not template:
        return ""
    try:
        return tokenizer.apply_chat_template(
            _CHAT, chat_template=template, tokenize=False, add_generation_prompt=True
        )
    except Exception:  # noqa: BLE001 - a template may raise anything, and need not take this chat
        return ""


def _pieces(text: str, added: Collection[str]) -> list[str]:
    """The text before the first added token, and after each."""
    present = sorted((token for token in added if token in text), key=len, reverse=True)
    return re.split("|".join(map(re.escape, present)), text) if present else [text]


def as_prompt(path: Path, text: str) -> str:
    """What llama.cpp must be given, for the tokens that transformers gives a plain text."""
    fields = gguf.GGUFReader(path).fields
    where, prefix = (fields.get(key) for key in (PREPEND_SCHEME, gguf.Keys.Tokenizer.ADD_PREFIX))
    left_out = where and prefix and where.contents() != "never" and not prefix.contents()
    return f" {text}" if left_out else text
