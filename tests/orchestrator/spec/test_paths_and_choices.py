"""Paths that start at the spec's folder, choices in any letter case, and selectors on them."""

import pytest

from orchestrator import SweepSpec
from quant.errors import InputError

METHODS = """
methods:
  - {method: GGUF, type: [q4_k_m, Q8_0]}
  - {method: gguf, target_mb: 105}
  - {method: checkpoint, path: [files/a.gguf, ./files/B.gguf, owner/repository]}
"""


@pytest.fixture
def read(tmp_path):
    (tmp_path / "files").mkdir()
    for name in ("files/a.gguf", "files/B.gguf", "task.yaml"):
        (tmp_path / name).touch()

    def read(text):
        (tmp_path / "spec.yaml").write_text(f"models: phi\ndatasets: pydoc\n{text}")
        return SweepSpec.from_file(tmp_path / "spec.yaml")

    return read


def test_paths_start_at_the_specs_folder(read, tmp_path):
    spec = read(METHODS + "eval: {tasks: [arc_easy, task.yaml], score: ALL}")
    paths = [method.path for *_, method in spec.combinations() if method.path]
    assert paths == [f"{tmp_path}/files/a.gguf", f"{tmp_path}/files/B.gguf", "owner/repository"]
    assert (spec.eval.tasks, spec.eval.score) == (("arc_easy", f"{tmp_path}/task.yaml"), "all")
    assert SweepSpec.from_dict(spec.model_dump(mode="json")) == spec


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "methods: {method: checkpoint, path: files/c.gguf}",
            r"methods\[0\].path.*there is no .*files/c.gguf",
        ),
        ("methods: checkpoint", "needs a path"),
        ("methods: nf4\neval: {tasks: other.yaml}", "there is no file"),
        ("methods: nf4\neval: {task_limit: 5}", "there are none"),
        ("methods: nf4\neval: {task_chat_template: true}", "there are none"),
    ],
)
def test_what_is_missing_is_named(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("only", "expected"),
    [
        ("type=q4_k", "Q4_K_M"),
        ("params=q8_0", "Q8_0"),
        ("bits=8", "Q8_0"),
        ("params=105MB", "105MB"),
        ("target_mb=105", "105MB"),
        ("path=./files/B.gguf", "B.gguf"),
        ("path=a.gguf", "a.gguf"),
    ],
)
def test_selectors(read, only, expected):
    ((*_, method),) = read(METHODS).combinations(only)
    assert method.params_label.endswith(expected)
    key, value = only.split("=")
    left = [each for *_, each in read(METHODS + f"exclude: {{{key}: {value}}}").combinations()]
    assert len(left) == 6 and method not in left


@pytest.mark.parametrize(
    ("only", "left"),
    [
        ("activations=None", {"none"}),
        ("activations=INT8", {"int8"}),
        ("kv_cache=none,activations=fp8", {"fp8"}),
    ],
)
def test_none_is_a_choice_and_not_null(read, only, left):
    spec = read("methods: {method: woq, bits: 8, activations: [none, Int8, FP8], kv_cache: [None, fp8]}")
    assert len(list(spec.combinations())) == 7
    assert {method.activations for *_, method in spec.combinations(only)} == left
