import json

import pytest

from orchestrator.spec import SweepSpec
from quant.errors import InputError


@pytest.fixture
def models(tmp_path):
    root = tmp_path / "work [1]"
    for name in ("a/checkpoint-1000", "a/checkpoint-200", "b/checkpoint-200", "odd[1]"):
        (root / name).mkdir(parents=True)
        (root / name / ("adapter_config.json" if "b/" in name else "config.json")).write_text("{}")
    (root / "a/checkpoint-logs").mkdir()
    (root / "a/checkpoint-notes.txt").write_text("")

    def read(*entries):
        (root / "spec.json").write_text(
            json.dumps({"models": entries, "datasets": ["pydoc"], "methods": ["base"]})
        )
        spec = SweepSpec.from_file(root / "spec.json")
        assert SweepSpec.from_dict(spec.model_dump(mode="json")).models == spec.models
        return spec.models

    return read


@pytest.mark.parametrize(
    ("entries", "names"),
    [
        (["./a/checkpoint-*"], ["checkpoint-200", "checkpoint-1000"]),
        (["*/checkpoint-200"], ["a-checkpoint-200", "b-checkpoint-200"]),
        (["a/check*", "b/check*"], ["a-checkpoint-200", "a-checkpoint-1000", "b-checkpoint-200"]),
        (["a/check*", "./a/checkpoint-200"], ["checkpoint-200", "checkpoint-1000"]),
        ([{"path": "b/*", "name": "sft"}], ["sft-checkpoint-200"]),
        (["./odd[1]"], ["odd[1]"]),
    ],
)
def test_a_glob_gives_one_model_for_each_folder_with_distinct_names(models, entries, names):
    found = models(*entries)
    assert [model.name for model in found] == names
    assert len({model.path for model in found}) == len(names)


def test_each_match_has_the_entrys_settings(models):
    assert [model.dtype for model in models({"path": "a/*", "dtype": "float16"})] == ["float16"] * 2


def test_a_glob_without_a_model_is_refused(models):
    with pytest.raises(InputError, match=r"models\[0\].path = './a/\*-logs': matches no folder"):
        models("./a/*-logs")
