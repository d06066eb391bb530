import json
import re
from pathlib import Path

import pytest

from orchestrator import SweepSpec
from quant.errors import InputError

HEAD = "models: [phi]\ndatasets: [pydoc]\n"
CLEAN = """name: café
models:
  - phi
  - {name: "007", path: org/model, dtype: bfloat16}
datasets: [pydoc]
eval: {window: 512, max_tokens: 4096}
methods:
  - {method: woq, bits: [4, 8], clip: 0.001}
  - {method: comb, function: asinh, bits: 4, weighted: true}
resources: {device: cpu, timeout: 2h}
"""


@pytest.fixture
def load(tmp_path):
    def load(content, name="spec.yaml"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return SweepSpec.from_file(tmp_path / name)

    return load


@pytest.fixture
def refusal(load):
    def refusal(content, name="spec.yaml"):
        with pytest.raises(InputError) as raised:
            load(content, name)
        return str(raised.value)

    return refusal


def methods(spec, only=None):
    return [(method.label, method.params_label, method.bits) for _, _, method in spec.combinations(only)]


def test_lists_multiply_base_is_added_and_duplicates_run_once(load):
    spec = load(
        HEAD
        + """methods:
  - {method: woq, bits: [4, 8], group_size: [null, 64]}
  - {method: woq, bits: 4, symmetric: true}
  - {method: comb, function: [asinh, comb_15, "identity(asinh)", "log(sin)"], bits: 4}
  - nf4
  - base"""
    )
    assert methods(spec) == [
        ("base", "----", None),
        ("woq", "fixed", 4),
        ("woq", "fixed_g64", 4),
        ("woq", "fixed", 8),
        ("woq", "fixed_g64", 8),
        ("comb_15", "nlr", 4),
        ("comb_log(sin)", "nlr", 4),
        ("nf4", "fixed", 4),
    ]


def test_function_all_is_the_nineteen(load):
    spec = load(HEAD + "methods: [{method: comb, function: all, params: [nlr, nlr_t_lin], bits: [4, 8]}]")
    assert len(methods(spec)) == 1 + 19 * 4
    assert {label for label, _, _ in methods(spec)} == {"base", *(f"comb_{n}" for n in range(19))}


def test_exclude_drops_what_matches_every_field(load):
    spec = load("""
models: [phi, {name: mine, path: org/x}]
datasets: pydoc
methods: [{method: woq, bits: [4, 8]}, {method: comb, function: [sin, cos], bits: 8}]
exclude: [{model: mine, method: comb, bits: 8}, {function: comb_8}]""")
    left = [(model.name, method.label, method.bits) for model, _, method in spec.combinations()]
    assert [entry for entry in left if entry[2] == 8] == [
        ("phi", "woq", 8),
        ("phi", "comb_7", 8),
        ("mine", "woq", 8),
    ]
    assert len(left) == 7


@pytest.mark.parametrize(
    "only, labels",
    [
        ("method=woq,bits=4", [("woq", "fixed", 4)]),
        ("method=WOQ, bits=4,8", [("woq", "fixed", 4), ("woq", "fixed", 8)]),
        ("method=comb_15", [("comb_15", "nlr_w", 4)]),
        ("params=nlr,weighted=true", [("comb_15", "nlr_w", 4)]),
        ("method=base", [("base", "----", None)]),
    ],
)
def test_only(load, only, labels):
    assert methods(load(CLEAN), f"model=007,{only}") == labels


@pytest.mark.parametrize(
    "only, cause",
    [("woq", "FIELD=VALUE"), ("bit=4", "'bits'"), ("bits=four", "whole number"), ("model=phy", "'phi'")],
)
def test_a_bad_only_is_explained(load, only, cause):
    with pytest.raises(InputError, match=cause):
        methods(load(CLEAN), only)


def test_every_error_is_shown_with_file_line_field_value_and_nearest(refusal, tmp_path):
    (tmp_path / "notes.txt").write_text("x")
    message = refusal("""models:
  - {path: phi, dtype: bf16, revison: main}
datasets: [./notse.txt]
eval: {windw: 512}
methods:
  - {method: wqo, bits: 4}
  - {method: woq, bits: [4, 9], group_size: 60}
  - {method: comb, function: asinhh, params: nrl, bit: 4}
  - {method: ao_woq, bits: 4, clip: 0.1}
exclude: [{metod: woq}]
resources: {device: cdua, timeout: soon}
tolerance: {}
""")
    file = tmp_path / "spec.yaml"
    expected = [
        (2, "models[0].dtype = 'bf16'", "'bfloat16'"),
        (2, "models[0].revison", "'revision'"),
        (3, "datasets[0].path = './notse.txt'", "'notes.txt'"),
        (4, "eval.windw", "'window'"),
        (6, "methods[0].method = 'wqo'", "'woq'"),
        (7, "methods[1].bits = '9'", "did you mean 8"),
        (7, "methods[1].group_size = '60'", "did you mean 64"),
        (8, "methods[2].function = 'asinhh'", "'asinh'"),
        (8, "methods[2].params = 'nrl'", "'nlr'"),
        (8, "methods[2].bit ", "'bits'"),
        (9, "methods[3]", "does not take clip"),
        (10, "exclude[0].metod", "'method'"),
        (11, "resources.device = 'cdua'", "'cuda'"),
        (11, "resources.timeout = 'soon'", "2h"),
        (12, "tolerance", "'tolerances'"),
    ]
    lines = message.splitlines()
    assert lines[0] == f"{len(expected)} problems in {file}:"
    for line, field, advice in expected:
        assert any(f"{file}:{line}: {field}" in text and advice in text for text in lines), (field, message)


@pytest.mark.parametrize(
    "content, cause",
    [
        ("", "a spec is a mapping"),
        (HEAD, "methods: is missing"),
        ("models: []\ndatasets: [pydoc]\nmethods: []", "models: must not be empty"),
        (HEAD + "methods: [{method: woq, bits: []}]", "bits: must not be empty"),
        (HEAD + "methods: [{method: woq}]", "woq needs bits"),
        (HEAD + "methods: [{method: woq, bits: true}]", "whole number"),
        (HEAD + "methods:\n- method: woq\n  bits: 4, 8", "a list as [4, 8]"),
        (HEAD + "methods: [{method: woq, bits: 4, clip: nan}]", "finite"),
        (HEAD + "methods: []\nmethods: []", "line 4: the key 'methods' is given twice"),
        ("name:\xa0x\n" + HEAD, "no-break space"),
        (HEAD + "methods:\n\t- base", "spaces, not tabs"),
        (HEAD + "methods: []\nresources: {device: cuda, gpus: 0}", "gpus is 0"),
        (HEAD + "methods: []\nexclude: [{model: phy}]", "did you mean 'phi'"),
        (
            "models: [a/x, b/x]\ndatasets: [pydoc]\nmethods: []",
            "models[1] = 'x': another entry has this label",
        ),
        ((HEAD + "methods: []\nname: café").encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_refusals_name_the_cause(refusal, content, cause):
    assert cause in refusal(content)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        "# Our sweep\n\n---\n" + CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace('"007"', "007")
        .replace("0.001", "1e-3")
        .replace("4096", "4_096")
        .replace("2h", "120 min"),
        CLEAN.replace("method: woq", "Method: WOQ")
        .replace("cpu", "CPU")
        .replace("true", "Yes")
        .replace("phi", "Phi"),
        CLEAN.replace("- {method: woq,", "- &a {<<: {method: woq, bits: 2},"),
    ],
)
def test_a_spec_as_people_save_it_is_the_same_spec(load, saved):
    assert load(saved) == load(CLEAN)


def test_json_and_the_manifest_form_are_the_same_spec(load):
    spec = load(CLEAN + "exclude: [{bits: 8}]\nsearch:\nlayers: {skip: 'model.layers.0.*'}")
    assert (spec.models[1].name, spec.resources.timeout, spec.search.finalists) == ("007", 7200, 1)
    assert (
        load(json.dumps(spec.model_dump(mode="json"), indent="\t").encode("utf-8-sig"), "spec.json") == spec
    )


def test_paths_start_at_the_spec_and_labels_are_their_last_part(load, tmp_path, monkeypatch):
    (tmp_path / "ckpt-1.5").mkdir()
    (tmp_path / "notes.txt").touch()
    monkeypatch.chdir("/")
    spec = load("models: [./ckpt-1.5/, Org/Name-1.1B, phi]\ndatasets: [notes.txt]\nmethods: []", "night.yaml")
    assert spec.name == "night"
    assert [(model.name, model.path) for model in spec.models] == [
        ("ckpt-1.5", str(tmp_path / "ckpt-1.5")),
        ("Name-1.1B", "Org/Name-1.1B"),
        ("phi", "phi"),
    ]
    assert (spec.datasets[0].name, spec.datasets[0].path) == ("notes", str(tmp_path / "notes.txt"))
    assert not spec.models[1].trust_remote_code


@pytest.mark.parametrize("page, trials", [("spec.md", 124), ("search.md", 39)])
def test_the_example_of_a_page_is_a_valid_spec(load, page, trials):
    text = (Path(__file__).parents[3] / "docs/reference" / page).read_text(encoding="utf-8")
    assert len(methods(load(re.search(r"```yaml\n(.*?)```", text, re.S)[1]))) == trials


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
CLIPS = [n / 10_000 for n in range(1000)]
GROUPS = list(range(8, 8008, 8))


@pytest.mark.parametrize(
    "content, cause",
    [
        (BOMB, "at most 100,000 values"),
        ("a: &a [*a]", "nests at most 20"),
        ("[" * 5000, "nests at most 20"),
        ("#" * 300_000, "at most 256 kB"),
        (
            HEAD
            + f"methods: [{{method: comb, function: all, bits: {[4] * 60}, "
            + f"clip: {CLIPS}, group_size: {GROUPS}}}]",
            "1,140,000,001 trials; a sweep holds at most 100,000",
        ),
        (
            HEAD + "methods: [{method: comb, bits: 4, function: sin(sin(sin(sin(sin))))}]",
            "at most 4 functions",
        ),
    ],
    ids=["aliases", "cycle", "nesting", "size", "trials", "composition"],
)
def test_past_a_limit_a_spec_is_refused_before_it_is_multiplied_out(refusal, content, cause):
    assert cause in refusal(content)
