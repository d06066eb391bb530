"""Rotated trials, from the row to the export."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from quant import load_quantized, quantize
from quant.runtime.evaluator import make_evaluator
from quant.runtime.session import Session
from tests.architectures import random_model
from tests.served import checkpoint, export
from tests.tiny import tiny_model, tiny_trial

Causal = transformers.AutoModelForCausalLM
WINDOWS = torch.randint(256, (18, 64), generator=torch.Generator().manual_seed(0))
W4, W8A8 = {"bits": 4, "group_size": 32}, {"bits": 8, "activations": "int8"}
AWQ = {"method": "awq", "rounding": "gptq", "rotate": True, "tune": 2, **W4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("rotated") / "llama", attention_bias=True)


@torch.no_grad()
def drift(model, **settings):
    expected = model(WINDOWS[:2]).logits
    found = quantize(model, calibration=WINDOWS[2:], **settings)(WINDOWS[:2]).logits
    return ((found - expected).norm() / expected.norm()).item()


@torch.no_grad()
def test_a_rotation_spreads_an_outlier_of_the_stream():
    model = random_model("llama", hidden_size=128)
    model.model.embed_tokens.weight[:, 7] = 5.0
    for layer in model.model.layers:
        for reader in (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.mlp.gate_proj):
            reader.weight[:, 7] = 0
    assert drift(model, rotate=True, **W8A8) < 0.7 * drift(model, **W8A8)


@pytest.mark.parametrize(
    "settings, plain, most",
    [
        ({**W4, "method": "gptq"}, W4, 0.95),
        ({**W4, "rounding": "gptq", "sequential": True}, W4, 0.95),
        ({**W4, "method": "awq"}, W4, 1.0),
        ({"target_bits": 5.5, "group_size": 32, "rounding": "gptq"}, W4, 0.7),
        ({**W8A8, "smoothquant": 0.5, "static_activations": True, "kv_cache": "fp8"}, W4, 0.5),
    ],
    ids=["gptq", "sequential", "awq", "target_bits", "smoothquant"],
)
def test_later_steps_gain_on_the_rotated_model(folder, settings, plain, most):
    model = Causal.from_pretrained(folder, dtype="float32")
    assert drift(model, rotate=True, **settings) < most * drift(model, rotate=True, **plain)


@torch.no_grad()
def test_smoothquant_takes_its_scales_from_the_rotated_inputs(folder):
    model = Causal.from_pretrained(folder, dtype="float32")
    smoothed = quantize(model, calibration=WINDOWS, rotate=True, smoothquant=1.0, **W8A8)
    norm, seen = smoothed.model.layers[0].input_layernorm, []
    norm.register_forward_hook(lambda _, x, y: seen.append(y.abs().amax(dim=(0, 1))))
    smoothed(WINDOWS)
    assert seen[0].max() / seen[0].min() == pytest.approx(1, abs=1e-3)


def test_experts_are_rounded_under_their_rotated_statistics():
    model = random_model("qwen3_moe")
    assert drift(model, method="gptq", bits=4, rotate=True) < drift(model, bits=4, rotate=True)


@pytest.fixture(scope="module")
def measured(folder, text_file, calibration_file):
    """A trial, its row, and the KL of any model on its windows by a plain loop."""
    case, session = tiny_trial(folder, text_file, calibration_file, **AWQ), Session("cpu")
    windows = make_evaluator(case[0], session.load(case[0]), case[1]).windows

    @torch.no_grad()
    def kl(model):
        log_p, log_q = (
            each(windows).logits[:, :-1].double().log_softmax(dim=-1)
            for each in (Causal.from_pretrained(folder, dtype="float32"), model)
        )
        return (log_p.exp() * (log_p - log_q)).sum(dim=-1).mean().item()

    row = session.run(*case)
    assert row.status == "ok", row.error
    return case, row, kl


@pytest.mark.parametrize("format", ["compressed-tensors", "hf", "packed"])
def test_an_export_holds_what_was_scored(format, measured, tmp_path, monkeypatch, capsys):
    case, row, kl = measured
    if format == "compressed-tensors":
        pytest.importorskip("compressed_tensors")
    size = export(case, row, cached := tmp_path / "cached", format)
    assert "again" not in capsys.readouterr().err
    assert json.loads((cached / "config.json").read_text())["tie_word_embeddings"] is False
    model = load_quantized(cached) if format == "packed" else Causal.from_pretrained(cached, dtype="float32")
    assert kl(model) == pytest.approx(row.kl_divergence, rel=2e-3)
    assert format != "compressed-tensors" or size == row.file_size_mb
    monkeypatch.setenv("QUANTSWEEP_CACHE", str(tmp_path / "cache"))
    export(case, row, again := tmp_path / "again", format)
    assert "again" in capsys.readouterr().err
    assert len({path.read_bytes() for each in (cached, again) for path in each.glob("*.safetensors")}) == 1


def test_a_row_counts_the_untied_head_and_is_the_same_when_streamed(folder, text_file):
    settings = {"method": "woq", "served_scales": True, **W4}
    plain, case = (tiny_trial(folder, text_file, rotate=rotate, **settings) for rotate in (False, True))
    assert case[0].params_label == "fixed_g32_served_rot"
    before, after = (Session("cpu").run(*each) for each in (plain, case))
    assert after.file_size_mb - before.file_size_mb == pytest.approx(2 * 256 * 128 / 1e6, rel=0.01)
    assert after.model_size_mb - before.model_size_mb == pytest.approx(4 * 256 * 128 / 1e6, rel=0.01)
    streamed = Session("cpu", device_bytes=1e6).run(*case)
    assert streamed.streamed and streamed.kl_divergence == pytest.approx(after.kl_divergence, rel=1e-3)


def test_a_head_for_drafts_keeps_the_stream_as_it_is(tmp_path):
    tensors = load_file(path := tiny_model(tmp_path) / "model.safetensors")
    tensors = {name: part.clone() for name, part in tensors.items()} | {"mtp.fc.weight": torch.ones(64, 128)}
    save_file(tensors, path, {"format": "pt"})
    model = Causal.from_pretrained(tmp_path)
    assert torch.equal(quantize(model, bits=8, rotate=True).lm_head.weight, model.lm_head.weight)
