"""Exports for servers, against their rows and against compressed-tensors' own reading of them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from quant import load_quantized, quantize, save_quantized
from quant.errors import InputError
from quant.runtime.evaluator import make_evaluator
from quant.runtime.session import Session
from tests.served import checkpoint, export
from tests.tiny import tiny_trial

pytest.importorskip("compressed_tensors")

Causal = transformers.AutoModelForCausalLM
W4, W8 = {"method": "woq", "bits": 4}, {"method": "woq", "bits": 8}
FP8 = {"method": "fp8", "activations": "fp8"}
SCHEMES = {
    "w4a16": {"method": "gptq", "bits": 4, "group_size": 64, "symmetric": False, "served_scales": True},
    "w3a16": {**W4, "bits": 3, "group_size": 128, "served_scales": True},
    "awq": {"method": "awq", "bits": 4, "group_size": 32},
    "mixed": {"method": "woq", "target_bits": 5.5, "allowed_bits": "4+8"},
    "w8a8": {**W8, "activations": "int8"},
    "w8a8-static": {**W8, "activations": "int8", "static_activations": True, "smoothquant": 0.5},
    "w4a8-int8": {**W4, "group_size": 64, "activations": "int8"},
    "w4a8-fp8": {**W4, "group_size": 128, "activations": "fp8"},
    "fp8-weights": {"method": "fp8", "served_scales": True},
    "fp8": {**FP8, "rounding": "gptq", "smoothquant": 0.5},
    "fp8-static-kv": {**FP8, "static_activations": True, "kv_cache": "fp8"},
    "kv": {**W8, "kv_cache": "fp8"},
    "nvfp4": {"method": "nvfp4", "weighted": True, "rounding": "gptq", "tune": 2},
    "nvfp4-w4a4": {"method": "nvfp4", "activations": "fp4", "smoothquant": 0.5, "tune": 2},
    "mxfp4": {"method": "mxfp4", "weighted": True, "rounding": "gptq", "tune": 2},
    "mxfp4-w4a4": {"method": "mxfp4", "activations": "fp4"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("served") / "llama", attention_bias=True)


@pytest.fixture(scope="module")
def measured(folder, text_file, calibration_file):
    """Each scheme's trial and row."""
    session, protocol = Session("cpu"), {"window": 64, "max_tokens": 1024}
    cases = {
        name: tiny_trial(folder, text_file, calibration_file, eval=protocol, **settings)
        for name, settings in SCHEMES.items()
    }
    trial, data, _ = cases["kv"]
    windows = make_evaluator(trial, session.load(trial), data).windows
    return {name: (case, session.run(*case)) for name, case in cases.items()}, windows


@pytest.fixture(scope="module")
def loaded(folder, measured, tmp_path_factory):
    """The scores that a new process gives each export and the original, in bfloat16 and where it can in float32."""
    out, models = tmp_path_factory.mktemp("exports"), {("original", "bfloat16"): str(folder)}
    sizes = {}
    for name, (case, row) in measured[0].items():
        assert row.status == "ok", row.error
        sizes[name] = export(case, row, out / name)
        for dtype in ["bfloat16", *["float32"] * ("transformers" in row.runs_on)]:
            models[name, dtype] = str(out / name)
    job = {"original": str(folder), "windows": measured[1].tolist()}
    (out / "job.json").write_text(json.dumps(job | {"models": [[v, k[1]] for k, v in models.items()]}))
    script = Path(__file__).parents[3] / "plain_scores.py"
    done = subprocess.run([sys.executable, "-P", script, out / "job.json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return dict(zip(models, json.loads(done.stdout.splitlines()[-1]), strict=True)), sizes, out


@pytest.mark.parametrize("name", SCHEMES)
def test_an_export_scores_in_a_new_process_as_its_row_did(name, measured, loaded):
    row, (scores, sizes, _) = measured[0][name][1], loaded
    noise = scores["original", "bfloat16"]["kl_divergence"]
    assert row.runs_on[0].startswith("vllm (") and row.runs_on[1].startswith("transformers")
    assert row.file_size_mb == sizes[name]
    # bfloat16's own noise adds to the scheme's KL.
    assert scores[name, "bfloat16"]["kl_divergence"] == pytest.approx(
        row.kl_divergence + noise, rel=0.1, abs=noise
    )
    assert scores[name, "bfloat16"]["perplexity"] == pytest.approx(row.perplexity, rel=0.005)
    if exact := scores.get((name, "float32")):
        # compressed-tensors divides a token's int8 range by 127.5, where vLLM and we divide by 127.
        near = 0.1 if "activations" in SCHEMES[name] else 0.01 if "kv_cache" in SCHEMES[name] else 1e-3
        assert exact["kl_divergence"] == pytest.approx(row.kl_divergence, rel=near)


def test_an_export_holds_nothing_in_float32_but_global_scales(loaded):
    for path in loaded[2].glob("*/model.safetensors"):
        wide = [name for name, tensor in load_file(path).items() if tensor.dtype == torch.float32]
        assert all(name.endswith("global_scale") for name in wide), path
        assert json.loads(path.with_name("config.json").read_text())["dtype"] == "bfloat16"


def test_layers_that_vllm_fuses_share_their_width_and_their_global_and_static_scales(loaded):
    def distinct(scheme, part, names, of=lambda tensor: tensor.item()):
        tensors = load_file(loaded[2] / scheme / "model.safetensors")
        return [{of(tensors[f"model.layers.{n}.{name}_proj.{part}"]) for name in names} for n in (0, 1)]

    for names in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]):
        found = distinct("nvfp4-w4a4", "weight_global_scale", names)
        found += distinct("nvfp4-w4a4", "input_global_scale", names) + distinct(
            "w8a8-static", "input_scale", names
        )
        found += distinct("mixed", "weight_packed", names, lambda tensor: tensor.shape[1])
        assert {len(values) for values in found} == {1}
    groups = json.loads((loaded[2] / "mixed/config.json").read_text())["quantization_config"]["config_groups"]
    assert sorted(group["weights"]["num_bits"] for group in groups.values()) == [4, 8]


@pytest.mark.parametrize("name", ["awq", "w8a8-static", "fp8-static-kv", "nvfp4-w4a4"])
def test_an_export_is_the_same_from_the_cache_and_without_it(
    name, measured, loaded, tmp_path, monkeypatch, capsys
):
    export(*measured[0][name], tmp_path / "cached")
    assert "again" not in capsys.readouterr().err
    monkeypatch.setenv("QUANTSWEEP_CACHE", str(tmp_path / "cache"))
    export(*measured[0][name], tmp_path / "again")
    assert "again" in capsys.readouterr().err
    assert len({(tmp_path / each / "model.safetensors").read_bytes() for each in ("cached", "again")}) == 1


@pytest.mark.parametrize("name", ["awq", "fp8-static-kv", "nvfp4-w4a4", "mxfp4-w4a4"])
def test_a_packed_export_has_its_rows_perplexity(name, measured, tmp_path):
    (case, row), windows = measured[0][name], measured[1]
    export(case, row, tmp_path, "packed")
    with torch.no_grad():
        loss = load_quantized(tmp_path)(windows, labels=windows).loss
    assert loss.exp().item() == pytest.approx(row.perplexity, rel=2e-4)


def test_the_hf_format_refuses_what_weights_alone_do_not_reproduce(folder, measured, tmp_path):
    with pytest.raises(InputError, match="holds weights alone"):
        export(*measured[0]["kv"], tmp_path, "hf")
    with pytest.raises(InputError, match="holds weights alone"):
        save_quantized(quantize(Causal.from_pretrained(folder), **FP8), tmp_path, format="hf")


@pytest.mark.parametrize(
    "arch, names, settings",
    [
        (
            "mixtral",
            "block_sparse_moe w1 w3 w2",
            {**W4, "group_size": 64, "symmetric": False, "served_scales": True},
        ),
        (
            "mixtral",
            "block_sparse_moe w1 w3 w2",
            {"method": "woq", "target_bits": 6.5, "allowed_bits": "4+8"},
        ),
        ("mixtral", "block_sparse_moe w1 w3 w2", {**W8, "activations": "int8"}),
        ("qwen3_moe", "mlp gate_proj up_proj down_proj", FP8),
        ("qwen3_moe", "mlp gate_proj up_proj down_proj", {"method": "nvfp4", "activations": "fp4"}),
        ("qwen3_moe", "mlp gate_proj up_proj down_proj", {"method": "mxfp4"}),
    ],
)
def test_each_expert_is_read_back_by_the_librarys_decompressor(arch, names, settings, tmp_path):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.utils import match_name

    sizes = dict(
        hidden_size=128, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4, vocab_size=99
    )
    own = {"num_local_experts": 3} if arch == "mixtral" else {"num_experts": 3, "moe_intermediate_size": 64}
    config = transformers.AutoConfig.for_model(
        arch, num_key_value_heads=2, num_experts_per_tok=2, **sizes, **own
    )
    torch.manual_seed(0)
    original = Causal.from_config(config, dtype=torch.bfloat16)
    model = quantize(original, calibration=torch.randint(99, (4, 32)), **settings)
    save_quantized(model, tmp_path, format="compressed-tensors")
    tensors, (block, *projections) = load_file(tmp_path / "model.safetensors"), names.split()
    saved = QuantizationConfig(**json.loads((tmp_path / "config.json").read_text())["quantization_config"])
    schemes = {target: scheme for scheme in saved.config_groups.values() for target in scheme.targets}

    def decompressed(name):
        scheme = next(one for target, one in schemes.items() if match_name(name, target))
        parts = {key.rpartition(".")[2]: part for key, part in tensors.items() if key.startswith(f"{name}.")}
        assert ("input_global_scale" in parts) == (settings.get("activations") == "fp4")
        return BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)["weight"]

    for number, layer in enumerate(model.model.layers):
        assert f"model.layers.{number}.{block}.gate" in saved.ignore
        for expert in range(3):
            gate, up, down = (
                decompressed(f"model.layers.{number}.{block}.experts.{expert}.{n}") for n in projections
            )
            assert torch.equal(torch.cat([gate, up]), layer.mlp.experts.gate_up_proj[expert].tensor())
            assert torch.equal(down, layer.mlp.experts.down_proj[expert].tensor())
