"""Picking trials by their fields: an entry of `exclude`, or `--only`."""

import functools
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError, ValidationInfo

from orchestrator.spec.grid import any_case, as_list
from orchestrator.spec.problems import Problem, explain, refuse, unknown_key
from quant.config import MethodConfig
from quant.config import functions as pool
from quant.config.catalog import ALL_BITS, BUILT_IN, method_info
from quant.config.gguf_types import MIX_NAMES
from quant.config.recipe import RECIPES
from quant.errors import InputError, suggest

FIELDS = ("model", "dataset", *(name for name in MethodConfig.model_fields if name != "options"))
FUNCTION_METHODS = tuple(name for name, info in BUILT_IN.items() if "function" in info.settings)
"""These methods take a function, which follows an underscore in their rows' labels."""

Labels = Mapping[str, Collection[str]]
"""The valid values of `model` and `dataset`, where they are known."""


@dataclass(frozen=True)
class Selector:
    """Matches a trial that has, for each of the fields, one of its values."""

    fields: Mapping[str, list[Any]]

    @classmethod
    def parse(cls, text: str, labels: Labels) -> Self:
        """Reads `method=woq,bits=4`. A field takes several values as `bits=4,8` or `bits=4,bits=8`."""
        entry: dict[str, list[Any]] = {}
        for key, values in split_fields(text).items():
            entry.setdefault(key.lower(), []).extend(values)
        if "" in entry:
            raise InputError(f"--only {text[:80]!r}: write FIELD=VALUE, as in method=woq,bits=4")
        try:
            return cls(check_selector(entry, labels))
        except ValidationError as error:
            found = [f"{details['loc'][0]}: {details['msg']}" for details in error.errors()]
            raise InputError(f"--only {text[:80]}: {'; '.join(found)}") from None

    def matches(self, model: str, dataset: str, method: MethodConfig) -> bool:
        """`method` and `params` also match as the tables show them: `comb_15`, `fixed_g64`."""
        have: list[Any]
        for key, wanted in self.fields.items():
            if key in ("model", "dataset"):
                have = [model if key == "model" else dataset]
            elif key == "method":
                have = [method.method, method.label]
            elif key == "params":
                have = [method.params or method.params_label, method.params_label]
                have = [label.lower() for label in have]
            elif key == "bits":
                have = [method.bits, method.nominal_bits]
            elif key == "path" and method.path:  # the whole path, or its last parts
                parts = method.path.split("/")
                have = ["/".join(parts[start:]) for start in range(len(parts))]
            else:
                have = [getattr(method, key)]
            if not any(value in wanted for value in have):
                return False
        return True


def split_fields(text: str, first: str = "") -> dict[str, list[str]]:
    """Splits text at its commas. A value belongs to the last key before it, or else to `first`.

    >>> split_fields("woq,bits=4,8", first="method")
    {'method': ['woq'], 'bits': ['4', '8']}
    """
    fields: dict[str, list[str]] = {}
    key = first
    for value in text.split(","):
        if "=" in value:
            key, _, value = value.partition("=")
        fields.setdefault(key.strip(), []).append(value.strip())
    return fields


def check_exclusion(entry: Any, info: ValidationInfo) -> dict[str, list[Any]]:
    """Checks a selector against the labels of the spec that it is in."""
    known = [key for key in ("model", "dataset") if f"{key}s" in info.data]
    return check_selector(entry, {key: [source.name for source in info.data[f"{key}s"]] for key in known})


def check_selector(entry: Any, labels: Labels) -> dict[str, list[Any]]:
    """Returns the entry with a list of typed values under each key, or raises all of its problems at once."""
    if not isinstance(entry, dict) or not entry:
        refuse([((), entry, "must be a mapping such as {method: comb, bits: 8}")])
    problems: list[Problem] = []
    checked: dict[str, list[Any]] = {}
    for key, values in entry.items():
        if key not in FIELDS:
            problems.append(((str(key),), values, unknown_key(key, FIELDS)))
            continue
        checked[key] = []
        for value in as_list(values):
            try:
                checked[key] += _values(key, value, labels)
            except ValidationError as error:
                problems.append(((key,), value, explain(error.errors()[0])))
            except InputError as error:
                problems.append(((key,), value, str(error)))
    if problems:
        refuse(problems)
    return checked


def _values(key: str, value: Any, labels: Labels) -> list[Any]:
    text = str(value)
    if key in ("model", "dataset"):
        if key in labels and text not in labels[key]:
            raise InputError(f"the spec has no {key} with this label; {suggest(text, labels[key])}")
        return [text]
    if key == "method":
        if "_" in text and text.lower().partition("_")[0] in FUNCTION_METHODS:
            return [pool.method_label(pool.canonical(text))]
        name = text.lower() if text.lower() in BUILT_IN else text
        method_info(name)
        return [name]
    if key == "function":
        return list(pool.BY_NAME) if text.lower() == "all" else [pool.canonical(text)]
    if key == "params":
        starts = (*RECIPES, *map(str.lower, MIX_NAMES), "fixed", "----", r"[\d.]+mb")
        if not re.match(f"({'|'.join(starts)})(_|$)", text.lower()):
            raise InputError(f"unknown recipe; {suggest(text, [*RECIPES, 'fixed'])}")
        return [text.lower()]
    value = None if text.lower() in ("none", "null") else value
    if key == "path" and value is not None:
        return [re.sub(r"^(\.\./)+", "", os.path.normpath(os.path.expanduser(text)))]
    if key != "bits":
        return [_canonical(key, any_case(MethodConfig.model_fields[key].annotation, value))]
    if (typed := _adapter(key).validate_python(value)) is not None and typed not in ALL_BITS:
        raise InputError(f"must be from {ALL_BITS[0]} to {ALL_BITS[-1]}")
    return [typed]


def _canonical(key: str, value: Any) -> Any:
    """Takes a value through its field's own validators, so that a selector accepts whatever an entry does."""
    known = MethodConfig.__pydantic_decorators__.field_validators.values()
    validators = [validator for validator in known if key in validator.info.fields]
    for validator in (each for each in validators if each.info.mode == "before"):
        value = validator.func(value)
    value = _adapter(key).validate_python(value)
    for validator in (each for each in validators if each.info.mode == "after"):
        value = validator.func(value)
    return value


@functools.cache
def _adapter(key: str) -> TypeAdapter[Any]:
    annotation: Any = MethodConfig.model_fields[key].annotation
    return TypeAdapter(annotation)
