"""Blocks of one model may differ in their heads and widths."""

import pytest
import torch
import transformers as t

from quant.models.blocks import Heads, block_heads
from quant.models.checkpoint import config_parameters, config_shape
from quant.runtime.writing import token_bytes
from quant.targets.compressed.layout import served_model
from quant.targets.compressed.schemes import tensor_parallel
from tests.architectures import random_model

UNLIKE = dict(num_attention_heads=12, num_key_value_heads=4, head_dim=16, global_head_dim=32)
UNLIKE |= dict(attention_k_eq_v=True, num_global_key_value_heads=3, num_kv_shared_layers=0)


def test_each_block_has_its_own_heads():
    model = random_model("gemma4_text", **UNLIKE)
    assert block_heads(model.config) == [Heads(12, 4, 16, 16), Heads(12, 3, 32, 32)] * 2
    served = served_model(model, model.dtype, [])
    assert served.head_sizes == {16, 32}
    assert tensor_parallel(served, lambda *_: None) == "TP 1"  # two GPUs cannot share three heads


def test_the_bytes_of_a_token_are_those_of_the_cache():
    model = random_model("gemma4_text", **UNLIKE)
    cache = model(input_ids=model.dummy_inputs["input_ids"][:1, :1], use_cache=True).past_key_values
    assert token_bytes(model.config, 4) == sum(one.keys.nbytes + one.values.nbytes for one in cache.layers)


def test_latent_attention_has_keys_and_values_of_two_sizes():
    assert set(block_heads(t.AutoConfig.for_model("deepseek_v3"))) == {Heads(128, 128, 192, 128)}


@pytest.mark.parametrize(
    ("family", "changes", "widest"),
    [
        ("gemma4_text", {}, 9216),
        ("gemma4_text", dict(use_double_wide_mlp=True, num_kv_shared_layers=18), 18432),
        ("gemma3n_text", {}, 16384),
        ("glm4_moe", dict(head_dim=128, first_k_dense_replace=20), 1408),
    ],
)
def test_the_driver_reads_unlike_blocks_from_config_json(family, changes, widest):
    config = t.AutoConfig.for_model(family, **changes)
    with torch.device("meta"):
        parameters = t.AutoModelForCausalLM.from_config(config).num_parameters()
    assert config_shape(config.to_dict()).intermediate == widest
    assert config_parameters(config.to_dict()) == pytest.approx(parameters, rel=0.03)


def test_gemma_4_as_it_was_published_counts_as_it_does_when_saved_again():
    saved = t.AutoConfig.for_model(
        "gemma4_text", attention_k_eq_v=True, num_global_key_value_heads=1
    ).to_dict()
    published = saved | dict(per_layer_config=None, global_head_dim=512, num_global_key_value_heads=1)
    assert config_parameters(published) == config_parameters(saved)
    assert config_parameters(saved | dict(per_layer_config=None)) < config_parameters(saved)
