"""Lists the functions' names, ids and formulas. `quant.formats.curves` evaluates them on tensors."""

import re
from typing import NamedTuple

from quant.errors import InputError, suggest

MAX_NESTING = 4
AUTO = "auto"


class Function(NamedTuple):
    """One function of the pool. The formula is for x ≥ 0, and is mirrored to be odd."""

    id: int
    name: str
    formula: str


# The ids appear in stored results, so they must never change.
POOL = (
    Function(0, "identity", "x"),
    Function(1, "square", "x²"),
    Function(2, "cube", "x³"),
    Function(3, "sqrt", "√x"),
    Function(4, "cbrt", "∛x"),
    Function(5, "exp", "eˣ − 1"),
    Function(6, "log", "ln(1 + x)"),
    Function(7, "sin", "sin x, x ≤ π/2"),
    Function(8, "cos", "1 − cos x, x ≤ π"),
    Function(9, "tan", "tan x, x < π/2"),
    Function(10, "sinh", "sinh x"),
    Function(11, "cosh", "cosh x − 1"),
    Function(12, "tanh", "tanh x"),
    Function(13, "asin", "asin x, x ≤ 1"),
    Function(14, "atan", "atan x"),
    Function(15, "asinh", "asinh x"),
    Function(16, "acosh", "acosh(1 + x)"),
    Function(17, "atanh", "atanh x, x < 1"),
    Function(18, "erf", "erf x"),
)
BY_NAME = {function.name: function for function in POOL}
_BY_ID = {f"comb_{function.id}": function for function in POOL}


def parts(function: str) -> tuple[str, ...]:
    """Returns the names of the pool's functions that make up a function or composition, outermost first.

    >>> parts("log(sin)")
    ('log', 'sin')
    >>> parts("comb_15")
    ('asinh',)
    """
    text = "".join(function.lower().split())
    depth = text.count("(")
    if depth >= MAX_NESTING:
        raise InputError(f"a composition holds at most {MAX_NESTING} functions; this one has {depth + 1}")
    if text in _BY_ID:
        return (_BY_ID[text].name,)
    if re.fullmatch(r"comb_\d+", text):
        raise InputError(f"there is no {text[:40]}: the ids run from comb_0 to comb_{POOL[-1].id}")
    if not re.fullmatch(r"\w+(\(\w+)*" + r"\)" * depth, text):
        raise InputError(f"{function[:80]!r} is not a function; write a name, or nest names as in 'log(sin)'")
    names = tuple(text.removeprefix("comb_").rstrip(")").split("("))
    for name in names:
        if name not in BY_NAME:
            raise InputError(f"unknown function {name[:80]!r}; {suggest(name, BY_NAME)}")
    return names


def canonical(function: str) -> str:
    """Returns the standard spelling of a function, so that different spellings make the same trial."""
    if function.strip().lower() in (AUTO, f"comb_{AUTO}"):
        return AUTO
    names = [name for name in parts(function) if name != "identity"] or ["identity"]
    return "(".join(names) + ")" * (len(names) - 1)


def method_label(function: str) -> str:
    """Returns the `method` column for a canonical function, such as `comb_15`, `comb_log(sin)` or `comb_auto`."""
    return f"comb_{BY_NAME[function].id if function in BY_NAME else function}"
