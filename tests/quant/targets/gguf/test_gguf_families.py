"""Today's families: real llama.cpp predicts what we scored, and our files are those of its converter."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch

from quant.errors import InputError
from quant.runtime.session import Session
from quant.targets.gguf.description import check_exportable, describe
from quant.targets.gguf.listing import value_of
from quant.targets.gguf.reader import read_gguf
from tests.families import BUILT_IN, FULL, LINEAR, SLIDING, loaded, tiny_family
from tests.gguf_trials import LIMIT, shipped
from tests.llama_cpp import export_unquantized, llama_cpp_kl, run_on_text
from tests.orchestrator.command import quantsweep
from tests.tiny import tiny_trial

NEW = BUILT_IN[:-3]
MOST_UNUSUAL = ("Qwen3-Next", "Qwen3.5 with experts", "Gemma 4", "GPT-OSS")
WITH_EXPERTS = [
    "Qwen3-MoE",
    "Qwen3-Next",
    "Qwen3.5 with experts",
    "Gemma 4 with experts",
    "Mixtral",
    "GPT-OSS",
]
# llama.cpp reads none of these for the architectures in which we leave them out.
IGNORED = ("rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow", "phi3.attention.sliding_window")


def limit(family):
    """llama.cpp rounds the range of GPT-OSS's YaRN, in the converter's file too."""
    return 2 * LIMIT if family == "GPT-OSS" else LIMIT


def slow_unless(families, quick):
    return [each if each in quick else pytest.param(each, marks=pytest.mark.slow) for each in families]


@pytest.mark.parametrize("family", BUILT_IN)
def test_llama_cpp_predicts_what_transformers_does(folder_of, tmp_path, family):
    model = loaded(folder := folder_of(family))
    check_exportable(folder)
    description = describe(model, folder)
    path = export_unquantized(folder, tmp_path / "model.gguf", model, description)
    assert path.stat().st_size == description.size({})
    assert llama_cpp_kl(path, model) < limit(family)
    has_towers = "vision_config" in json.loads((folder / "config.json").read_text())
    assert any("--mmproj" in sentence for sentence in description.differences) == has_towers


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (
            "GPT-OSS",
            dict(
                rope_parameters={
                    "rope_type": "yarn",
                    "factor": 32.0,
                    "original_max_position_embeddings": 4096,
                }
            ),
        ),
        ("Gemma 3", dict(num_hidden_layers=2, layer_types=[SLIDING, FULL], tie_word_embeddings=False)),
        ("Gemma 3", dict(num_hidden_layers=62, query_pre_attn_scalar=16, intermediate_size=32)),
        ("Gemma 4", dict(final_logit_softcapping=None)),
        ("Qwen3.5", dict(num_hidden_layers=2, layer_types=[LINEAR, FULL], linear_num_value_heads=6)),
        ("Granite 3", dict(attention_bias=True, mlp_bias=True)),
    ],
)
def test_variants_that_llama_cpp_has_are_exact(tmp_path, family, changes):
    model = loaded(folder := tiny_family(tmp_path / "model", family, **changes))
    assert (
        llama_cpp_kl(export_unquantized(folder, tmp_path / "model.gguf", model), model, windows=1)
        < LIMIT / 20
    )


@pytest.mark.parametrize("family", BUILT_IN)
def test_the_file_has_the_converters_settings_and_tensors(folder_of, converters, tmp_path, family):
    model = loaded(folder := folder_of(family))
    files = export_unquantized(folder, tmp_path / "model.gguf", model), converters[family]
    ours, theirs = map(gguf.GGUFReader, files)
    name = theirs.fields["general.architecture"].contents()
    assert ours.fields["general.architecture"].contents() == name
    for key, field in theirs.fields.items():
        if key.startswith(f"{name}.") and not key.endswith(IGNORED):
            mine, wanted = ours.fields[key].contents(), field.contents()
            if (family, key) == ("Ministral 8B", "llama.context_length"):
                wanted = 256  # the converter goes past the window that llama.cpp does not apply
            assert mine == wanted if isinstance(wanted, str) else np.allclose(mine, wanted, 1e-6, 0), key

    mine = {t.name: gguf.quants.dequantize(t.data, t.tensor_type) for t in ours.tensors}
    joined = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
    for tensor in theirs.tensors:  # newer converters join two pairs, which build 9222 needs apart
        role = tensor.name.split(".")[-2]
        value = np.concatenate(
            [mine.pop(tensor.name.replace(role, part)) for part in joined.get(role, [role])]
        )
        if tensor.name == "token_embd.weight" and family.startswith("Gemma"):
            value = value[: len(tensor.data)]  # it drops the rows that no token has
        is_draft = family.startswith("Qwen3.5") and tensor.name.startswith("blk.4.")
        assert value.squeeze().shape == tensor.data.squeeze().shape, tensor.name
        assert np.allclose(value.squeeze(), tensor.data.squeeze(), 1e-5, 0.07 * is_draft), tensor.name
    assert not mine

    checkpoint = read_gguf([converters[family]], model)
    for parameter, value in model.named_parameters():
        torch.testing.assert_close(checkpoint.read(parameter), value, rtol=1e-5, atol=1e-6, msg=parameter)


@pytest.mark.parametrize("family", slow_unless(NEW, MOST_UNUSUAL))
def test_swapped_queries_and_keys_are_noticed(folder_of, tmp_path, family):
    model, swapped = loaded(folder := folder_of(family)), loaded(folder)
    for name, keys in swapped.named_parameters():
        if name.endswith("k_proj.weight") and "vision" not in name:
            queries = value_of(swapped, name.replace("k_proj", "q_proj"))
            keys.data, queries.data = queries[: len(keys)].clone(), torch.cat([keys, queries[len(keys) :]])
        elif name.endswith("qkv_proj.weight"):
            keys.data = keys[[*range(64, 96), *range(32, 64), *range(32), *range(96, 128)]]
    path = export_unquantized(folder, tmp_path / "model.gguf", swapped)
    assert llama_cpp_kl(path, model, windows=1) > limit(family)


@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_swapped_experts_are_noticed(folder_of, tmp_path, family):
    model, swapped = loaded(folder := folder_of(family)), loaded(folder)
    for name, experts in swapped.named_parameters():
        if ".experts." in name:
            experts.data = experts[[1, 0, *range(2, len(experts))]]
    path = export_unquantized(folder, tmp_path / "model.gguf", swapped)
    assert llama_cpp_kl(path, model, windows=1) > limit(family)


@pytest.mark.parametrize("family", slow_unless(NEW, MOST_UNUSUAL))
def test_a_trials_file_predicts_what_was_scored(folder_of, texts, tmp_path, family):
    made = shipped(folder_of(family), texts, tmp_path / "out", type="Q4_K_M", fold_scales=True)
    assert made.kl() < limit(family) < made.row.kl_divergence + limit(family) * (family == "Granite 3")
    assert {"F16", "BF16"}.isdisjoint(made.types.values())
    assert made.types.get("per_layer_token_embd.weight") != "F32"
    assert quantsweep("verify", tmp_path / "out").code == 0
    again = Session("cpu").run(
        *tiny_trial(folder_of(family), texts[0], method="checkpoint", path=str(made.file))
    )
    assert again.status == "ok", again.error
    assert again.kl_divergence == pytest.approx(made.row.kl_divergence, rel=1e-3)


@pytest.mark.parametrize("family", slow_unless(["Gemma 4", *WITH_EXPERTS], ["Qwen3-MoE"]))
def test_a_budget_gives_each_tensor_of_experts_one_type(folder_of, texts, tmp_path, family):
    description = describe(loaded(folder := folder_of(family)), folder)
    budget = description.size(description.mix("Q5_1", pure=True)[0])
    made = shipped(folder, texts, tmp_path / "out", target_mb=budget / 1e6, tune=2)
    assert 0.98 * budget < made.file.stat().st_size <= budget
    assert len(set(made.row.layer_types)) > 2
    assert made.kl() < limit(family)


@pytest.mark.parametrize("method", ["gguf", "llama_quantize"])
def test_blocks_that_span_two_reordered_heads_are_those_of_the_file(texts, tmp_path, method):
    sizes = dict(num_hidden_layers=2, layer_types=[LINEAR, FULL], linear_num_value_heads=8)
    folder = tiny_family(tmp_path / "model", "Qwen3.5", **sizes)
    made = shipped(folder, texts, tmp_path / "out", method, type="Q4_K_M")
    assert made.types["blk.0.ssm_out.weight"] == "Q4_K"
    assert made.kl() < LIMIT
    (error,) = (each["error"] for each in made.row.layer_errors if "out_proj" in each["name"])
    assert error < 0.015


@pytest.mark.parametrize("family", slow_unless(MOST_UNUSUAL, MOST_UNUSUAL[1:2]))
def test_llama_quantize_and_its_imitation_take_experts(folder_of, texts, tmp_path, family):
    real, ours = (
        shipped(folder_of(family), texts, tmp_path / method, method, type="Q4_K_M")
        for method in ("llama_quantize", "imatrix")
    )
    assert real.types == ours.types
    assert real.kl() < limit(family)
    assert ours.row.kl_divergence == pytest.approx(real.row.kl_divergence, rel=0.5)


def test_llama_cpp_drafts_with_the_head_that_we_keep(folder_of, tmp_path):
    model = loaded(folder := folder_of("Qwen3.5 with experts"))
    path = export_unquantized(folder, tmp_path / "model.gguf", model)
    options = ["--spec-type", "draft-mtp", "-n", 4, "-c", 256, "-t", 1, "--single-turn", "-v", "--ignore-eos"]
    options += ["--seed", 0, "--grammar", "root ::= [a-z]{64}"]  # it aborts on a reply that is no UTF-8
    log = run_on_text("llama-cli", path, "one two", *options).stderr
    assert "called impl draft-mtp" in log


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("Qwen3-MoE", dict(norm_topk_prob=False)),
        ("Qwen3-MoE", dict(mlp_only_layers=[0])),
        ("Qwen3-Next", dict(decoder_sparse_step=2)),
        ("Qwen3-Next", dict(linear_value_head_dim=64)),
        ("Qwen3.5", dict(layer_types=[LINEAR, FULL, FULL, LINEAR])),
        ("Gemma 3", dict(query_pre_attn_scalar=64)),
        ("Gemma 3", dict(attn_logit_softcapping=50.0)),
        ("Gemma 3", dict(final_logit_softcapping=30.0)),
        ("Gemma 3", dict(layer_types=[FULL, *[SLIDING] * 5])),
        ("Gemma 4", dict(num_kv_shared_layers=1)),
        ("Gemma 4", dict(vocab_size_per_layer_input=800)),
        ("GPT-OSS", dict(swiglu_limit=5.0)),
        ("GPT-OSS", dict(layer_types=[FULL, SLIDING])),
        ("SmolLM3", dict(no_rope_layers=[1, 0, 1, 0])),
    ],
)
def test_a_setting_that_llama_cpp_would_ignore_is_refused(folder_of, tmp_path, family, changes):
    folder = shutil.copytree(folder_of(family), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(changes)
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=rf"`{min(changes)}`.*convert_hf_to_gguf\.py.*--gguf-template"):
        check_exportable(folder)


def test_auto_finishes_on_a_mixture_of_experts(folder_of, texts, tmp_path):
    flags = ["--data", texts[1], "--only-data", "--in-process", "--results", tmp_path / "results"]
    done = quantsweep("auto", folder_of("Qwen3-MoE"), *flags, "--out", tmp_path / "out")
    assert done.code == 0, done.err
    (file,) = (tmp_path / "out").glob("*.gguf")
    assert "llama-server" in done.out
    assert all(t.tensor_type.name != "F32" for t in gguf.GGUFReader(file).tensors if "_exps" in t.name)
