"""Our stand-ins for what users get from llama.cpp, against its own programs."""

import dataclasses

import gguf
import numpy as np
import pytest

from benchmarks import llama_cpp
from quant.export.trial import export_trial
from quant.runtime.evaluator import make_evaluator
from quant.runtime.session import Session
from tests.llama_cpp import load_model, run, sample_text, tiny_gguf_model
from tests.tiny import tiny_trial


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peer")
    words = sample_text().split(" ")
    (folder / "test.txt").write_text(" ".join(words[:1500]))
    (folder / "other.txt").write_text(" ".join(reversed(words[1500:6000])))
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    return tiny_gguf_model(folder / "wide", **sizes), folder / "test.txt", folder / "other.txt"


def test_the_row_is_of_the_file_that_llama_imatrix_and_llama_quantize_make(case, tmp_path):
    run("llama-perplexity", "--version")
    session, model = Session("cpu"), str(case[0])
    rows = {}
    for method in ("imatrix", "gguf", "llama_quantize"):
        trial, data, calibration = tiny_trial(*case, method=method, type="Q3_K_M")
        rows[method] = session.run(trial, data, calibration)
    row, evaluator = rows["llama_quantize"], make_evaluator(trial, session.load(trial), data)
    assert row.status == "ok", row.error
    export_trial(trial, dataclasses.asdict(row), None, lambda: calibration, tmp_path / "out", "gguf", "cpu")
    (ours,) = (tmp_path / "out").glob("*.gguf")
    (batch,) = evaluator.calibration_batches(calibration)
    theirs = llama_cpp.quantized_gguf(model, "Q3_K_M", batch["input_ids"][:-1], tmp_path).path

    exported, kl = (
        llama_cpp.score(load_model(model), llama_cpp.read_back(file, model), evaluator.windows).kl
        for file in (ours, theirs)
    )
    assert row.kl_divergence == pytest.approx(exported, rel=2e-3)
    assert row.kl_divergence == pytest.approx(kl, rel=0.05)
    assert rows["imatrix"].kl_divergence == pytest.approx(kl, rel=0.15)
    assert rows["gguf"].kl_divergence < kl
    for one, other in zip(*(sorted(gguf.GGUFReader(file).tensors) for file in (ours, theirs)), strict=True):
        assert (one.name, one.tensor_type) == (other.name, other.tensor_type)
        assert np.mean(one.data == other.data) > 0.7


@pytest.mark.parametrize("name", ["IQ2_M", "IQ3_XXS"])
def test_we_beat_it_at_two_and_three_bits_with_a_file_of_its_size(case, name):
    run("llama-perplexity", "--version")
    session = Session("cpu")
    theirs, imitated, ours = (
        session.run(*tiny_trial(*case, method=method, type=name))
        for method in ("llama_quantize", "imatrix", "gguf")
    )
    assert theirs.status == "ok", theirs.error
    assert (ours.layer_types, ours.file_size_mb) == (theirs.layer_types, theirs.file_size_mb)
    assert imitated.kl_divergence == pytest.approx(theirs.kl_divergence, rel=0.25)
    assert ours.kl_divergence < 0.8 * theirs.kl_divergence


def test_without_the_program_the_trial_is_skipped_with_advice(case, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTSWEEP_LLAMA_CPP", str(tmp_path))
    row = Session("cpu").run(*tiny_trial(*case, method="llama_quantize", type="Q4_K_M"))
    assert row.status == "skipped" and "imatrix imitates it" in row.error
