"""A model that is published in a quantized form is taken as the original."""

import json
from pathlib import Path

import psutil
import pytest
import torch
import transformers as t
from safetensors.torch import load_file

from quant.config import ModelConfig, disk
from quant.errors import InputError
from quant.models.dequantizing import plain_checkpoint, read_tensors
from quant.models.loading import load_skeleton, load_weights
from quant.models.original import Original
from quant.models.sources import resolve_model
from quant.models.streaming import is_streamed
from quant.models.tensors import plain_tensors
from quantsweep import quantize, save_quantized
from tests.architectures import byte_tokenizer, random_model, save_model
from tests.exports import export, logits, perplexity, sweep
from tests.published import FILE, edit_config, edit_tensors, to_fp8


def resolve(folder):
    return resolve_model(ModelConfig(name="m", path=str(folder)))


def load(folder):
    return load_weights(resolve(folder), folder, torch.float32)[0]


def some_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def to_mx(folder, fp4):
    """Exponents for scales, and FP8 or pairs of FP4 in int8."""

    def change(name, weight):
        if name.endswith("proj.weight"):
            rows, columns = weight.shape
            codes = some_bytes(rows, columns // 2).view(torch.int8) if fp4 else weight.to(torch.float8_e4m3fn)
            return {name: codes, f"{name}_scale_inv": some_bytes(rows, columns // 32, low=123, high=128)}

    edit_tensors(folder, change)
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [1, 32]})


def to_mxfp4(folder):
    def change(name, weight):
        if name.endswith(("gate_up_proj", "down_proj")):
            shape = len(weight), weight.shape[2], weight.shape[1] // 32
            scales = some_bytes(*shape, low=120, high=124)
            return {f"{name}_blocks": some_bytes(*shape, 16), f"{name}_scales": scales}

    edit_tensors(folder, change)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})


def to_metal(folder):
    def change(name, weight):
        if name.endswith("proj.weight"):
            (rows, columns), module = weight.shape, name.removesuffix(".weight")
            scales, offsets = torch.rand(2, rows, columns // 16) / 50
            codes = some_bytes(rows, columns // 2).view(torch.uint32)
            return {name: codes, f"{module}.scales": scales.clone(), f"{module}.qbiases": -7 * offsets}

    edit_tensors(folder, change)
    edit_config(folder, quantization_config={"quant_method": "metal", "bits": 4, "group_size": 16})


@pytest.mark.parametrize(
    ("family", "publish", "options"),
    [
        pytest.param("qwen3_moe", to_fp8, t.FineGrainedFP8Config, id="blocks"),
        pytest.param("ministral3", lambda folder: to_fp8(folder, None), t.FineGrainedFP8Config, id="static"),
        pytest.param("llama", lambda folder: to_mx(folder, False), t.FineGrainedFP8Config, id="mxfp8"),
        pytest.param("llama", lambda folder: to_mx(folder, True), t.FineGrainedFP8Config, id="fp4"),
        pytest.param("gpt_oss", to_mxfp4, t.Mxfp4Config, id="mxfp4"),
        pytest.param("llama", to_metal, t.MetalConfig, id="metal"),
    ],
)
def test_the_weights_are_those_that_transformers_restores(tmp_path, family, publish, options):
    publish(folder := save_model(tmp_path, family))
    restoring = {"quantization_config": options(dequantize=True), "device_map": "cpu"}
    theirs = t.AutoModelForCausalLM.from_pretrained(folder, **restoring)
    ours = load(folder)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-7, rtol=1e-6)
    assert resolve(folder).parameters == ours.num_parameters()
    for model in (ours, load_skeleton(resolve(folder), folder)):
        assert "quantization_config" not in model.config.to_dict()


def test_a_last_block_may_be_short(tmp_path):
    """DeepSeek-V3's `kv_a_proj_with_mqa` has four and a half blocks of rows."""
    expected = to_fp8(folder := save_model(tmp_path, "llama", torch.bfloat16), (24, 20))
    found = dict(read_tensors(folder, plain_tensors(folder)))
    torch.testing.assert_close({name: found[name] for name in expected}, expected, atol=0, rtol=0)
    assert resolve(folder).checkpoint_dtype == "bfloat16"


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"method": "nvfp4"}),
        ("llama", {"method": "woq", "bits": 4, "group_size": 32, "symmetric": False}),
        ("llama", {"method": "fp8"}),
    ],
    ids=str,
)
def test_a_compressed_tensors_checkpoint_is_the_model_that_was_saved(tmp_path, family, settings):
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 128)
    model = quantize(random_model(family, **sizes, head_dim=64), **settings)
    save_quantized(model, tmp_path / "out", tokenizer=byte_tokenizer(), format="compressed-tensors")
    torch.testing.assert_close(logits(load(tmp_path / "out")), logits(model), atol=2e-3, rtol=1e-3)
    assert resolve(tmp_path / "out").parameters == load(tmp_path / "out").num_parameters()


@pytest.mark.parametrize("family", [pytest.param("qwen3", marks=pytest.mark.slow), "qwen3_5"])
def test_rows_and_exports_of_an_fp8_model(tmp_path, family):
    to_fp8(folder := save_model(tmp_path / "model", family))
    (folder / "recipe.yaml").write_text("stale: true")
    base, row = sweep(tmp_path, folder, {"method": "gptq", "bits": 4})
    original = t.AutoModelForCausalLM.from_pretrained(folder)
    assert base.perplexity == pytest.approx(perplexity(original, byte_tokenizer(), tmp_path), rel=1e-4)
    assert list(base.runs_on) == ["transformers"]
    for each in (base, row):
        assert "quantized already (FP8)" in each.notes and "unused" not in each.notes
        assert each.original_size_mb == (folder / FILE).stat().st_size / 1e6
    for format in ("hf", "packed", "compressed-tensors"):
        config = json.loads(((out := export(tmp_path, row, format)) / "config.json").read_text())
        assert '"fp8"' not in json.dumps(config) and not (out / "recipe.yaml").exists()
        assert ("quantization_config" in config) == (format == "compressed-tensors")
        assert ("vision_config" in config) == (family == "qwen3_5")
        if format != "packed":
            reloaded = t.AutoModelForCausalLM.from_pretrained(out) if family == "qwen3" else None
            reloaded = reloaded or t.AutoModelForImageTextToText.from_pretrained(out)
            assert perplexity(reloaded, byte_tokenizer(), tmp_path) == pytest.approx(row.perplexity, rel=1e-3)


def test_the_restored_weights_are_mapped_from_one_copy_and_stream(tmp_path):
    to_fp8(folder := save_model(tmp_path, "llama", torch.bfloat16))
    model, held = load_weights(resolve(folder), folder, torch.float32)
    (shard,) = plain_checkpoint(folder).glob("*.safetensors")
    maps = [each.addr for each in psutil.Process().memory_maps(grouped=False) if Path(each.path) == shard]
    ranges = [range(*(int(end, 16) for end in addresses.split("-"))) for addresses in maps]
    assert held == torch.bfloat16
    assert all(any(weight.data_ptr() in each for each in ranges) for weight in model.parameters())
    streamed, whole = (Original(model, held, torch.float32, torch.device("cpu"), n).copy() for n in (1, 1e12))
    assert is_streamed(streamed)
    torch.testing.assert_close(logits(streamed), logits(whole))


def test_the_copy_is_made_again_only_if_it_is_damaged_or_its_source_changes(tmp_path):
    to_fp8(folder := save_model(tmp_path, "llama"))
    (shard,) = (copy := plain_checkpoint(folder)).glob("*.safetensors")
    content, inode = shard.read_bytes(), shard.stat().st_ino
    assert plain_checkpoint(folder) == copy and shard.stat().st_ino == inode
    shard.write_bytes(content[:-9])
    assert plain_checkpoint(folder) == copy and shard.read_bytes() == content
    edit_tensors(folder, lambda name, tensor: {name: 2 * tensor} if name.endswith("_inv") else None)
    name = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(load(folder).get_parameter(name), 2 * load_file(shard)[name])


def test_a_full_disk_is_explained(tmp_path, monkeypatch):
    to_fp8(folder := save_model(tmp_path, "llama"))
    monkeypatch.setattr(disk, "_SPARE_BYTES", 10**18)
    with pytest.raises(InputError, match=r"too full\. QUANTSWEEP_CACHE"):
        load(folder)


@pytest.mark.parametrize(
    ("scheme", "cause"),
    [
        ({"quant_method": "gptq", "bits": 4}, "by 'gptq'"),
        ({"quant_method": "bitsandbytes"}, "by 'bitsandbytes'"),
        ({"bits": 4, "group_size": 64}, "does not name"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "rotated"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24"}}, "sparse"),
    ],
)
def test_other_forms_are_refused_before_any_work(tmp_path, scheme, cause):
    edit_config(folder := save_model(tmp_path, "llama"), quantization_config=scheme)
    with pytest.raises(
        InputError, match=f"quantized already, .*{cause}.* Give the model that it was made from"
    ):
        resolve(folder)


def test_codes_are_never_taken_for_weights(tmp_path):
    to_fp8(folder := save_model(tmp_path, "llama"))
    edit_tensors(
        folder, lambda name, one: {name: torch.ones(3, 3)} if "up_proj.weight_scale" in name else None
    )
    with pytest.raises(InputError, match=r"cannot restore .*up_proj.* 3 scales do not divide its 64 rows"):
        load(folder)
    edit_tensors(folder, lambda name, one: {f"{name}_2": one} if "up_proj.weight_scale" in name else None)
    with pytest.raises(InputError, match=r"lacks .*up_proj.weight_scale_inv"):
        resolve(folder)
    edit_config(folder, quantization_config=None)
    with pytest.raises(InputError, match="does not say how"):
        load(folder)
    (folder / "hf_quant_config.json").write_text("{}")
    with pytest.raises(InputError, match="by 'modelopt'"):
        resolve(folder)


def test_an_adapter_is_merged_into_the_restored_weights(tmp_path):
    import peft

    to_fp8(base := save_model(tmp_path / "base", "llama"))
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(load(base), config)
    adapted.save_pretrained(tmp_path / "lora")
    (row,) = sweep(tmp_path, tmp_path / "lora", {"method": "base"})
    assert row.perplexity == pytest.approx(perplexity(adapted, byte_tokenizer(), tmp_path), rel=1e-4)
    assert "quantized already" in row.notes
