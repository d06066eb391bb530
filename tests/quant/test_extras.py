import json
import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

from quant.errors import InputError
from quant.extras import EXTRAS, require_extra
from tests.orchestrator.command import quantsweep

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
FIRST_RELEASE = """
datasets filelock huggingface_hub jinja2 jiwer llvmlite numpy pandas psutil pyarrow pydantic PyYAML ray[default] rich
safetensors scipy soundfile tabulate torch torchao transformers typer
"""


def names(requirements):
    return {re.match(r"[\w\[\]-]+", requirement)[0] for requirement in requirements}


def test_the_table_holds_the_extras_that_the_package_offers():
    offered = {
        extra: {name.replace("-", "_") for name in names(requirements)}
        for extra, requirements in PROJECT["optional-dependencies"].items()
        if extra != "dev"
    }
    assert offered == {extra: set(modules) for extra, modules in EXTRAS.items()}


def test_a_plain_install_brings_all_that_the_first_release_did():
    assert set(FIRST_RELEASE.split()) <= names(PROJECT["dependencies"])


@pytest.mark.parametrize("extra, module", [(extra, each) for extra in EXTRAS for each in EXTRAS[extra]])
def test_a_missing_module_is_named_with_its_extra(monkeypatch, extra, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"this needs .*{module}.*: pip install 'quantsweep\[{extra}\]'"):
        require_extra(extra, "this")


NEEDING = {
    "compressed-tensors": {"methods": [{"method": "checkpoint", "path": "./theirs"}]},
    "tasks": {"eval": {"tasks": ["arc_easy"]}},
}
RESULTS = {"gcs": "gs://bucket/results", "s3": "s3://bucket/results"}


@pytest.mark.parametrize("extra", EXTRAS)
def test_a_run_that_needs_a_missing_extra_says_so_before_any_trial(
    monkeypatch, tmp_path, llama_dir, text_file, extra
):
    monkeypatch.chdir(tmp_path)
    config = json.loads((shutil.copytree(llama_dir, tmp_path / "theirs") / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "compressed-tensors"}
    Path("theirs/config.json").write_text(json.dumps(config))
    spec = {"models": [str(llama_dir)], "datasets": [str(text_file)], "methods": ["nf4"]}
    Path("spec.json").write_text(json.dumps(spec | NEEDING.get(extra, {})))
    monkeypatch.setitem(sys.modules, EXTRAS[extra][-1], None)
    done = quantsweep("run", "spec.json", "--in-process", "--results", RESULTS.get(extra, "results"))
    assert done.code == 2 and f"pip install 'quantsweep[{extra}]'" in done.err
    assert not list(Path().glob("results/trials/*.parquet"))
