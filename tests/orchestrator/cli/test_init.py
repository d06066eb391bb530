import re
import shutil
from pathlib import Path

import pytest

from quantsweep import SweepSpec
from tests.orchestrator.command import quantsweep
from tests.orchestrator.spec.editor import complaints


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_starter_is_valid_with_its_examples_switched_on():
    assert "quantsweep run sweep.yaml" in quantsweep("init").out
    text = Path("sweep.yaml").read_text()
    Path("all.yaml").write_text(re.sub(r"^( *)# (- |[a-z]+: )", r"\1\2", text, flags=re.M))
    starter, full = SweepSpec.from_file("sweep.yaml"), SweepSpec.from_file("all.yaml")
    assert (len(list(starter.combinations())), len(list(full.combinations()))) == (4, 9)
    assert full.gates and full.layers.skip and full.resources.timeout == 1800
    assert complaints(Path("all.yaml").read_text()) == []


@pytest.mark.parametrize("name", ["none", "a: [b], #c", 'say "$data"', "é\\n", "two\nlines"])
@pytest.mark.parametrize("file", ["sweep.yaml", "specs/new/sweep.yml"])
def test_the_model_and_the_data_stay_what_was_named(tmp_path, text_file, name, file):
    Path(name).mkdir()
    shutil.copy(text_file, f"{name}.txt")
    assert quantsweep("init", file, "--model", name, "--data", f"{name}.txt").code == 0
    spec = SweepSpec.from_file(file)
    assert (spec.models[0].path, spec.datasets[0].path) == (str(tmp_path / name), f"{tmp_path / name}.txt")


def test_hub_ids_and_presets_stay_as_they_are_in_another_folder():
    Path("pydoc").mkdir()
    quantsweep("init", "specs/sweep.yaml", "--model", "owner/model")
    spec = SweepSpec.from_file("specs/sweep.yaml")
    assert (spec.models[0].path, spec.datasets[0].path) == ("owner/model", "pydoc")


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ([], "sweep.yaml exists"),
        (["link.yaml"], "link.yaml exists"),
        (["."], "exists"),
        (["sweep.yaml/below.yaml"], "cannot write"),
        (["new.json"], "new.yaml"),
        (["new.yaml", "--data", "lost.txt"], "lost.txt"),
    ],
)
def test_nothing_is_replaced_and_a_refusal_writes_nothing(arguments, cause):
    Path("sweep.yaml").write_text("mine")
    Path("link.yaml").symlink_to("nowhere")
    done = quantsweep("init", *arguments)
    assert done.code == 2 and cause in done.err
    assert sorted(path.name for path in Path().iterdir()) == ["link.yaml", "sweep.yaml"]
    assert Path("sweep.yaml").read_text() == "mine"
