import math
import shutil

import pytest
import torch
import transformers
import yaml

from orchestrator import SweepSpec, load_results, run_sweep
from orchestrator.cli import main
from orchestrator.store import RunWriter, read_rows
from quant import load_quantized
from tests.tiny import tiny_model, write_text

METHODS = [
    {"method": "woq", "bits": 4, "group_size": 32, "symmetric": False},
    {"method": "comb", "bits": 4, "function": ["asinh", "log"], "params": "rnd_nlr"},
    {"method": "gptq", "bits": 8},
    {"method": "ao_woq", "bits": 4, "group_size": 128},
]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    tiny_model(folder / "model", initializer_range=0.1)
    write_text(folder / "notes.txt")
    write_text(folder / "other.txt", seed=1)
    spec = {
        "models": [{"name": "tiny", "path": "./model"}],
        "datasets": [{"name": "notes", "path": "./notes.txt"}],
        "eval": {"window": 32, "max_tokens": 128},
        "calibration": {"path": "./other.txt", "windows": 4},
        "methods": METHODS,
        "seed": 3,
    }
    (folder / "spec.yaml").write_text(yaml.safe_dump(spec))
    run_sweep(SweepSpec.from_file(folder / "spec.yaml"), results=folder / "results", in_process=True)
    return folder


@pytest.fixture(scope="module")
def rows(sweep):
    return load_results(sweep / "results").set_index("method")


@pytest.fixture
def export(sweep, tmp_path, capsys):
    def export(trial_id, *options, results=sweep / "results"):
        with pytest.raises(SystemExit) as stop:
            main(["export", trial_id, str(tmp_path / "out"), "--results", str(results), *options])
        return stop.value.code, capsys.readouterr().err

    return export


@pytest.mark.parametrize(
    "method, format",
    [("woq", "compressed-tensors"), ("comb_15", "packed"), ("comb_6", "hf"), ("gptq", "packed")],
)
def test_an_export_gives_its_rows_perplexity(sweep, rows, export, tmp_path, method, format):
    if format == "compressed-tensors":
        pytest.importorskip("compressed_tensors")
    row, out = rows.loc[method], tmp_path / "out"
    code, errors = export(row.trial_id[:8].upper(), "--format", format)
    assert (code, "warning" in errors) == (0, False)
    model = (
        load_quantized(out) if format == "packed" else transformers.AutoModelForCausalLM.from_pretrained(out)
    )
    ids = transformers.AutoTokenizer.from_pretrained(out)((sweep / "notes.txt").read_text()).input_ids
    windows = torch.tensor(ids[:128]).view(4, 32)
    with torch.no_grad():
        assert math.exp(model(windows, labels=windows).loss) == pytest.approx(row.perplexity, rel=1e-5)
    card = (out / "README.md").read_text()
    assert f"| perplexity | {row.perplexity:.5g} | {rows.perplexity['base']:.5g} |" in card
    assert row.trial_id in card
    assert ("| file, MB |" in card) == (format != "hf" and (method, format) != ("gptq", "packed"))
    assert not any(str(sweep).encode() in path.read_bytes() for path in out.iterdir())


@pytest.mark.parametrize(
    "file, method, message",
    [("model/model.safetensors", "woq", "weights"), ("other.txt", "gptq", "calibration data")],
)
def test_it_refuses_when_the_inputs_have_changed(
    sweep, rows, export, tmp_path, monkeypatch, file, method, message
):
    monkeypatch.setenv("QUANTSWEEP_CACHE", str(tmp_path / "cache"))  # kept weights would need no calibration
    original = (sweep / file).read_bytes()
    try:
        (sweep / file).write_bytes(original[:-4] + b" ba ")
        code, errors = export(rows.trial_id[method])
    finally:
        (sweep / file).write_bytes(original)
    assert code == 2
    assert message in errors
    assert "changed since this row was measured" in errors
    assert not (tmp_path / "out").exists()


def test_it_refuses_what_has_no_model(rows, export, tmp_path):
    for arguments, message in [
        (["nonsense"], "holds no trial 'nonsense'"),
        ([""], "holds no trial"),
        ([rows.trial_id["base"]], "is the unquantized model"),
        ([rows.trial_id["ao_woq"]], "it is skipped"),
        (
            [rows.trial_id["comb_15"], "--format", "compressed-tensors"],
            "comb_15 does not store its weights so",
        ),
    ]:
        code, errors = export(*arguments)
        assert code == 2
        assert message in errors
    assert not (tmp_path / "out").exists()


def stored_again(sweep, folder, trial_id, change):
    """A store that holds changed copies of one row."""
    (row,) = (row for row in read_rows(sweep / "results").to_pylist() if row["trial_id"] == trial_id)
    shutil.rmtree(folder, ignore_errors=True)
    with RunWriter(folder, row["run_id"]) as writer:
        writer.add_many([row | changed for changed in change(row)])
    return folder


def test_it_refuses_an_ambiguous_id_and_another_version_of_the_method(sweep, rows, export, tmp_path):
    woq = rows.trial_id["woq"]
    twins = stored_again(sweep, tmp_path / "r", woq, lambda _: [{"trial_id": "ab1"}, {"trial_id": "ab2"}])
    assert "2 trials start with 'ab'" in export("ab", results=twins)[1]

    def older(row):
        return [{"settings": row["settings"].replace('"method_version":"', '"method_version":"0.')}]

    assert (
        "the method woq has changed"
        in export(woq, results=stored_again(sweep, tmp_path / "r", woq, older))[1]
    )


def test_a_model_that_comes_out_differently_says_so_and_labels_stay_text(sweep, rows, export, tmp_path):
    def change(row):
        row["layer_errors"][0]["error"] *= 1.01
        return [{"settings": row["settings"].replace('"name":"tiny"', '"name":"<b>[a](b)"')}]

    woq = rows.trial_id["woq"]
    code, errors = export(woq, results=stored_again(sweep, tmp_path / "r", woq, change))
    card = (tmp_path / "out" / "README.md").read_text()
    assert code == 0
    assert "warning: 1 of the 14 layers came out differently" in errors
    assert "1 of the 14 layers" in card
    assert r"# \<b\>\[a\](b), quantized" in card
