"""The schema and the spec's own checks agree. tests/test_docs.py holds the manual's specs to it."""

import json
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from quant.config import MethodConfig
from quant.config.catalog import BUILT_IN
from quant.errors import InputError
from quantsweep import SweepSpec
from tests.orchestrator.spec.editor import complaints, printed_schema

LEAST = {"models": "models: [phi]", "datasets": "datasets: [pydoc]", "methods": "methods: [nf4]"}


def verdicts(line, folder):
    """Whether the schema and quantsweep each accept the least spec with this line in it."""
    text = "\n".join((LEAST | {line.partition(":")[0]: line}).values())
    (folder / "spec.yaml").write_text(text)
    try:
        SweepSpec.from_file(folder / "spec.yaml")
    except InputError:
        return not complaints(text), False
    return not complaints(text), True


def test_it_is_a_valid_schema_that_describes_the_keys():
    Draft7Validator.check_schema(printed_schema())
    sections = printed_schema()["properties"]
    assert all(sections[key].get("description") for key in SweepSpec.model_fields)
    assert "BOS" in sections["eval"]["anyOf"][0]["properties"]["bos"]["description"]


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[3] / "specs").iterdir()), ids=lambda p: p.stem
)
def test_it_accepts_the_specs_of_the_project(path):
    assert complaints(path.read_text(encoding="utf-8")) == []


@pytest.mark.parametrize(
    "line",
    [
        "name: 2025",
        "models: phi",
        "models: {name: phi, dtype: bfloat16}",
        "models: [owner/a, {path: owner/b, name: 7, revision: 123, dtype: null, trust_remote_code: true}]",
        "datasets: {path: owner/data, config: en, split: test, column: text, hold_out: true}",
        "calibration: wikitext",
        "calibration: {split: train, windows: 8}",
        "eval:",
        "eval: {window: none, max_tokens: 4096, bos: window, tasks: arc_easy, task_limit: 5, language: de}",
        "methods: nf4",
        "methods: {method: [woq, gptq], bits: 4, group_size: [none, null, 64], symmetric: [true, false]}",
        "methods: {method: comb, function: [all, auto, comb_3, 'log(sin)'], params: nlr_t_lin, bits: [3, 4]}",
        "methods: {method: woq, target_bits: 5, allowed_bits: 4+8}",
        "methods: {method: woq, bits: 8, activations: int8, smoothquant: [true, 0.8], kv_cache: [null, fp8]}",
        "methods: [{method: gguf, type: [Q4_K, IQ4_NL], tune: 8}, {method: gguf, target_mb: 92.5}]",
        "methods: {method: checkpoint, path: owner/repository}",
        "exclude: {model: phi, method: [comb_15, 'comb_log(sin)', woq], params: fixed_g64, bits: 8}",
        "gates: {max_kl: 0.1}",
        "gates: [{method: woq, bits: 8, min_task_scores: {arc_easy/acc: 0.5}}]",
        "layers: {include: '*', skip: [a, b]}",
        "resources: {timeout: 1h 30min, wait_timeout: 90, night_timeout: 1.5d, gpus: 0.5, device: cuda}",
        "search:",
        "search: true",
        "search: {finalists: 2, screen: none, budget: 10m}",
    ],
)
def test_both_accept_a_short_form(line, tmp_path):
    assert verdicts(line, tmp_path) == (True, True)


@pytest.mark.parametrize(
    "line",
    [
        "modles: [phi]",
        "models: []",
        "models: [{name: mine}]",
        "models: [{path: phi, dtpye: float32}]",
        "models: [{path: phi, dtype: float23}]",
        "datasets:",
        "datasets: [{path: pydoc, splt: test}]",
        "calibration: {window: 8}",
        "eval: {windw: 512}",
        "eval: {window: 1}",
        "eval: {window: many}",
        "methods: [nf5]",
        "methods: [{bits: 4}]",
        "methods: [{method: wok, bits: 4}]",
        "methods: [{method: woq, bit: 4}]",
        "methods: [{method: woq, bits: [4, 9]}]",
        "methods: [{method: woq, bits: []}]",
        "methods: [{method: woq, bits: 4, group_size: 60}]",
        "methods: [{method: woq, bits: 4, rounding: gtpq}]",
        "methods: [{method: woq, target_bits: 5, allowed_bits: 4-8}]",
        "methods: [{method: ao_woq, bits: 6}]",
        "methods: [{method: nf4, group_size: 64}]",
        "methods: [{method: comb, bits: 4}]",
        "methods: [{method: comb, bits: 4, function: asihn}]",
        "methods: [{method: comb, bits: 4, function: 'log(sni)'}]",
        "methods: [{method: comb, bits: 4, function: comb_19}]",
        "methods: [{method: comb, bits: 4, function: log, params: nrl}]",
        "methods: [{method: gguf, type: Q4_KM}]",
        "methods: [{method: gguf, type: Q4_0, bits: 4}]",
        "exclude: [{metod: woq}]",
        "exclude: [{method: wok}]",
        "exclude: [{}]",
        "gates: [{bits: 8}]",
        "gates: [{max_lk: 0.1}]",
        "layers: {skips: a}",
        "tolerances: {kl: -1}",
        "resources: {timeout: 2 hours}",
        "resources: {timeout: 0}",
        "search: {finalist: 2}",
    ],
)
def test_both_refuse_a_typo(line, tmp_path):
    assert verdicts(line, tmp_path) == (False, False)


def test_each_method_takes_each_of_its_settings():
    defaults = {
        key: field.get_default(call_default_factory=True) for key, field in MethodConfig.model_fields.items()
    }
    entries = [
        {"method": name, **{key: defaults[key] for key in info.settings}} for name, info in BUILT_IN.items()
    ]
    assert complaints(yaml.safe_dump({"models": "phi", "datasets": "pydoc", "methods": entries})) == []


def test_a_json_spec_may_name_its_schema(tmp_path):
    text = json.dumps({"$schema": "./schema.json", "models": "phi", "datasets": "pydoc", "methods": "nf4"})
    (tmp_path / "spec.json").write_text(text)
    assert complaints(text) == []
    assert SweepSpec.from_file(tmp_path / "spec.json").methods == ({"method": ["nf4"]},)
