"""Each architecture goes from a folder through calibrated trials to exports that give the rows' scores."""

import re

import pytest
import torch
import transformers as t
from safetensors.torch import load_file

from quant.algorithms.calibration.shared import Calibration
from quant.algorithms.calibration.statistics import hessians
from quant.config import LayerSelection, MethodConfig, ModelConfig
from quant.errors import InputError
from quant.methods.contract import method_class
from quant.models.layers import find_layers
from quant.models.loading import load_weights
from quant.models.original import Original
from quant.models.sources import resolve_model
from quant.runtime.pipeline import quantize_layers
from quantsweep import load_quantized, quantize
from tests.architectures import TEXT, marked, random_model, save_model
from tests.exports import IDS, export, logits, perplexity, sweep


@pytest.mark.parametrize("family", marked(TEXT))
def test_gptq_and_a_budget_export_and_reload_with_their_scores(tmp_path, family):
    folder = save_model(tmp_path / "model", family)
    methods = {"method": "gptq", "bits": 4}, {"method": "woq", "bits": 8}, {"method": "woq", "target_bits": 6}
    base, gptq, *others = sweep(tmp_path, folder, *methods)
    mixed, plain = sorted(others, key=lambda row: row.bits_per_weight)
    assert "unused" not in str(base.notes)
    tokenizer = t.AutoTokenizer.from_pretrained(folder)
    assert base.perplexity == pytest.approx(perplexity(random_model(family), tokenizer, tmp_path), rel=1e-4)
    assert 0 < plain.kl_divergence < mixed.kl_divergence < gptq.kl_divergence
    assert mixed.bits_per_weight <= 6
    for row, format, load in (
        (mixed, "packed", load_quantized),
        (gptq, "hf", t.AutoModelForCausalLM.from_pretrained),
    ):
        reloaded = load(export(tmp_path, row, format))
        assert perplexity(reloaded, tokenizer, tmp_path) == pytest.approx(row.perplexity, rel=1e-4)


@pytest.mark.parametrize("family", marked(TEXT, ["gemma4_moe", "llama4_text"]))
def test_folded_scales_and_an_fp8_cache_stay_near_the_original(family):
    model = random_model(family)
    wanted = logits(model)
    cached = [({"method": "woq", "kv_cache": "fp8"}, 0.3)] * (family != "deepseek_v3")  # its cache is latent
    for settings, allowed in [({"method": "awq"}, 0.1), *cached]:
        found = logits(quantize(model, **settings, bits=8, calibration=IDS))
        assert 0 < (found - wanted).norm(dim=-1).median() < allowed * wanted.norm(dim=-1).median()


@pytest.mark.parametrize("family", ["gemma3n_text", "gemma4_text"])
@torch.no_grad()
def test_with_shared_keys_and_changes_in_place_hessians_equal_those_of_whole_passes(family):
    model, batches = random_model(family), [{"input_ids": ids[None]} for ids in IDS]
    layers = find_layers(model)
    found = {layer: hessian for group, hessian, _ in hessians(model, layers, batches) for layer in group}
    seen = {layer: [] for layer in layers}
    for layer, inputs in seen.items():
        keep = lambda _, args, inputs=inputs: inputs.append(args[0].flatten(0, -2).clone())  # noqa: E731
        model.get_submodule(layer.path).register_forward_pre_hook(keep)
    logits(model)
    for layer, inputs in seen.items():
        x = torch.cat(inputs)
        torch.testing.assert_close(found[layer], x.T @ x / len(x), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("family", marked(["gemma3n_text", "gemma4_text"]))
@pytest.mark.parametrize(
    "settings", [{"bits": 4, "sequential": True}, {"target_bits": 5.5}, {"bits": 3, "tune": 3}], ids=str
)
def test_with_shared_keys_and_changes_in_place_streaming_changes_no_weight(family, settings):
    model, cpu = random_model(family), torch.device("cpu")
    config, results = MethodConfig(method="woq", rounding="gptq", **settings), []
    for device_bytes in (float("inf"), 1):
        original = Original(model, torch.float32, torch.float32, cpu, device_bytes)
        method = method_class(config)(config, cpu, torch.float32)
        quantized = quantize_layers(original, find_layers(model), method, Calibration([{"input_ids": IDS}]))
        results.append((original.resident, method.notes, logits(quantized.model(original))))
    (resident, notes, whole), (streamed_resident, streamed_notes, streamed) = results
    assert (resident, streamed_resident, notes) == (True, False, streamed_notes)
    assert not any("hardly reached" in note for note in notes)
    torch.testing.assert_close(streamed, whole, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", marked(["qwen3_5", "gemma3", "gemma4", "mistral3", "llava", "llama4"]))
def test_other_towers_are_left_alone_and_kept_in_every_export(tmp_path, family):
    changes = {"text_config": TEXT["llama4_text"] | {"moe_layers": []}} if family == "llama4" else {}
    folder = save_model(tmp_path / "model", family, **changes)
    (folder / "preprocessor_config.json").write_text('{"size": 28}')
    base, gptq, mixed = sweep(
        tmp_path, folder, {"method": "gptq", "bits": 4}, {"method": "woq", "target_bits": 6}
    )
    assert not isinstance(base.notes, str) or "unused" not in base.notes
    source, tokenizer = random_model(family, **changes), t.AutoTokenizer.from_pretrained(folder)
    towers = {
        name: w for name, w in source.state_dict().items() if "language" not in name and "lm_head" not in name
    }
    assert towers
    assert all(re.match(r"model\.(layers|language_model)\.", layer["name"]) for layer in mixed.layer_errors)
    whole = t.AutoModelForImageTextToText.from_pretrained
    for row, format, load in (
        (mixed, "packed", load_quantized),
        (mixed, "hf", whole),
        (gptq, "compressed-tensors", whole),
    ):
        reloaded = load(out := export(tmp_path, row, format))
        assert type(reloaded) is type(source)
        assert all(torch.equal(reloaded.state_dict()[name], weight) for name, weight in towers.items())
        assert perplexity(reloaded, tokenizer, tmp_path) == pytest.approx(row.perplexity, rel=1e-3)
        assert (out / "preprocessor_config.json").read_text() == '{"size": 28}'
        if format == "hf":
            saved = load_file(out / "model.safetensors")
            assert any("vision_tower.vision_model." in name for name in saved) == (
                family in ("gemma3", "llava")
            )
            names = {name.replace("vision_tower.vision_model.", "vision_tower.") for name in saved}
            assert names == load_file(folder / "model.safetensors").keys()


def test_a_row_has_the_size_of_its_export_where_buffers_stay_in_float32(tmp_path):
    folder = save_model(tmp_path / "model", "gemma4_text", torch.bfloat16, hidden_size_per_layer_input=32)
    _, row = sweep(tmp_path, folder, {"method": "woq", "bits": 4, "group_size": 32})
    out = export(tmp_path, row, "compressed-tensors")
    assert row.file_size_mb == (out / "model.safetensors").stat().st_size / 1e6


def test_only_a_pattern_that_names_a_tower_selects_it():
    model = random_model("gemma3")

    def in_tower(*include):
        return ["vision" in layer.name for layer in find_layers(model, LayerSelection(include=include))]

    assert in_tower("*.q_proj") == [False, False]
    assert in_tower("*vision_tower*.q_proj") == [True]


def test_a_model_that_reads_its_prompt_in_both_directions_is_refused(tmp_path):
    folder = save_model(tmp_path / "model", "paligemma")
    with pytest.raises(InputError, match="sees later tokens"):
        load_weights(resolve_model(ModelConfig(name="m", path=str(folder))), folder, torch.float32)


def test_a_rows_file_size_counts_the_towers_that_were_not_loaded(tmp_path):
    folder = save_model(tmp_path / "model", "qwen3_5")
    _, row = sweep(tmp_path, folder, {"method": "woq", "bits": 5, "column_scales": True})
    assert row.file_size_mb == (export(tmp_path, row, "packed") / "packed.safetensors").stat().st_size / 1e6
