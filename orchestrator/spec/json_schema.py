"""The JSON Schema of a spec, for editors. It is made from the settings' own types, bounds and docstrings."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from orchestrator.spec.gates import Limits
from orchestrator.spec.grid import method_names
from orchestrator.spec.sections import DURATION, Resources, Search, Tolerances
from orchestrator.spec.selector import FIELDS
from orchestrator.spec.sweep import SweepSpec
from quant.config import (
    CalibrationConfig,
    DatasetConfig,
    EvalConfig,
    LayerSelection,
    MethodConfig,
    ModelConfig,
)
from quant.config.catalog import ALL_BITS, BUILT_IN
from quant.config.functions import AUTO, BY_NAME, MAX_NESTING, POOL
from quant.config.gguf_types import MIX_NAMES
from quant.config.recipe import RECIPES
from quant.data import DATASET_PRESETS
from quant.models.sources import MODEL_PRESETS

Schema = dict[str, Any]

_NONE: Schema = {"enum": [None, "none"]}
_TEXT: Schema = {"type": ["string", "number"], "minLength": 1}  # an editor takes the label 2025 for a number
_NESTED = f"({'|'.join(BY_NAME)})"
_FUNCTIONS: list[Schema] = [
    {"enum": [*BY_NAME, "all", AUTO]},
    {"type": "string", "pattern": f"^comb_({'|'.join([AUTO, *(str(function.id) for function in POOL)])})$"},
    {"type": "string", "pattern": rf"^(comb_)?{_NESTED}(\({_NESTED}){{1,{MAX_NESTING - 1}}}\)+$"},
]
_DESCRIPTIONS = {
    "models": "Hub ids, presets, folders, PEFT adapters or globs of folders.",
    "datasets": "Presets, Hub ids, files of text or chats, or folders of speech.",
    "eval": "How much is scored, and how.",
    "calibration": "The data that calibrated methods and searches look at. It is never scored.",
    "methods": "Each setting of an entry is a value or a list, and the lists multiply.",
    "exclude": "An entry drops each trial that matches all of its fields.",
    "layers": "Which layers are quantized, as glob patterns over their names.",
    "seed": "The seed of random starts, of a search's windows and of the mixed text.",
    "tolerances": "How much worse than the baseline a night may be.",
    "resources": "Where trials run, and how long and how often each may try.",
    "search": "Races the candidates on validation text, and scores only the finalists in full.",
    "path": "A Hub id, a preset or a local path. A relative path starts at the spec's folder.",
    "tasks": "Tasks of lm-evaluation-harness, by name or by the path of their YAML file.",
}
"""For the keys that have no docstring, or one that describes the checked value instead of what is typed."""


def spec_schema() -> Schema:
    """Returns a schema in draft 7, which editors know best. It names the plug-ins that are installed."""
    methods = method_names()
    settings = _method_settings(methods)
    selector = _selector(settings, methods)
    limits = _fields(Limits)
    definitions = {
        "model": _source(ModelConfig, MODEL_PRESETS),
        "dataset": _source(DatasetConfig, DATASET_PRESETS),
        "method": _any_of({"enum": methods}, _method_entry(settings)),
        "exclusion": _mapping(selector) | {"minProperties": 1},
        "gate": _mapping(selector | limits) | {"anyOf": [{"required": [limit]} for limit in limits]},
    }
    each = {name: {"$ref": f"#/definitions/{name}"} for name in definitions}
    texts = _one_or_many(_TEXT, at_least=0)
    sections = {
        "name": _TEXT,
        "models": _one_or_many(each["model"]),
        "datasets": _one_or_many(each["dataset"]),
        "methods": _one_or_many(each["method"], at_least=0),
    }
    optional = {
        "eval": _mapping(_fields(EvalConfig, tasks=_any_of(texts, _NONE))),
        "calibration": _source(CalibrationConfig, DATASET_PRESETS),
        "exclude": _one_or_many(each["exclusion"], at_least=0),
        "layers": _mapping(
            _fields(LayerSelection, include=_any_of(texts, _NONE), skip=_any_of(texts, _NONE))
        ),
        "tolerances": _mapping(_fields(Tolerances)),
        "gates": _one_or_many(each["gate"], at_least=0),
        "resources": _mapping(_fields(Resources)),
        "search": _any_of(
            _mapping(_fields(Search, keep=_one_or_many(each["exclusion"], at_least=0))), {"type": "boolean"}
        ),
    }
    sections |= {key: _any_of(section, _NONE) for key, section in optional.items()}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A quantsweep spec",
        **_mapping({"$schema": {"type": "string"}, **_fields(SweepSpec, **sections)}),
        "required": [key for key, field in SweepSpec.model_fields.items() if field.is_required()],
        "definitions": definitions,
    }


def _source(kind: type[BaseModel], presets: Mapping[str, Any]) -> Schema:
    """A model or a dataset, as its path alone or as a mapping. A preset may stand under `name` instead of `path`."""
    path = {"type": "string", "minLength": 1, "examples": list(presets)}
    if "name" not in kind.model_fields:
        return _any_of(path, _mapping(_fields(kind, path=_any_of(path, _NONE))))
    preset = {"required": ["name"], "properties": {"name": {"enum": list(presets)}}}
    needed = {"if": preset, "else": {"required": ["path"]}}
    return _any_of(path, _mapping(_fields(kind, path=path)) | needed)


def _method_settings(methods: list[str]) -> dict[str, Schema]:
    """One value of each setting. Those that are given here are checked by code, which their types do not show."""
    width = f"[{ALL_BITS[0]}-{ALL_BITS[-1]}]"
    option = _one_or_many({"type": ["string", "number", "boolean"]})
    plain = _fields(MethodConfig)
    return _fields(
        MethodConfig,
        method={"enum": methods},
        bits=_any_of({"enum": list(ALL_BITS)}, _NONE),
        function=_any_of(*_FUNCTIONS, _NONE),
        params=_any_of({"enum": list(RECIPES)}, _NONE),
        type=_any_of({"enum": list(MIX_NAMES)}, _NONE),
        allowed_bits=_any_of({"type": "string", "pattern": rf"^{width}( ?\+ ?{width})+$"}, _NONE),
        activations=_any_of(plain["activations"], {"enum": [None]}),
        kv_cache=_any_of(plain["kv_cache"], {"enum": [None]}),
        smoothquant=_any_of(plain["smoothquant"], {"type": "boolean"}, _NONE),
        options={"type": "object", "additionalProperties": option},
    )


def _method_entry(settings: Mapping[str, Schema]) -> Schema:
    """An entry of `methods`. One that names a single built-in method takes only that method's settings."""
    rules = []
    for name, info in BUILT_IN.items():
        own: Schema = {key: False for key in settings if key not in {"method", *info.settings}}
        if info.bits:
            own["bits"] = _one_or_many(_any_of({"enum": list(info.bits)}, _NONE))
        named = {"required": ["method"], "properties": {"method": {"const": name}}}
        rules.append({"if": named, "then": {"properties": own, "required": list(info.required)}})
    lists = {key: _one_or_many(schema) for key, schema in settings.items()}
    return _mapping(lists) | {"required": ["method"], "allOf": rules}


def _selector(settings: Mapping[str, Schema], methods: list[str]) -> dict[str, Schema]:
    """The fields of `exclude` and `gates`, where `method` and `params` also match as the tables show them."""
    labels = {"model": _TEXT, "dataset": _TEXT, "params": _TEXT}
    labels["method"] = _any_of({"enum": methods}, *_FUNCTIONS[1:])
    return {key: _one_or_many(labels.get(key) or settings[key]) for key in FIELDS}


def _fields(kind: type[BaseModel], **given: Schema) -> dict[str, Schema]:
    """The schema of each field with its description. It follows from the field's type, unless it is given."""
    typed = kind.model_json_schema()["properties"]
    docstrings = {key: field.description for key, field in kind.model_fields.items()}
    described = {
        key: text.replace("None", "`none`") for key, text in docstrings.items() if text
    } | _DESCRIPTIONS
    return {
        key: (given.get(key) or _as_typed(typed[key]))
        | ({"description": described[key]} if key in described else {})
        for key in kind.model_fields
    }


def _as_typed(schema: Schema) -> Schema:
    """Widens a field's schema to the ways in which a spec may write its value."""
    schema = {key: value for key, value in schema.items() if key not in ("title", "description")}
    if "anyOf" in schema:
        return _any_of(*map(_as_typed, schema["anyOf"]))
    if schema.get("type") == "null":
        return _NONE
    if schema.pop("format", None) == "duration":
        return _any_of(schema, {"type": "string", "pattern": DURATION})
    return schema | _TEXT if schema.get("type") == "string" and "enum" not in schema else schema


def _mapping(properties: Mapping[str, Schema]) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _any_of(*choices: Schema) -> Schema:
    return {"anyOf": list(choices)}


def _one_or_many(schema: Schema, at_least: int = 1) -> Schema:
    one = {key: value for key, value in schema.items() if key != "description"}
    either = _any_of(one, {"type": "array", "items": one, "minItems": at_least})
    return either | {key: value for key, value in schema.items() if key == "description"}
