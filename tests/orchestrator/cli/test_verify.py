"""Receipts, reading an export back, and `quantsweep verify`."""

import hashlib
import json
import os
import shutil

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from orchestrator import load_results, run_sweep
from orchestrator.store import RunWriter, read_rows
from quant.export.readback import seal
from quant.export.receipt import Receipt, read_receipt
from quant.export.runtimes import run_export
from quant.models.files import RECEIPT
from quant.targets.gguf import llama_cpp_program
from quant.targets.predictions import predict
from tests.exports import export, sweep
from tests.llama_cpp import ARCHITECTURES, export_unquantized, load_model, tiny_gguf_model
from tests.orchestrator.command import quantsweep

FORMATS = ("gguf", "compressed-tensors", "hf", "packed")
needs_llama_cpp = pytest.mark.skipif(not llama_cpp_program("llama-perplexity"), reason="needs llama.cpp")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The model is removed, since an export is checked from its folder alone."""
    folder = tmp_path_factory.mktemp("made")
    model = tiny_gguf_model(folder / "model", dtype="bfloat16")
    _, file, woq = sweep(folder, model, {"method": "gguf", "type": "Q8_0"}, {"method": "woq", "bits": 8})
    exports = {format: export(folder, file if format == "gguf" else woq, format) for format in FORMATS}
    shutil.rmtree(model)
    return exports


@pytest.fixture
def copy(made, tmp_path):
    return lambda format: shutil.copytree(made[format], tmp_path / "my, $export")


def weights(folder):
    (path,) = [*folder.glob("*.gguf"), *folder.glob("*.safetensors")]
    return path


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def flip_a_bit(path):
    """As a failing disk does, it leaves the file's size and time."""
    content, stat = bytearray(path.read_bytes()), path.stat()
    content[-100] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def verified(folder):
    done = quantsweep("verify", folder)
    return done.code, done.out


@pytest.mark.parametrize("format", [pytest.param("gguf", marks=needs_llama_cpp), *FORMATS[1:]])
def test_an_export_has_true_checksums_and_runs_as_it_was_scored(copy, format):
    folder = copy(format)
    listed = json.loads((folder / RECEIPT).read_text())["files"]
    assert listed == {
        path.name: {"size": path.stat().st_size, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
        for path in folder.iterdir()
        if path.name != RECEIPT
    }
    assert (folder / RECEIPT).stat().st_size < 20_000
    (folder / "README.md").write_text("My own card.")
    (folder / "notes.md").write_text("My own notes.")
    code, out = verified(folder)
    assert code == 0 and "its predictions are the scored model's" in out
    assert ("as its row says" in out) == (format in ("gguf", "compressed-tensors"))


@pytest.mark.parametrize(
    ("format", "damage", "message"),
    [
        ("gguf", lambda folder: os.truncate(weights(folder), 1000), "has 1,000 bytes"),
        ("gguf", lambda folder: weights(folder).unlink(), "is missing"),
        ("gguf", lambda folder: flip_a_bit(weights(folder)), "has changed"),
        ("gguf", lambda folder: os.truncate(folder / RECEIPT, 100), "is damaged"),
        ("gguf", lambda folder: edit_json(folder / RECEIPT, limit_bytes=5), "over the limit"),
        ("gguf", lambda folder: edit_json(folder / RECEIPT, warning="Others."), "Others."),
        ("gguf", lambda folder: edit_json(folder / RECEIPT, files={}), "lists no weights"),
        (
            "hf",
            lambda folder: edit_json(folder / RECEIPT, files={"../x": {"size": 0, "sha256": ""}}),
            "not a file",
        ),
        ("packed", lambda folder: flip_a_bit(weights(folder)), "has changed"),
        ("hf", lambda folder: (folder / "chat_template.jinja").write_text("new"), "was added"),
        ("compressed-tensors", lambda folder: (folder / "tokenizer.json").unlink(), "is missing"),
    ],
)
def test_damage_is_named(copy, format, damage, message):
    damage(folder := copy(format))
    code, out = verified(folder)
    assert code == 3 and message in out


@needs_llama_cpp
@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("llama.rope.freq_base", 100, "its predictions are not the scored model's"),
        ("llama.attention.head_count_kv", 4, "llama.cpp cannot run it"),
        ("tokenizer.ggml.add_bos_token", False, "other tokens"),
    ],
)
def test_llama_cpp_shows_a_file_that_was_written_wrongly(copy, key, value, message):
    reader = gguf.GGUFReader(weights(folder := copy("gguf")), "r+")
    field = reader.fields[key]
    field.parts[field.data[0]][0] = value
    reader.data.flush()
    seal(folder, read_receipt(folder))
    code, out = verified(folder)
    assert code == 3 and message in out


def test_transformers_shows_a_folder_that_was_written_wrongly(copy):
    tensors = load_file(path := weights(folder := copy("compressed-tensors")))
    name = "model.layers.0.self_attn.q_proj.weight_packed"
    save_file(tensors | {name: tensors[name].flip(0)}, path.with_suffix(".new"), {"format": "pt"})
    path.with_suffix(".new").replace(path)
    seal(folder, read_receipt(folder))
    code, out = verified(folder)
    assert code == 3 and "Under transformers its predictions are not" in out


@needs_llama_cpp
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_llama_cpp_agrees_on_each_architecture_and_its_tokenizer(tmp_path, architecture):
    import transformers

    source, folder = tiny_gguf_model(tmp_path / "model", architecture), tmp_path / "out"
    folder.mkdir()
    export_unquantized(source, folder / "model.gguf")
    expected = predict(
        load_model(source), transformers.AutoTokenizer.from_pretrained(source), None, 0.02, None
    )
    with torch.no_grad():
        last = load_model(source)(torch.tensor(expected.windows[-1:])).logits[0, -2].log_softmax(-1).max()
    assert expected.log_probabilities[-1][0] == pytest.approx(last.item(), abs=1e-3)
    seal(folder, Receipt(format="gguf", predictions=expected))
    run = run_export(folder, read_receipt(folder))
    assert not run.failed and "are the scored model's" in run.sentence, run.sentence


@pytest.mark.parametrize("program", [None, "#!/bin/sh\necho no libllama.so >&2; exit 127\n"])
def test_without_a_working_runtime_it_says_that_the_file_was_not_run(copy, tmp_path, monkeypatch, program):
    monkeypatch.setenv("QUANTSWEEP_LLAMA_CPP", str(tmp_path))
    if program:
        (tmp_path / "llama-perplexity").write_text(program)
        (tmp_path / "llama-perplexity").chmod(0o755)
    code, out = verified(copy("gguf"))
    assert code == 0 and "It was not run under llama.cpp" in out and "predictions" not in out


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_without_a_receipt_is_checked_as_far_as_it_can_be(copy, format):
    ((folder := copy(format)) / RECEIPT).unlink()
    code, out = verified(folder)
    assert code == 0 and "was not checked and it was not run" in out
    if format == "gguf":
        card = (folder / "README.md").read_text()
        (folder / "README.md").write_text(card.replace("| file, MB | 0.", "| file, MB | 1."))
        assert "its card says 1." in verified(folder)[1]
        (folder / "README.md").write_text(card)
    for size in (weights(folder).stat().st_size - 1, 1000, 0):
        os.truncate(weights(folder), size)
        assert verified(folder)[0] == 3
    weights(folder).unlink()
    assert verified(folder)[0] == 3


def test_what_is_no_export_is_not_passed(copy, tmp_path):
    assert (verified(tmp_path)[0], verified(tmp_path / "missing")[0]) == (3, 2)
    edit_json((folder := copy("gguf")) / RECEIPT, version=99)
    assert "upgrade it" in quantsweep("verify", folder).err


def test_a_file_of_another_size_than_its_rows_is_discarded(tmp_path):
    _, row = sweep(tmp_path, tiny_gguf_model(tmp_path / "model"), {"method": "gguf", "type": "Q8_0"})
    (stored,) = (each for each in read_rows(tmp_path / "results").to_pylist() if each["method"] == "gguf")
    with RunWriter(tmp_path / "other", stored["run_id"]) as writer:
        writer.add_many([stored | {"file_size_mb": row.file_size_mb - 32e-6}])
    done = quantsweep("export", row.trial_id, tmp_path / "out", "--results", tmp_path / "other")
    assert (done.code, (tmp_path / "out").exists()) == (3, False) and "its row says" in done.err


def test_a_rows_size_follows_the_chat_template_and_its_id_does_not(tmp_path, text_file):
    one = tiny_gguf_model(tmp_path / "one/model", num_hidden_layers=1)
    (one / "chat_template.jinja").write_text("short")
    two, results = shutil.copytree(one, tmp_path / "two/model"), tmp_path / "results"
    (two / "chat_template.jinja").write_text("short" + "x" * 3200)
    spec = {
        "datasets": [str(text_file)],
        "eval": {"window": 32, "max_tokens": 64},
        "calibration": {"windows": 2},
    }
    spec |= {"methods": [{"method": "gguf", "type": "Q8_0"}, {"method": "woq", "bits": 8}]}

    def run(*models):
        named = [{"name": model.parent.name, "path": str(model)} for model in models]
        rows = run_sweep(spec | {"models": named}, results, in_process=True)
        return rows.set_index(["method", "model"])

    first, both = run(one), run(one, two)
    short, long = (round(both.file_size_mb["gguf", name] * 1e6) for name in ("one", "two"))
    assert (long - short, set(both.trial_id)) == (3200, set(first.trial_id))
    assert both.run_id["gguf", "one"] == first.run_id["gguf", "one"]

    (two / "chat_template.jinja").write_text("short" + "x" * 6400)
    trial_id = first.trial_id["gguf", "one"]
    refused = quantsweep("export", trial_id, tmp_path / "out", "--results", results)
    assert refused.code == 2 and "the chat template of two has changed" in refused.err
    assert round(run(two).file_size_mb["gguf", "two"] * 1e6) == short + 6400
    (two / "chat_template.jinja").write_text("short")
    assert round(run(two).file_size_mb["gguf", "two"] * 1e6) == short
    assert quantsweep("export", trial_id, tmp_path / "out", "--results", results).code == 0
    assert weights(tmp_path / "out").stat().st_size == short
    measured = load_results(results, latest=False).query("reused_from.isna()").method.value_counts()
    assert (measured["gguf"], measured["woq"]) == (3, 1)
