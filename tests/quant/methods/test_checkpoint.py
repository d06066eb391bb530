"""Checkpoints from elsewhere, against transformers' and compressed-tensors' own reading of them."""

import contextlib
import json
import shutil

import gguf
import pytest
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from benchmarks.llama_cpp import read_back
from orchestrator.planning.inputs import Inputs
from quant import quantize, save_quantized
from quant.errors import InputError
from quant.runtime.evaluator import make_evaluator
from quant.runtime.session import Session
from quant.targets.gguf.description import describe
from quant.targets.gguf.writer import write_gguf
from tests.llama_cpp import export_unquantized, load_model, sample_text, tiny_gguf_model
from tests.tiny import tiny_model, tiny_trial

FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}


@pytest.fixture(scope="module")
def session():
    return Session("cpu")


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("texts") / "test.txt"
    path.write_text(sample_text())
    return path


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "llama"
    return tiny_gguf_model(folder, tie_word_embeddings=True, hidden_size=128, intermediate_size=256)


def planned(folder, text, path):
    trial, data, _ = tiny_trial(folder, text, method="checkpoint", path=str(path))
    return trial.model_copy(update={"inputs": Inputs().of(trial.method, trial.eval)}), data


def measured(session, folder, text, path):
    return session.run(*planned(folder, text, path))


@torch.no_grad()
def plain_kl(session, folder, text, model):
    trial, data, _ = tiny_trial(folder, text)
    windows = make_evaluator(trial, session.load(trial), data).windows
    p, q = (each(windows).logits[:, :-1].double().log_softmax(-1) for each in (load_model(folder), model))
    return (p.exp() * (p - q)).sum(-1).mean().item()


def as_gguf(model, folder, path, kind="Q4_0"):
    """Encodes with llama.cpp's own Python code."""

    def read(tensor):
        value = model.get_parameter(tensor.parameter).detach()
        if not tensor.quantized:
            return value
        value = (value.T if tensor.transposed else value).contiguous()
        return gguf.quants.quantize(value.numpy(), gguf.GGMLQuantizationType[kind])

    description = describe(model, folder, "F32")
    write_gguf(path, description, {t.parameter: kind for t in description.tensors if t.quantized}, kind, read)
    return path


@torch.no_grad()
def as_compressed(model, path, preset, cache=None, ignore=("lm_head",), **weights):
    """Rounds to the nearest level, and saves with compressed-tensors' own code."""
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=weights)
    config = QuantizationConfig(config_groups={"g": scheme}, ignore=list(ignore), kv_cache_scheme=cache)
    apply_quantization_config(model, config, show_progress=False)
    for module in model.modules():
        for name, value in (
            ("k_scale", 0.004),
            ("v_scale", 0.004),
            ("input_scale", 0.01),
            ("input_global_scale", 300),
        ):
            if hasattr(module, name):
                getattr(module, name).fill_(value)
        if hasattr(module, "weight_scale"):
            groups, outer = (
                module.weight.unflatten(1, (-1, scheme.weights.group_size or module.in_features)),
                None,
            )
            low, high = groups.amin(-1), groups.amax(-1)
            if scheme.weights.strategy == "tensor":
                low, high = low.min()[None], high.max()[None]
            if hasattr(module, "weight_global_scale"):
                outer = module.weight_global_scale.copy_(generate_gparam(low.min(), high.max()))
            scale, zero = calculate_qparams(low, high, scheme.weights, global_scale=outer)
            module.weight_scale.copy_(scale)
            module.weight_zero_point.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(path)
    compressor.update_config(path)
    return path


@torch.no_grad()
def folded(model, spread=0.5):
    """The same function, with scales moved between layers as AWQ and SmoothQuant move them."""
    torch.manual_seed(0)
    for block in model.model.layers:
        attention, mlp = block.self_attn, block.mlp
        pairs = {
            block.input_layernorm: [attention.q_proj, attention.k_proj, attention.v_proj],
            block.post_attention_layernorm: [mlp.gate_proj, mlp.up_proj],
            mlp.up_proj: [mlp.down_proj],
        }
        for before, readers in pairs.items():
            scale = (torch.randn(len(before.weight)) * spread).exp()
            before.weight.div_(scale if before.weight.ndim == 1 else scale[:, None])
            for reader in readers:
                reader.weight.mul_(scale)
    return model


@torch.no_grad()
def moved(model, by, only=""):
    torch.manual_seed(1)
    for name, parameter in model.named_parameters():
        if only in name:
            parameter.add_(torch.randn_like(parameter) * parameter.square().mean().sqrt() * by)
    return model


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3"])
def test_a_gguf_file_scores_as_independent_code_reads_it(session, tmp_path, text, architecture):
    folder = tiny_gguf_model(tmp_path / "model", architecture)
    path = as_gguf(load_model(folder), folder, tmp_path / "q.gguf")
    row = measured(session, folder, text, path)
    assert row.status == "ok", row.error
    assert row.kl_divergence == pytest.approx(
        plain_kl(session, folder, text, read_back(path, str(folder))), 1e-3
    )
    assert (row.file_size_mb, row.bits_per_weight, row.bits) == (path.stat().st_size / 1e6, 4.5, 4)
    assert (row.runs_on, row.kernel, row.time_ms) == (["llama.cpp"], "simulated", None)


def test_a_files_own_head_and_folded_norms_are_scored(session, tmp_path, llama, text):
    model = folded(load_model(llama))
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight * 1.2)
    model.config.tie_word_embeddings = False
    model.save_pretrained(shutil.copytree(llama, tmp_path / "untied"))
    path = as_gguf(model, llama, tmp_path / "q.gguf", "Q8_0")
    expected = plain_kl(session, llama, text, read_back(path, str(tmp_path / "untied")))
    assert measured(session, llama, text, path).kl_divergence == pytest.approx(expected, 1e-3)


@pytest.mark.parametrize(
    ("preset", "options"),
    [
        ("W4A16_ASYM", {}),
        ("W4A16", {"num_bits": 2, "group_size": 32}),
        ("W8A8", {}),
        ("FP8", {"cache": FP8_CACHE}),
        ("NVFP4", {}),
        ("MXFP4A16", {}),
    ],
)
def test_compressed_tensors_scores_as_transformers_runs_it(session, tmp_path, llama, text, preset, options):
    path = as_compressed(folded(load_model(llama)), tmp_path / "q", preset, **options)
    row = measured(session, llama, text, path)
    assert row.status == "ok", row.error
    dtype = torch.bfloat16 if "FP4" in preset else torch.float32  # transformers cannot run those in float32
    theirs = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype)
    tolerance = 0.1 if "FP4" in preset else 0.03
    assert row.kl_divergence == pytest.approx(plain_kl(session, llama, text, theirs), tolerance)
    assert row.file_size_mb == (path / "model.safetensors").stat().st_size / 1e6
    assert row.bits < row.bits_per_weight < row.bits + 1.1
    assert ("KV cache" in row.notes) == ("cache" in options)
    assert [runtime.split()[0] for runtime in row.runs_on[:2]] == ["vllm", "transformers"]
    assert ("SM100+" in row.runs_on[0]) == (preset == "NVFP4")
    assert row.original_size_mb == (llama / "model.safetensors").stat().st_size / 1e6


def test_groups_in_the_order_of_activations(session, tmp_path, llama, text):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

    plain = as_compressed(load_model(llama), tmp_path / "plain", "W4A16_ASYM", group_size=32)
    path, tensors = shutil.copytree(plain, tmp_path / "ordered"), load_file(plain / "model.safetensors")
    for name in [key.removesuffix("_packed") for key in tensors if key.endswith("_packed")]:
        shape = torch.Size(tensors[f"{name}_shape"])
        tensors[f"{name}_g_idx"] = (torch.arange(shape[1]) // 32).flip(0).int()
        tensors[f"{name}_scale"] = tensors[f"{name}_scale"].flip(1)
        zero = unpack_from_int32(tensors[f"{name}_zero_point"], 4, (shape[0], shape[1] // 32), packed_dim=0)
        tensors[f"{name}_zero_point"] = pack_to_int32(zero.flip(1), 4, packed_dim=0).contiguous()
    save_file(tensors, path / "model.safetensors")
    config = json.loads((path / "config.json").read_text())
    next(iter(config["quantization_config"]["config_groups"].values()))["weights"]["actorder"] = "group"
    (path / "config.json").write_text(json.dumps(config))
    rows = [measured(session, llama, text, each) for each in (plain, path)]
    assert rows[1].kl_divergence == pytest.approx(rows[0].kl_divergence, 1e-5), rows[1].error


def test_experts_are_read_tensor_by_tensor(session, tmp_path, text_file):
    folder = tiny_model(tmp_path / "moe", "mixtral")
    path, tensors = shutil.copytree(folder, tmp_path / "q"), load_file(folder / "model.safetensors")
    rounded = dict(tensors)
    for key in [key for key in tensors if ".experts." in key]:
        scale = tensors[f"{key}_scale"] = tensors[key].abs().amax(1, keepdim=True) / 20
        tensors[key] = (tensors[key] / scale).round().to(torch.int8)
        rounded[key] = tensors[key] * scale
    save_file(rounded, path / "model.safetensors")
    expected = plain_kl(session, folder, text_file, load_model(path))
    save_file(tensors, path / "model.safetensors")
    kls = []
    for preset in ("W8A16", "W8A8"):
        scheme = preset_name_to_scheme(preset, ["re:.*experts.*"]).model_dump(mode="json")
        scheme["weights"] |= {"strategy": "channel", "group_size": None}
        settings = {
            "quant_method": "compressed-tensors",
            "format": "int-quantized",
            "config_groups": {"g": scheme},
        }
        config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
        (path / "config.json").write_text(json.dumps(config))
        row = measured(session, folder, text_file, path)
        assert row.status == "ok", row.error
        kls.append(row.kl_divergence)
    assert kls[0] == pytest.approx(expected, 0.01) and kls[1] != kls[0]


@pytest.mark.parametrize("bits", [4, 8])
def test_gptq_is_not_taken_for_another_model(session, tmp_path, llama, text, bits):
    windows = torch.randint(0, 700, (2, 64), generator=torch.Generator().manual_seed(0))
    model = quantize(folded(load_model(llama)), "gptq", bits=bits, calibration=windows)
    save_quantized(model, tmp_path / "q", format="compressed-tensors")
    assert measured(session, llama, text, tmp_path / "q").error is None


@pytest.mark.parametrize(
    ("kind", "by", "only", "cause"),
    [
        ("Q4_0", 0.02, "", "no folded scale"),
        ("Q4_0", 10, "proj", "unrelated"),
        ("Q8_0", 0.05, "proj", "times as far"),
        ("W4A16", 0.01, "", "embed_tokens.weight is not quantized"),
    ],
)
def test_a_fine_tune_is_refused(session, tmp_path, llama, text, kind, by, only, cause):
    model = moved(load_model(llama), by, only)
    path = tmp_path / "q"
    as_gguf(model, llama, path, kind) if kind.startswith("Q") else as_compressed(model, path, kind)
    row = measured(session, llama, text, path)
    assert row.status == "failed" and "not made from this model" in row.error and cause in row.error


def test_a_merged_lora_is_refused_though_it_is_no_larger_than_the_rounding(session, tmp_path, text):
    llama = tiny_gguf_model(tmp_path / "wide", hidden_size=512, num_hidden_layers=1)
    model = load_model(llama).requires_grad_(False)
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "o_proj" in name:
            update = torch.randn(len(weight), 8) @ torch.randn(8, weight.shape[1])
            weight += update * 0.08 * weight.norm() / update.norm()
    assert "low rank" in measured(session, llama, text, as_gguf(model, llama, tmp_path / "q.gguf")).error


@pytest.mark.parametrize("gguf_file", [True, False])
@pytest.mark.parametrize("other", [{"num_hidden_layers": 3}, {"intermediate_size": 128}, {"rope_theta": 5e5}])
def test_other_shapes_and_settings_are_refused_before_any_trial(
    session, tmp_path, llama, text, gguf_file, other
):
    folder = tiny_gguf_model(tmp_path / "other", **{"hidden_size": 128, "intermediate_size": 256, **other})
    model, path = load_model(folder), tmp_path / "q"
    as_gguf(model, folder, path) if gguf_file else as_compressed(model, path, "W8A8")
    with pytest.raises(InputError, match="not made from this model"):
        session.check(*planned(llama, text, path))


@pytest.mark.parametrize(
    ("key", "value", "accepted"),
    [
        ("block_count", 1, False),
        ("block_count", None, False),
        ("attention.head_count_kv", 4, False),
        ("attention.head_count_kv", None, False),  # llama.cpp then takes the number of query heads
        ("attention.layer_norm_rms_epsilon", 0.01, False),
        ("attention.layer_norm_rms_epsilon", 0.0, False),
        ("feed_forward_length", 128, False),
        ("attention.key_length", None, True),
        ("rope.freq_base", None, True),
        ("vocab_size", None, True),
        ("context_length", 512, True),
    ],
)
def test_a_gguf_files_own_settings_must_be_the_models(session, tmp_path, llama, text, key, value, accepted):
    description = describe(model := load_model(llama), llama, "F32")
    entry = description.metadata.pop(f"llama.{key}")
    if value is not None:
        description.metadata[f"llama.{key}"] = gguf.GGUFValue(value, entry.type)
    path = export_unquantized(llama, tmp_path / "q.gguf", model, description)
    with contextlib.nullcontext() if accepted else pytest.raises(InputError, match=f"its llama.{key} is"):
        session.check(*planned(llama, text, path))


@pytest.mark.parametrize(("saved", "dtype"), [(torch.bfloat16, "float32"), (torch.float32, "bfloat16")])
def test_the_scales_of_an_fp8_cache_may_have_any_type(session, tmp_path, llama, text, saved, dtype):
    path = as_compressed(load_model(llama), tmp_path / "q", "W8A16", FP8_CACHE)
    expected = plain_kl(session, llama, text, load_model(path))
    tensors = {name: tensor.clone() for name, tensor in load_file(path / "model.safetensors").items()}
    scales = {
        name: part.to(saved) for name, part in tensors.items() if name.endswith((".k_scale", ".v_scale"))
    }
    save_file(tensors | scales, path / "model.safetensors", {"format": "pt"})
    trial, data = planned(llama, text, path)
    row = session.run(trial.model_copy(update={"dtype": dtype}), data)
    assert scales and row.status == "ok", row.error
    assert row.kl_divergence == pytest.approx(expected, 0.1)


def test_its_content_is_its_identity(session, tmp_path, llama, text):
    path = as_gguf(load_model(llama), llama, tmp_path / "q.gguf")
    trial, data = planned(llama, text, path)
    as_gguf(load_model(llama), llama, path, "Q8_0")
    assert planned(llama, text, path)[0].trial_id != trial.trial_id
    assert "not the one that was planned" in session.run(trial, data).error
    path.write_bytes(path.read_bytes()[:-5000])
    assert "damaged or incomplete" in measured(session, llama, text, path).error
    for wrong, message in ((text, "not a GGUF file"), (llama, "no `quantization_config`")):
        with pytest.raises(InputError, match=message):
            planned(llama, text, wrong)


@pytest.mark.parametrize("name", ["owner/repository", "owner/repository/q.gguf"])
def test_one_in_the_hubs_cache_is_pinned_to_its_commit(session, tmp_path, llama, text, monkeypatch, name):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--owner--repository", "a" * 40
    snapshot = as_compressed(load_model(llama), repository / "snapshots" / commit, "W8A8")
    local = as_gguf(load_model(llama), llama, snapshot / "q.gguf") if name.endswith(".gguf") else snapshot
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    trial, data = planned(llama, text, name)
    session.check(trial, data)
    row = session.run(trial, data)
    assert (trial.inputs, row.error) == ({"checkpoint": commit}, None)
    assert row.kl_divergence == measured(session, llama, text, local).kl_divergence
    with pytest.raises(InputError, match="did not serve it"):
        planned(llama, text, "owner/other")


def test_streaming_changes_no_score(session, tmp_path, text):
    folder = tiny_gguf_model(tmp_path / "model", dtype="bfloat16")
    path = as_compressed(folded(load_model(folder)), tmp_path / "q", "FP8", FP8_CACHE)
    whole, streamed = (
        measured(each, folder, text, path) for each in (session, Session("cpu", device_bytes=1))
    )
    assert streamed.streamed and streamed.kl_divergence == pytest.approx(whole.kl_divergence, 1e-3), (
        streamed.error
    )
