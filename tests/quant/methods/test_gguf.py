"""The method from a sweep's row to a file, which independent code and real llama.cpp read."""

import dataclasses
import shutil

import gguf
import numpy as np
import pytest
import torch

from benchmarks.llama_cpp import read_back, score
from quant import quantize, save_quantized
from quant.config import LayerSelection, MethodConfig
from quant.config.gguf_types import BLOCK_TYPES, GRID_TYPES
from quant.errors import InputError
from quant.export import trial as export
from quant.runtime.evaluator import make_evaluator
from quant.runtime.session import Session
from tests.families import tiny_family
from tests.gguf_trials import shipped
from tests.llama_cpp import ARCHITECTURES, load_model, perplexities, sample_text, tiny_gguf_model
from tests.tiny import tiny_trial

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    words = sample_text().split(" ")
    (folder / "test.txt").write_text(" ".join(words[:1500]))
    (folder / "other.txt").write_text(" ".join(reversed(words[1500:6000])))
    return folder / "test.txt", folder / "other.txt"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny_gguf_model(
        tmp_path_factory.mktemp("models") / "wide", "llama", tie_word_embeddings=True, **WIDE
    )


@pytest.fixture(scope="module")
def session():
    return Session("cpu")


def exported(session, folder, texts, out, **settings):
    trial, data, calibration = tiny_trial(folder, *texts, method="gguf", **settings)
    row = session.run(trial, data, calibration)
    assert row.status == "ok", row.error
    assert (
        export.export_trial(trial, dataclasses.asdict(row), None, lambda: calibration, out, "gguf", "cpu")
        is None
    )
    (file,) = out.glob("*.gguf")
    assert row.file_size_mb == file.stat().st_size / 1e6
    windows = make_evaluator(trial, session.load(trial), data).windows
    found = score(load_model(folder), read_back(file, str(folder)), windows)
    assert found.kl == pytest.approx(row.kl_divergence, rel=2e-3, abs=1e-7)
    assert found.perplexity == pytest.approx(row.perplexity, rel=1e-4)
    return row, file


def types_in(file):
    return {
        tensor.name: tensor.tensor_type.name
        for tensor in gguf.GGUFReader(file).tensors
        if len(tensor.shape) == 2
    }


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_a_file_of_each_type_has_the_rows_kl_and_size_and_runs_in_llama_cpp(
    session, wide, texts, tmp_path, name
):
    mix = "IQ2_M" if name == "IQ2_S" else name  # the mix IQ2_S is made of IQ2_XS
    row, file = exported(session, wide, texts, tmp_path / "out", type=mix, pure=True)
    assert set(types_in(file).values()) == set(row.layer_types) == {name}
    assert (row.kernel, row.time_ms, row.bits) == ("simulated", None, int(name.removeprefix("I")[1]))
    assert row.quantized_fraction > 0.99
    assert abs(perplexities(file, wide, read_back(file, str(wide)), windows=4).gap) < 0.01


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_llama_cpp_runs_each_architecture_as_we_scored_it(session, texts, tmp_path, architecture):
    folder = tiny_gguf_model(tmp_path / "model", architecture)
    row, file = exported(session, folder, texts, tmp_path / "out", type="q4_k_m")
    assert "fell back as in llama.cpp" in row.notes and "from Q4_K to Q5_0" in row.notes
    assert types_in(file)["token_embd.weight"] in ("Q5_0", "Q8_0")
    assert abs(perplexities(file, folder, read_back(file, str(folder))).gap) < 0.01


def test_a_width_that_no_block_divides_and_skipped_layers_stay_in_floating_point(session, texts, tmp_path):
    folder = tiny_gguf_model(tmp_path / "model", "llama", intermediate_size=72)
    _, file = exported(
        session, folder, texts, tmp_path / "out", type="Q4_0", layers=LayerSelection(skip=("*q_proj",))
    )
    assert [types_in(file)[f"blk.1.{name}.weight"] for name in ("ffn_down", "attn_q", "attn_k")] == [
        "F16",
        "F32",
        "Q4_0",
    ]


def test_a_budget_is_filled_and_beats_the_mix_of_its_size(session, texts, tmp_path):
    folder = tiny_gguf_model(tmp_path / "model", "llama", **WIDE | {"num_hidden_layers": 2})
    mix, _ = exported(session, folder, texts, tmp_path / "mix", type="Q3_K_M")
    row, file = exported(session, folder, texts, tmp_path / "out", target_mb=mix.file_size_mb)
    assert 0.98 * mix.file_size_mb < row.file_size_mb <= mix.file_size_mb
    assert len(set(types_in(file).values())) > 2
    assert row.kl_divergence < mix.kl_divergence


def test_only_a_low_budget_takes_the_types_with_vectors_and_it_beats_their_mix(
    session, wide, texts, tmp_path
):
    mix = session.run(*tiny_trial(wide, *texts, method="gguf", type="IQ2_M"))
    row, _ = exported(session, wide, texts, tmp_path / "out", target_mb=mix.file_size_mb)
    assert row.file_size_mb <= mix.file_size_mb and row.kl_divergence < mix.kl_divergence
    assert set(row.layer_types) & set(GRID_TYPES)
    four_bits = session.run(*tiny_trial(wide, *texts, method="gguf", type="IQ4_XS", pure=True)).file_size_mb
    ample = session.run(*tiny_trial(wide, *texts, method="gguf", target_mb=0.96 * four_bits))
    assert ample.status == "ok" and not set(ample.layer_types) & set(GRID_TYPES)


def test_types_with_vectors_are_tuned_and_come_back_from_the_cache_and_as_a_checkpoint(
    session, wide, texts, tmp_path, monkeypatch
):
    monkeypatch.setenv("QUANTSWEEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(export, "quantize_trial", None)
    row, file = exported(session, wide, texts, tmp_path / "out", type="IQ2_XXS", tune=8, fold_scales=True)
    assert "Tuning took" in row.notes and "discarded" not in row.notes
    foreign = session.run(*tiny_trial(wide, *texts, method="checkpoint", path=str(file)))
    assert foreign.kl_divergence == pytest.approx(row.kl_divergence, rel=2e-3)


def test_a_file_that_is_made_in_sequence_is_better_and_is_made_again_to_the_byte(
    session, wide, texts, tmp_path, monkeypatch
):
    monkeypatch.setenv("QUANTSWEEP_WEIGHTS_GB", "0")
    plain = session.run(*tiny_trial(wide, *texts, method="gguf", type="Q3_K_S", fold_scales=True))
    steps = {"fold_scales": True, "sequential": True, "guided": True, "reallocate": True, "tune": 4}
    row, file = exported(session, wide, texts, tmp_path / "out", target_mb=plain.file_size_mb, **steps)
    assert row.file_size_mb <= plain.file_size_mb and row.kl_divergence < plain.kl_divergence
    foreign = session.run(*tiny_trial(wide, *texts, method="checkpoint", path=str(file)))
    assert foreign.kl_divergence == pytest.approx(row.kl_divergence, rel=2e-3)


def test_a_budget_that_cannot_be_met_names_the_smallest_that_can(session, wide, texts):
    refused = session.run(*tiny_trial(wide, *texts, method="gguf", target_mb=0.01))
    smallest = float(refused.error.split()[-2])
    assert refused.status == "skipped"
    assert set(session.run(*tiny_trial(wide, *texts, method="gguf", target_mb=smallest)).layer_types) == {
        "IQ1_S"
    }
    assert (
        session.run(*tiny_trial(wide, *texts, method="gguf", target_mb=smallest - 0.001)).status == "skipped"
    )


def test_an_export_takes_the_tuned_weights_from_the_cache_and_survives_its_loss(
    session, wide, texts, tmp_path, monkeypatch
):
    monkeypatch.setenv("QUANTSWEEP_CACHE", str(tmp_path / "cache"))
    with monkeypatch.context() as patch:
        patch.setattr(export, "quantize_trial", None)
        row, file = exported(session, wide, texts, tmp_path / "cached", type="Q3_K_S", tune=8)
    (kept,) = (tmp_path / "cache/weights").glob("[!r]*")
    kept.write_bytes(kept.read_bytes()[:-9] + b"123456789")
    trial, _, calibration = tiny_trial(wide, *texts, method="gguf", type="Q3_K_S", tune=8)
    export.export_trial(
        trial, dataclasses.asdict(row), None, lambda: calibration, tmp_path / "again", "gguf", "cpu"
    )
    assert (tmp_path / "again" / file.name).read_bytes() == file.read_bytes()


def test_it_works_from_python(wide, tmp_path):
    model = load_model(wide)
    small = quantize(model, "gguf", type="Q5_K_M", calibration=torch.randint(200, (4, 32)))
    save_quantized(small, tmp_path / "out", format="gguf")
    restored = read_back(next((tmp_path / "out").glob("*.gguf")), str(wide))
    assert torch.equal(restored.lm_head.weight, small.get_input_embeddings().weight)
    with pytest.raises(InputError, match="only what the method gguf makes"):
        save_quantized(quantize(model, "woq", bits=4), tmp_path / "other", format="gguf")


def test_a_model_that_llama_cpp_cannot_take_is_skipped_with_the_cause(
    session, text_file, calibration_file, tmp_path
):
    row = session.run(
        *tiny_trial(tiny_family(tmp_path, "OLMo 2"), text_file, calibration_file, method="gguf", type="Q4_0")
    )
    assert row.status == "skipped" and "'olmo2'" in row.error and "--gguf-template" in row.error


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "needs either a type"),
        ({"type": "Q4_0", "target_mb": 9}, "needs either a type"),
        ({"type": "Q4_K_X"}, "not a GGUF type"),
        ({"type": "Q4_0", "bits": 4}, "takes no bits"),
        ({"target_mb": 9, "pure": True}, "pure goes with a type"),
    ],
)
def test_bad_settings_name_their_cause(settings, cause):
    with pytest.raises(ValueError, match=cause):
        MethodConfig(method="gguf", **settings)


def test_folded_scales_even_out_huge_inputs_so_that_llama_cpp_rounds_them_well(
    session, wide, texts, tmp_path
):
    model = load_model(wide)
    block = model.model.layers[0]
    with torch.no_grad():  # the same function, with a few inputs 200 times the others
        block.post_attention_layernorm.weight[::32] *= 200
        for layer in (block.mlp.gate_proj, block.mlp.up_proj):
            layer.weight[:, ::32] /= 200
    folder = shutil.copytree(wide, tmp_path / "uneven")
    model.save_pretrained(folder)
    row, file = exported(session, folder, texts, tmp_path / "out", type="Q4_K_M", fold_scales=True)
    (norm,) = (each.data for each in gguf.GGUFReader(file).tensors if each.name == "blk.0.ffn_norm.weight")
    assert norm.max() < 10 * np.median(norm) and "LoRA" in row.notes
    theirs, ours = perplexities(file, folder, read_back(file, str(folder)))
    assert theirs == pytest.approx(ours, rel=0.01)


def test_a_mixture_of_experts_in_a_type_with_vectors_runs_in_llama_cpp_as_we_scored_it(texts, tmp_path):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 1}
    folder = tiny_family(tmp_path / "model", "Qwen3-MoE", **sizes)
    ours, plain = (
        shipped(folder, texts, tmp_path / method, method, type="IQ2_XS") for method in ("gguf", "imatrix")
    )
    assert ours.types["blk.0.ffn_up_exps.weight"] == "IQ2_XS"
    assert ours.row.kl_divergence < plain.row.kl_divergence
    assert ours.kl() < 0.05 * ours.row.kl_divergence
