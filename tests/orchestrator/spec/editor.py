"""Checks a spec as an editor does: with a JSON Schema validator, against what `quantsweep schema` prints."""

import functools
import json

import yaml
from jsonschema import Draft7Validator

from tests.orchestrator.command import quantsweep


@functools.cache
def printed_schema():
    return json.loads(quantsweep("schema").out)


def complaints(text, schema=None):
    errors = Draft7Validator(schema or printed_schema()).iter_errors(yaml.safe_load(text))
    return [f"{error.json_path}: {error.message}" for error in errors]
