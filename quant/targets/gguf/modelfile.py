"""The Modelfile by which Ollama imports a GGUF file.

Ollama sends a chat as bare text unless it recognises the file's Jinja template. So one in its own language is made
from the text that the model's template puts around the messages.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import gguf
from transformers.utils.chat_template_utils import render_jinja_template

# Ollama's names for the keys of `general.sampling`.
_PARAMETERS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}
_MESSAGE = re.compile(r"QSMESSAGE(\d)")
_TRANSLATED = "# The model's chat template, for text alone: it passes on no tools."
_UNTRANSLATED = (
    "# The model's chat template could not be translated. Add a TEMPLATE if Ollama does not recognise it."
)


def modelfile(file: str, metadata: Mapping[str, gguf.GGUFValue]) -> str:
    values = {key: entry.value for key, entry in metadata.items()}
    lines = [f"FROM ./{file}"]
    for key, name in _PARAMETERS.items():
        if (value := values.get(f"general.sampling.{key}")) is not None:
            lines.append(f"PARAMETER {name} {value:.7g}")
    if values.get("tokenizer.chat_template"):
        lines += _chat_lines(values)
    return "\n".join(lines) + "\n"


def _chat_lines(values: Mapping[str, Any]) -> list[str]:
    tokens = [
        each if isinstance(each, str) else each.decode(errors="replace")
        for each in values["tokenizer.ggml.tokens"]
    ]
    ids = {name: values.get(f"tokenizer.ggml.{name}_id", -1) for name in ("bos_token", "eos_token")}
    special = {name: tokens[index] for name, index in ids.items() if index in range(len(tokens))}
    added = special.get("bos_token", "") if values.get("tokenizer.ggml.add_bos_token") else ""

    def between(*roles: str) -> list[str] | None:
        """The texts around these messages. None if the template refuses them, and empty if it moves or drops one."""
        chat = [{"role": role, "content": f"QSMESSAGE{index}"} for index, role in enumerate(roles)]
        options = dict(special, chat_template=values["tokenizer.chat_template"], add_generation_prompt=True)
        try:
            (text,), _ = render_jinja_template([chat], **options)
        except Exception:  # noqa: BLE001, since a template may raise anything
            return None
        parts = _MESSAGE.split(text.removeprefix(added))
        return parts[::2] if parts[1::2] == list(map(str, range(len(roles)))) else []

    if not (found := _template(between)):
        return [_UNTRANSLATED]
    template, after_reply = found
    kinds = zip(tokens, values.get("tokenizer.ggml.token_type", ()), strict=False)
    ends = [
        token for token, kind in kinds if kind == gguf.TokenType.CONTROL and after_reply.startswith(token)
    ]
    stops = [f'PARAMETER stop "{end}"' for end in ends if re.fullmatch(r'[^"\s]+', end) and end.isprintable()]
    return [*stops, _TRANSLATED, f'TEMPLATE """{template}"""']


def _template(between: Callable[..., list[str] | None]) -> tuple[str, str] | None:
    """Ollama's template and the text that follows a reply, if every turn has the same texts around it."""
    turn = ("user", "assistant")
    if not (plain := between(*turn, "user")):
        return None
    start, asked, replied, prompt = plain
    if between("user") != [start, prompt] or between(*turn * 2, "user") != [start, *plain[1:3] * 2, prompt]:
        return None
    if (system := between("system", *turn, "user")) is None:  # it then opens the first message
        system = [start, "\n\n", *plain[1:]]
    if system[2:] != plain[1:]:
        return None
    before, after, start, asked, ended, prompt = map(_literal, (*system[:2], *plain))
    return (
        "{{ if .System }}" + before + "{{ .System }}" + after + "{{ else }}" + start + "{{ end }}"
        "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        '{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}' + prompt + "{{ else }}" + asked + "{{ end }}"
        '{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}'
        + ended
        + "{{ end }}{{ end }}{{ end }}"
    ), replied.lstrip()


def _literal(text: str) -> str:
    """Go reads a JSON string as one of its own. A Modelfile loses the characters that are not printable."""
    quoted = json.dumps(text, ensure_ascii=False)
    return "{{ " + "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in quoted) + " }}"
