"""What llama-server takes of memory, and what its quantized KV cache does to a model."""

import copy

import gguf
import numpy as np
import pytest
import torch

from benchmarks.served_memory import compare, write_blank
from quant.targets.gguf import llama_cpp_program
from quant.targets.gguf.cache import quantize_cache, rounded
from quant.targets.gguf.description import describe
from quant.targets.gguf.memory import memory_of
from tests.families import BUILT_IN, loaded, tiny_family
from tests.llama_cpp import export_unquantized, llama_cpp_kl, load_model, tiny_gguf_model

needs_server = pytest.mark.skipif(not llama_cpp_program("llama-server"), reason="needs llama.cpp")
OF_EACH_KIND = ("Gemma 4", "Qwen3.5")


@needs_server
def test_the_memory_is_within_5_percent_of_what_the_server_reports(tmp_path):
    folder = tiny_gguf_model(tmp_path / "tiny", "qwen3", head_dim=64, num_hidden_layers=6)
    write_blank(description := describe(load_model(folder), folder), path := tmp_path / "blank.gguf")
    assert memory_of(description, 1000).caches["none"] == 1024 * 6 * 2 * (64 + 64) * 2
    found = list(compare(description, path, 8000, ["none", "q8_0"]))
    assert len(found) == 2 and all(1 <= each["ratio"] <= 1.05 for each in found), found


@needs_server
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in OF_EACH_KIND else pytest.mark.slow) for name in BUILT_IN]
)
def test_each_familys_cache_is_exact_and_its_memory_never_too_low(tmp_path, name):
    folder = tiny_family(tmp_path / "tiny", name)
    write_blank(description := describe(loaded(folder), folder), path := tmp_path / "blank.gguf")
    (found,) = compare(description, path, 4096, ["none"])
    assert found["foreseen_cache_mb"] == pytest.approx(found["reported_cache_mb"], abs=0.011)
    assert found["ratio"] >= 1


def test_heads_that_32_does_not_divide_have_only_a_16_bit_cache(tmp_path):
    folder = tiny_gguf_model(tmp_path / "tiny", num_hidden_layers=1)
    assert list(memory_of(describe(load_model(folder), folder), 512).caches) == ["none"]


@pytest.mark.parametrize("kind", ["q8_0", "q4_0"])
def test_the_cache_is_rounded_as_the_gguf_package_rounds(kind):
    states, type = torch.randn(5, 64, generator=torch.Generator().manual_seed(0)), kind.upper()
    states[0] = 0
    type = gguf.GGMLQuantizationType[type]
    expected = gguf.dequantize(gguf.quantize(states.numpy(), type), type)
    np.testing.assert_allclose(rounded(states, kind), expected, atol=1e-6)


@pytest.mark.parametrize("size", [128, pytest.param(32, marks=pytest.mark.slow)])
def test_the_simulated_cache_explains_what_llama_cpps_does(tmp_path, size):
    """With one block, both round the same numbers. Heads of 128 are rotated, and those of 32 are not."""
    folder = tiny_gguf_model(tmp_path / "tiny", "qwen3", head_dim=size, num_hidden_layers=1)
    original, path = load_model(folder), export_unquantized(folder, tmp_path / "tiny.gguf")
    quantize_cache(simulated := copy.deepcopy(original), "q4_0")
    harm, unexplained = (llama_cpp_kl(path, each, windows=2, cache="q4_0") for each in (original, simulated))
    assert unexplained < 0.05 * harm
