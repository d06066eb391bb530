"""Heads for multi-token prediction go from the checkpoint into the exports that servers load."""

import json

import pytest
import torch
import transformers as t
from compressed_tensors.utils import match_name
from safetensors.torch import load_file

from quant.config import ModelConfig
from quant.models.loading import load_notes, load_skeleton, load_weights
from quant.models.mtp import mtp_heads
from quant.models.sources import resolve_model
from tests.architectures import save_model
from tests.exports import export, sweep
from tests.published import FILE, add_mtp, edit_config, to_fp8

EXTRA_BLOCK = "model.layers.2"


def resolve(folder):
    return resolve_model(ModelConfig(name="m", path=str(folder)))


@pytest.mark.parametrize(
    ("family", "root"),
    [
        ("qwen3_5", "mtp"),
        ("glm4_moe", EXTRA_BLOCK),
        pytest.param("qwen3_next", "mtp", marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", "mtp", marks=pytest.mark.slow),
        pytest.param("deepseek_v3", EXTRA_BLOCK, marks=pytest.mark.slow),
    ],
)
def test_exports_keep_the_heads_unquantized_and_rows_count_them(tmp_path, family, root):
    heads = add_mtp(folder := save_model(tmp_path / "model", family, torch.bfloat16), root)
    _, row = sweep(tmp_path, folder, {"method": "woq", "bits": 4, "group_size": 32})
    assert "unused" not in str(row.notes)
    for format in ("hf", "compressed-tensors"):
        saved = load_file((out := export(tmp_path, row, format)) / FILE)
        kept = {name: tensor for name, tensor in saved.items() if name.startswith(root)}
        torch.testing.assert_close(kept, heads, atol=0, rtol=0)
    assert row.file_size_mb == (out / FILE).stat().st_size / 1e6

    config = json.loads((out / "config.json").read_text())
    ignore = config["quantization_config"]["ignore"]
    block = "mtp.layers.0" if root == "mtp" else root
    served = [f"{block}.self_attn.qkv_proj", f"{block}.mlp.experts.0.up_proj"]
    served += ["mtp.fc"] if root == "mtp" else ["model.decoder.self_attn.o_proj"]
    quantized = [name.removesuffix(".weight_scale") for name in saved if name.endswith(".weight_scale")]
    assert [name for name in served + quantized if any(match_name(name, one) for one in ignore)] == served
    assert root == "mtp" or config["num_nextn_predict_layers"] == 1


def test_the_heads_of_a_quantized_checkpoint_are_restored(tmp_path):
    heads = add_mtp(folder := save_model(tmp_path, "deepseek_v3", torch.bfloat16), EXTRA_BLOCK)
    heads |= {name: tensor for name, tensor in to_fp8(folder).items() if name in heads}
    found = mtp_heads(load_skeleton(resolve(folder), folder))
    torch.testing.assert_close(dict(found.tensors()), heads, atol=0, rtol=0)
    assert found.shapes() == {name: (tensor.dtype, tensor.shape) for name, tensor in heads.items()}


def test_an_extra_block_is_a_head_only_if_config_json_says_so(tmp_path):
    add_mtp(folder := save_model(tmp_path, "glm4_moe"), EXTRA_BLOCK)
    edit_config(folder, num_nextn_predict_layers=0)
    model = load_weights(resolve(folder), folder, torch.float32)[0]
    assert not list(mtp_heads(model).tensors())
    assert "unused" in load_notes(model)[0]


def test_a_model_that_has_its_heads_gets_no_second_copy(tmp_path):
    add_mtp(folder := save_model(tmp_path, "qwen3_next"), "mtp")
    model = t.AutoModelForCausalLM.from_pretrained(folder)
    assert mtp_heads(model).roots == ("mtp",)
    model.mtp = torch.nn.Module()
    assert not mtp_heads(model).shapes()
