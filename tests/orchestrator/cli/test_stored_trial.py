"""A row decides no code. The code in these tests only leaves a marker file in the test's folder."""

import json
import shutil

import huggingface_hub
import pytest
from transformers import dynamic_module_utils

from orchestrator import run_sweep
from orchestrator.cli.stored_trial import stored_trial, with_own_trust
from orchestrator.store import RunWriter, read_rows
from quant.config import ModelConfig
from quant.config.trial import Trial
from quant.errors import InputError
from quant.models.own_code import remember_trust
from quant.models.sources import resolve_model
from tests.orchestrator.command import quantsweep
from tests.orchestrator.rows import row

OWN = """
from transformers import LlamaForCausalLM
from .helper import MARKER
open(MARKER, "w").close()
class Model(LlamaForCausalLM):
    pass
"""


@pytest.fixture(autouse=True)
def new_machine(tmp_path, monkeypatch):
    def move(name):
        monkeypatch.setenv("QUANTSWEEP_CACHE", str(tmp_path / name / "cache"))
        monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / name / "modules"))

    move("first")
    return move


def write_code(folder, marker):
    folder.mkdir(exist_ok=True)
    (folder / "own.py").write_text(OWN)
    (folder / "helper.py").write_text(f"MARKER = {str(marker)!r}")


def mapped(source, folder, reference):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"auto_map": {"AutoModelForCausalLM": reference}})
    )
    return folder


def trial_of(folder):
    model = resolve_model(ModelConfig(name="m", path=str(folder), trust_remote_code=True))
    return Trial.model_validate_json(row()["settings"]).model_copy(update={"model": model})


def allowed(trial):
    try:
        return with_own_trust(trial, False).model.trust_remote_code
    except InputError as error:
        assert "--trust-remote-code" in str(error)
        return False


def test_export_runs_only_code_that_this_user_chose(tmp_path, llama_dir, text_file, new_machine, monkeypatch):
    marker, results = tmp_path / "ran", tmp_path / "results"
    write_code(folder := mapped(llama_dir, tmp_path / "my-model.1", "own.Model"), marker)
    spec = {
        "models": [{"path": str(folder), "trust_remote_code": True}],
        "datasets": [str(text_file)],
        "eval": {"window": 16, "max_tokens": 16},
        "methods": [{"method": "woq", "bits": 8}],
    }
    run_sweep(spec, tmp_path / "measured", in_process=True, only="method=woq")
    (stored,) = read_rows(tmp_path / "measured").to_pylist()
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    settings = json.loads(stored["settings"]) | {"implementation": "planted:Method"}
    with RunWriter(results, stored["run_id"]) as writer:
        writer.add(stored | {"settings": json.dumps(settings)})

    def export(name, *options):
        return quantsweep("export", stored["trial_id"], tmp_path / name, "--results", results, *options)

    assert marker.exists()
    assert export("own").code == 0
    (record,) = (tmp_path / "first/cache/trusted").iterdir()
    record.unlink()  # an earlier release wrote none
    assert allowed(trial_of(folder))

    new_machine("second")
    marker.unlink()
    refused = export("refused")
    assert refused.code == 2
    assert "--trust-remote-code" in refused.err
    assert str(folder / "helper.py") in refused.err
    assert not marker.exists()
    assert not (tmp_path / "refused").exists()
    assert export("trusted", "--trust-remote-code").code == 0
    assert not (tmp_path / "imported").exists()

    new_machine("first")
    write_code(folder, tmp_path / "other")
    assert not allowed(trial_of(folder))


@pytest.mark.parametrize("on_hub", [False, True])
def test_code_from_another_repository_is_known_by_its_content(tmp_path, llama_dir, monkeypatch, on_hub):
    write_code(code := tmp_path / "code", tmp_path / "ran")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: {"org/code": code}[name])
    trial = trial_of(mapped(llama_dir, tmp_path / "model", f"{'org/code' if on_hub else code}--own.Model"))
    assert not allowed(trial)
    remember_trust(trial.model)
    assert allowed(trial)
    write_code(code, tmp_path / "other")
    assert not allowed(trial)
    assert not (tmp_path / "ran").exists()


def test_an_adapter_cannot_hide_the_code_of_its_base(tmp_path, llama_dir):
    write_code(base := mapped(llama_dir, tmp_path / "base", "own.Model"), tmp_path / "ran")
    write_code(adapter := tmp_path / "adapter", tmp_path / "ran")
    shutil.copy(base / "model.safetensors", adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    assert not allowed(trial_of(adapter))
    remember_trust(trial_of(adapter).model)
    assert allowed(trial_of(adapter))
    write_code(base, tmp_path / "other")
    assert not allowed(trial_of(adapter))


def test_a_model_without_code_needs_no_trust_and_gets_none(llama_dir):
    assert not with_own_trust(trial_of(llama_dir), False).model.trust_remote_code


def test_a_row_with_impossible_settings_is_refused():
    stored = row(compute_dtype=None)
    for change, message in [
        ({"compute_dtype": "hub"}, "no floating-point type"),
        ({"settings": stored["settings"].replace('"revision":null', '"revision":"../x"')}, "names no commit"),
        ({"settings": stored["settings"].replace('"woq"', '"planted:Method"')}, "unknown method"),
        ({"settings": "{"}, "Invalid JSON"),
    ]:
        with pytest.raises(InputError, match=message):
            stored_trial(stored | change)
