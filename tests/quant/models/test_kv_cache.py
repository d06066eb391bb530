import pytest
import torch
import transformers

from quant import quantize
from quant.models.kv_cache import quantized_caches
from tests.tiny import tiny_config

IDS = torch.randint(256, (2, 24), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("arch", ["llama", "gpt2", "gemma2"])
@torch.no_grad()
def test_attention_reads_fp8_keys_and_values_with_a_cache_and_without_one(arch):
    torch.manual_seed(0)
    original = transformers.AutoModelForCausalLM.from_config(tiny_config(arch)).eval()
    plain = quantize(original, bits=8, served_scales=True)
    model = quantize(original, bits=8, kv_cache="fp8", calibration=IDS)
    whole, cache = model(IDS, use_cache=False).logits, transformers.DynamicCache(config=model.config)
    assert (whole - plain(IDS).logits).abs().max() > 1e-3

    steps = [model(part, cache=cache, use_cache=True).logits for part in IDS.split([22, 1, 1], dim=1)]
    torch.testing.assert_close(torch.cat(steps, dim=1), whole, atol=2e-4, rtol=0)
    for attention, layer in zip(quantized_caches(model).values(), cache.layers, strict=True):
        for numbers in (layer.keys / attention.k_scale, layer.values / attention.v_scale):
            assert (
                torch.equal(numbers, numbers.to(torch.float8_e4m3fn).float()) and numbers.abs().max() >= 416
            )
    assert not quantized_caches(original)
