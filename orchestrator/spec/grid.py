"""An entry of `methods`: each field is a value or a list, and the lists multiply."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from importlib.metadata import entry_points
from itertools import product
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError, ValidationInfo

from orchestrator.spec.document import Bare
from orchestrator.spec.paths import locate_checkpoint, spec_folder
from orchestrator.spec.problems import Problem, explain, refuse, unknown_key
from quant.config import MethodConfig
from quant.config.catalog import BUILT_IN, ENTRY_POINT_GROUP
from quant.config.functions import POOL
from quant.errors import InputError

_ANY_CASE = ("function", "params")


def method_names() -> list[str]:
    """The built-in methods and the installed plug-ins, none of which it loads."""
    return [*BUILT_IN, *sorted(entry_points(group=ENTRY_POINT_GROUP).names - BUILT_IN.keys())]


def as_list(value: Any) -> list[Any]:
    """Returns a list as it is, and wraps a single value in a list."""
    return list(value) if isinstance(value, list | tuple | range) else [value]


def any_case(annotation: Any, value: Any) -> Any:
    """Returns the choice of a field that a value names in any letter case. YAML reads the choice `none` as null."""
    kinds = [kind for kind in (annotation, *get_args(annotation)) if get_origin(kind) is Literal]
    choices = {str(choice).lower(): choice for kind in kinds for choice in get_args(kind)}
    return choices.get(str(value).lower(), value)


def grid_size(entry: Any) -> int:
    """How many settings an entry multiplies to, found without multiplying it out."""
    if not isinstance(entry, dict):
        return 1
    sizes = [len(_choices(key, value)) for key, value in entry.items() if key != "options"]
    options = sum(_option_count(choice) for choice in as_list(entry.get("options")))
    return math.prod(max(1, size) for size in [*sizes, options])


def _option_count(options: Any) -> int:
    """Counts the combinations of a plug-in's `options`, whose values may be lists too."""
    return math.prod(max(1, len(as_list(v))) for v in options.values()) if isinstance(options, dict) else 1


def check_grid(entry: Any, info: ValidationInfo) -> dict[str, list[Any]]:
    """Returns the entry with a list of valid values under each key, or raises all of its problems at once."""
    if isinstance(entry, str):
        entry = {"method": entry}
    if not isinstance(entry, dict):
        refuse([((), entry, "must be a mapping such as {method: woq, bits: [4, 8]}")])
    fields = MethodConfig.model_fields
    problems: list[Problem] = []
    grid: dict[str, list[Any]] = {}
    for key, value in entry.items():
        if key not in fields:
            problems.append(((str(key),), value, unknown_key(key, fields)))
        elif not (choices := _choices(key, value)):
            problems.append(((key,), value, "must not be empty"))
        elif key == "path":
            grid[key] = []
            for choice in choices:
                try:
                    is_path = isinstance(choice, str | os.PathLike)
                    grid[key].append(locate_checkpoint(choice, spec_folder(info)) if is_path else choice)
                except InputError as error:
                    problems.append(((key,), choice, str(error)))
        else:
            grid[key] = _option_sets(choices) if key == "options" else choices
    incomplete = bool(problems)
    valid: dict[str, dict[str, Any]] = {key: {} for key in grid}
    seen = set()
    for settings in _multiply(grid):
        try:
            config = MethodConfig.model_validate(settings)
        except ValidationError as error:
            for details in error.errors(include_url=False):
                place, text = details["loc"][:1], explain(details)
                # With a key left out, "needs bits" would only repeat that `bit` is misspelt.
                echo = incomplete and (details["type"] == "missing" or " needs " in text)
                mark = (place, text, repr(details["input"]) if place else None)
                if not echo and mark not in seen:
                    seen.add(mark)
                    problems.append((place, details["input"], text))
        else:
            for key in grid:
                valid[key].setdefault(repr(getattr(config, key)), getattr(config, key))
    if problems:
        refuse(problems)
    return {key: list(valid[key].values()) for key in fields if key in valid}


def expand_grid(grid: dict[str, list[Any]]) -> Iterator[MethodConfig]:
    """Every combination of a checked entry."""
    return map(MethodConfig.model_validate, _multiply(grid))


def _multiply(grid: dict[str, list[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(grid, values, strict=True)) for values in product(*grid.values()))


def _choices(key: str, value: Any) -> list[Any]:
    choices: list[Any] = []
    for choice in as_list(value):
        if isinstance(choice, str):
            lower = choice.lower()
            choice = lower if key in _ANY_CASE or (key == "method" and lower in BUILT_IN) else str(choice)
        if key in MethodConfig.model_fields:
            choice = any_case(MethodConfig.model_fields[key].annotation, choice)
        choices += [function.name for function in POOL] if key == "function" and choice == "all" else [choice]
    return choices


def _option_sets(choices: list[Any]) -> list[Any]:
    sets: list[Any] = []
    for options in choices:
        if isinstance(options, dict):
            # An empty list stays as it is, for validation to refuse.
            lists = {key: [typed(v) for v in as_list(value)] or [[]] for key, value in options.items()}
            sets += _multiply(lists)
        else:
            sets.append(options)
    return sets


def typed(value: Any) -> Any:
    """Where a field declares no type, as in a plug-in's options, unquoted numbers and booleans get their own."""
    if isinstance(value, Bare):
        for parse in (int, float, json.loads):
            with contextlib.suppress(ValueError):
                return parse(value.lower())
        return str(value)
    return value
