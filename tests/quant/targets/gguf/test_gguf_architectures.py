"""Real llama.cpp computes what transformers does, and variants that it cannot compute are refused."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from quant.errors import InputError
from quant.targets.gguf.description import check_exportable, describe
from tests.llama_cpp import ARCHITECTURES, export_unquantized, load_model, perplexities, tiny_gguf_model

# A float32 file should be well within the 1% that is promised, and a fault should be outside it.
CLOSE, FAR = 0.002, 0.01
ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 64}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.5, 2, 2, 3, 3],
    "long_factor": [2.0, 4, 5, 6, 7, 8],
}
PHI3_LONG = {"rope_parameters": LONGROPE | {"partial_rotary_factor": 0.75}, ORIGINAL: 256}


def skeleton(folder):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        *((architecture, {}) for architecture in ARCHITECTURES),
        ("llama", dict(attention_bias=True, mlp_bias=True, head_dim=32, tie_word_embeddings=True)),
        ("llama", dict(rope_parameters={"rope_theta": 50.0}, rms_norm_eps=0.1)),
        ("qwen2", dict(tie_word_embeddings=True)),
        ("qwen3", dict(tie_word_embeddings=True)),
        ("phi3", dict(tie_word_embeddings=True, tokenizer="dbrx")),
        ("gpt2", dict(tie_word_embeddings=False, layer_norm_epsilon=0.1)),
    ],
)
def test_llama_cpp_gives_the_same_perplexity(tmp_path, architecture, config):
    folder = tiny_gguf_model(tmp_path, architecture, **config)
    description = describe(skeleton(folder), folder)
    path = export_unquantized(folder, tmp_path / "model.gguf", description=description)
    assert path.stat().st_size == description.size({})
    assert perplexities(path, folder).gap < CLOSE


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_swapped_queries_and_keys_are_noticed(tmp_path, architecture):
    heads = {} if architecture == "gpt2" else {"num_key_value_heads": 4}
    folder = tiny_gguf_model(tmp_path, architecture, **heads)
    swapped = load_model(folder)
    for name, parameter in swapped.named_parameters():
        if "q_proj" in name:
            keys = swapped.get_parameter(name.replace("q_proj", "k_proj"))
            parameter.data, keys.data = keys.data, parameter.data
        elif "qkv_proj" in name or "c_attn" in name:
            outputs = -1 if "c_attn" in name else 0
            queries, keys, values = parameter.data.chunk(3, outputs)
            parameter.data = torch.cat([keys, queries, values], outputs)
    assert perplexities(export_unquantized(folder, tmp_path / "model.gguf", swapped), folder).gap > FAR


@pytest.mark.parametrize("role", ["attn_q", "attn_k"])
def test_a_missing_permutation_is_noticed(tmp_path, role):
    folder = tiny_gguf_model(tmp_path, "llama")
    right = describe(skeleton(folder), folder)
    tensors = [dataclasses.replace(t, rows=None) if role in t.name else t for t in right.tensors]
    wrong = dataclasses.replace(right, tensors=tuple(tensors))
    path = export_unquantized(folder, tmp_path / "model.gguf", description=wrong)
    assert perplexities(path, folder).gap > FAR


@pytest.mark.parametrize(
    ("architecture", "config", "window", "setting"),
    [
        ("llama", dict(rope_parameters={"rope_type": "linear", "factor": 4.0}), 128, "scaling.factor"),
        ("llama", dict(rope_parameters=LLAMA3), 128, "rope_freqs"),
        ("qwen2", dict(rope_parameters=YARN), 128, "scaling.type"),
        ("qwen3", dict(rope_parameters=YARN | {"attention_factor": 1.6}), 128, "attn_factor"),
        ("mistral", dict(rope_parameters=YARN | {"mscale": 12.0, "mscale_all_dim": 1.0}), 128, "attn_factor"),
        ("phi", dict(rope_parameters=YARN | {"partial_rotary_factor": 0.5}), 128, "dimension_count"),
        ("phi3", PHI3_LONG, 128, "rope_factors"),
        ("phi3", PHI3_LONG, 512, "attn_factor"),
    ],
)
def test_rope_settings_are_followed_and_matter(tmp_path, architecture, config, window, setting):
    folder = tiny_gguf_model(tmp_path, architecture, **json.loads(json.dumps(config)))
    model = load_model(folder)
    right = describe(model, folder)
    wrong = dataclasses.replace(
        right,
        metadata={key: value for key, value in right.metadata.items() if setting not in key},
        constants={key: value for key, value in right.constants.items() if setting not in key},
    )
    gaps = []
    for description in (right, wrong):
        path = export_unquantized(folder, tmp_path / "model.gguf", model, description)
        assert path.stat().st_size == description.size({})
        gaps.append(perplexities(path, folder, model, window=window, windows=1024 // window).gap)
    assert gaps[0] < CLOSE
    assert gaps[1] > FAR


@pytest.mark.parametrize(
    ("architecture", "config"),
    [("mistral", {}), ("phi3", {}), ("qwen2", dict(use_sliding_window=True, max_window_layers=1))],
)
def test_the_context_ends_where_a_sliding_window_would_start(tmp_path, architecture, config):
    folder = tiny_gguf_model(tmp_path, architecture, sliding_window=128, **config)
    description = describe(skeleton(folder), folder)
    declared = description.metadata[f"{description.layout.architecture}.context_length"].value
    assert description.context_length == declared == 128
    assert any("sliding window" in sentence for sentence in description.differences)
    path = export_unquantized(folder, tmp_path / "model.gguf")
    assert perplexities(path, folder, window=128).gap < CLOSE


def test_an_unused_sliding_window_leaves_the_context_whole(tmp_path):
    folder = tiny_gguf_model(tmp_path, "qwen2", sliding_window=128, use_sliding_window=True)
    assert describe(skeleton(folder), folder).context_length == 1024


@pytest.mark.parametrize(
    ("architecture", "config", "cause"),
    [
        ("llama", dict(model_type="gemma"), "architecture is 'gemma'"),
        ("llama", dict(hidden_act="gelu"), "activation is 'gelu'"),
        ("llama", dict(rope_scaling={"type": "dynamic", "factor": 2.0}), "RoPE type is 'dynamic'"),
        ("llama", dict(partial_rotary_factor=0.5), "partial_rotary_factor"),
        ("llama", dict(vocab_size=640), "embedding has 640 rows"),
        ("qwen2", dict(rope_parameters=LLAMA3), "RoPE type is 'llama3'"),
        ("qwen2", dict(rope_parameters=YARN | {"beta_fast": 16.0}), "beta_fast"),
        ("qwen2", dict(rope_parameters=YARN | {"truncate": False}), "truncate"),
        ("qwen2", dict(head_dim=32), "head_dim"),
        ("qwen3", dict(attention_bias=True), "attention_bias"),
        ("phi", dict(qk_layernorm=True), "qk_layernorm"),
        ("phi", dict(tie_word_embeddings=True), "tie_word_embeddings"),
        ("gpt2", dict(activation_function="gelu"), "activation is 'gelu'"),
        ("gpt2", dict(scale_attn_weights=False), "scale_attn_weights"),
        ("gpt2", dict(scale_attn_by_inverse_layer_idx=True), "scale_attn_by_inverse_layer_idx"),
        ("gpt2", dict(add_cross_attention=True), "add_cross_attention"),
    ],
)
def test_variants_that_llama_cpp_lacks_are_refused(tmp_path, architecture, config, cause):
    folder = tiny_gguf_model(tmp_path, architecture)
    check_exportable(folder)
    saved = folder / "config.json"
    saved.write_text(json.dumps(json.loads(saved.read_text()) | config))
    with pytest.raises(InputError, match=cause):
        check_exportable(folder)
    model = skeleton(folder)
    with pytest.raises(InputError, match=cause):
        describe(model, folder)


def test_a_model_with_other_parameters_is_refused(tmp_path):
    folder = tiny_gguf_model(tmp_path, "llama")
    model = skeleton(folder)
    mlp = model.model.layers[0].mlp
    mlp.adapter = torch.nn.Linear(4, 4)
    with pytest.raises(InputError, match=r"no place for its parameter .*adapter"):
        describe(model, folder)
    del mlp.adapter, mlp.up_proj.weight
    mlp.up_proj.register_buffer("codes", torch.zeros(4))
    with pytest.raises(InputError, match="up_proj has no weight"):
        describe(model, folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
@pytest.mark.parametrize("content", ["{", "[]", '{"model_type": "llama", "rope_scaling": 2}'])
def test_a_damaged_file_is_named(tmp_path, name, content):
    folder = tiny_gguf_model(tmp_path, "llama")
    (folder / name).write_text(content)
    with pytest.raises(InputError, match=name):
        check_exportable(folder)


def test_planning_needs_no_weights_and_no_heavy_import(tmp_path):
    folder = tiny_gguf_model(tmp_path, "mistral")
    (folder / "model.safetensors").unlink()
    script = """
import pathlib, sys
from quant.config.gguf_types import MIX_NAMES
from quant.targets.gguf.mixes import fall_back
assert not {"gguf", "numpy"} & set(sys.modules)
from quant.targets.gguf.description import check_exportable
check_exportable(pathlib.Path(sys.argv[1]))
assert not {"torch", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, folder], check=True, cwd=Path(__file__).parents[4])
