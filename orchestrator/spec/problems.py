"""Validation errors as lines that name the place, the value and the nearest valid one."""

import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from pydantic import ValidationError
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError

from orchestrator.spec.document import Document, Location
from quant.errors import suggest

MAX_SHOWN = 50

Problem = tuple[Location, Any, str]
"""A place below the field being validated, the value there, and what is wrong with it."""

_BOUNDS = {"greater_than_equal": ("at least", "ge"), "less_than_equal": ("at most", "le")}
_SHAPES = {
    "missing": "is missing",
    "too_short": "must not be empty",
    "tuple_type": "must be a list",
    "dict_type": "must be a mapping of keys to values",
    "model_type": "must be a mapping of keys to values",
}
_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80


def refuse(problems: Iterable[Problem]) -> NoReturn:
    """Raises several problems from one validator. Pydantic files each under that validator's field."""
    details = [
        InitErrorDetails(type=PydanticCustomError("spec", "{text}", {"text": text}), loc=place, input=value)
        for place, value, text in problems
    ]
    raise ValidationError.from_exception_data("SweepSpec", details)


def unknown_key(key: object, known: Iterable[str]) -> str:
    """The message for a misspelt key."""
    return f"unknown key; {suggest(key, known)}"


def problems_in(error: ValidationError, known: Iterable[str] = ()) -> list[Problem]:
    """The problems of a section that was validated on its own. `known` holds its keys."""
    return [(details["loc"], details["input"], explain(details, known)) for details in error.errors()]


def explain(error: ErrorDetails, known: Iterable[str] = ()) -> str:
    """What is wrong with one value. `known` holds the keys of its section."""
    kind, context, value = error["type"], error.get("ctx", {}), error["input"]
    if kind in _SHAPES:
        return _SHAPES[kind]
    if kind == "extra_forbidden":
        return unknown_key(error["loc"][-1], known)
    if kind == "literal_error":
        return f"not a valid choice; {suggest(value, re.findall(r'[a-z0-9_]{3,}', context['expected']))}"
    if kind in _BOUNDS:
        words, bound = _BOUNDS[kind]
        return f"must be {words} {context[bound]}"
    if kind == "multiple_of":
        step = context["multiple_of"]
        return f"must be a multiple of {step}; did you mean {max(1, round(float(value) / step)) * step}?"
    text = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if kind in ("int_parsing", "float_parsing"):
        text = "must be a whole number" if kind == "int_parsing" else "must be a number"
        text += "; write decimals with a point, and a list as [4, 8]" if "," in str(value) else ""
    return text


def describe(
    error: ValidationError, source: str, document: Document, keys: Mapping[str, Iterable[str]]
) -> str:
    """Lists all the errors of one spec. `keys` holds each section's valid keys, and the sections' names under ""."""
    lines = []
    for details in error.errors(include_url=False):
        place, value = details["loc"], details["input"]
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in place)[1:]
        text = explain(details, keys.get(str(place[0]) if len(place) > 1 else "", ()))
        if not isinstance(value, dict | list | tuple) and value is not None:
            field += f" = {_short.repr(str(value) if isinstance(value, str) else value)}"
        line = document.line_of(place)
        lines.append(
            (line or 0, f"{source}{f':{line}' if line else ''}: {field + ': ' if field else ''}{text}")
        )
    found = [text for _, text in sorted(dict.fromkeys(lines), key=lambda entry: entry[0])]
    if len(found) == 1:
        return found[0]
    rest = [f"and {len(found) - MAX_SHOWN} more"] if len(found) > MAX_SHOWN else []
    return "\n  ".join([f"{len(found)} problems in {source}:", *found[:MAX_SHOWN], *rest])
