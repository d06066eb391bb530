"""The file holds what it was given, in llama.cpp's layout, and has the size that was predicted."""

import copy
import weakref

import gguf
import numpy as np
import pytest
import torch

from benchmarks.llama_cpp import read_back
from quant.config.gguf_types import MIX_NAMES
from quant.errors import InputError
from quant.targets.gguf.description import describe
from quant.targets.gguf.writer import write_gguf
from tests.llama_cpp import ARCHITECTURES, load_model, perplexities, tiny_gguf_model

Q8_0 = gguf.GGMLQuantizationType.Q8_0
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tiny_gguf_model(tmp_path_factory.mktemp("llama"), "llama", intermediate_size=256)
    model = load_model(folder)
    return model, describe(model, folder)


def weights_of(model):
    return lambda tensor: model.get_parameter(tensor.parameter)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_encoded_blocks_reach_llama_cpp_and_read_back_exactly(tmp_path, architecture):
    folder = tiny_gguf_model(tmp_path, architecture)
    model = load_model(folder)
    description, rounded = describe(model, folder), copy.deepcopy(model)
    types, _ = description.mix("Q8_0")

    def read(tensor):
        value = model.get_parameter(tensor.parameter).detach()
        if not tensor.quantized:
            return value
        blocks = gguf.quants.quantize((value.T if tensor.transposed else value).contiguous().numpy(), Q8_0)
        decoded = torch.from_numpy(gguf.quants.dequantize(blocks, Q8_0))
        rounded.get_parameter(tensor.parameter).data = decoded.T if tensor.transposed else decoded
        return torch.from_numpy(blocks)

    path = tmp_path / "model.gguf"
    write_gguf(path, description, types, "Q8_0", read)
    assert path.stat().st_size == description.size(types)
    torch.testing.assert_close(
        read_back(path, str(folder)).state_dict(), rounded.state_dict(), rtol=0, atol=0
    )
    assert perplexities(path, folder, rounded).gap < 0.01


@pytest.mark.parametrize(("dtype", "stored"), [("float16", "F16"), ("bfloat16", "BF16"), ("float32", "F32")])
def test_other_matrices_keep_the_checkpoints_type(tmp_path, dtype, stored):
    folder = tiny_gguf_model(tmp_path, "gpt2", dtype=dtype)
    model, path = load_model(folder), tmp_path / "model.gguf"
    description = describe(model, folder)
    write_gguf(path, description, {}, stored, weights_of(model))
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert types["blk.0.ffn_up.weight"] == types["token_embd.weight"] == stored
    assert types["blk.0.ffn_up.bias"] == types["position_embd.weight"] == types["output_norm.weight"] == "F32"
    assert "output.weight" not in types
    assert path.stat().st_size == description.size({})
    torch.testing.assert_close(read_back(path, str(folder)).state_dict(), model.state_dict(), rtol=0, atol=0)


def test_the_size_is_exact_for_every_mix(tmp_path):
    folder = tiny_gguf_model(tmp_path, "llama", intermediate_size=256, vocab_size=707)
    model, path = load_model(folder), tmp_path / "model.gguf"
    description = describe(model, folder)
    for name in MIX_NAMES:
        types, _ = description.mix(name)

        def read(tensor, types=types):
            if not tensor.quantized:
                return model.get_parameter(tensor.parameter)
            kind = gguf.GGMLQuantizationType[types[tensor.parameter]]
            return np.zeros(gguf.quant_shape_to_byte_shape(tensor.shape, kind), np.uint8)

        write_gguf(path, description, types, name, read)
        assert path.stat().st_size == description.size(types), name
    label = gguf.GGUFReader(path).fields["general.file_type"].contents()
    assert gguf.LlamaFileType(label).name == f"MOSTLY_{MIX_NAMES[-1]}"


def test_one_tensor_is_held_at_a_time(tmp_path, llama):
    model, description = llama
    given = []

    def read(tensor):
        assert all(earlier() is None for earlier in given)
        value = model.get_parameter(tensor.parameter).detach().numpy().copy()
        given.append(weakref.ref(value))
        return torch.from_numpy(value)

    write_gguf(tmp_path / "model.gguf", description, {}, "F32", read)
    assert len(given) == len(description.tensors)


def test_a_failed_export_leaves_the_earlier_file_alone(tmp_path, llama):
    model, description = llama
    path = tmp_path / "model.gguf"
    path.write_bytes(b"earlier")
    with pytest.raises(ValueError, match=r"up_proj.weight in Q8_0 must be uint8 \[256, 68\]"):
        write_gguf(path, description, {UP: "Q8_0"}, "Q8_0", weights_of(model))
    with pytest.raises(InputError, match=r"up_proj\.weight has values that are not finite in F16"):
        write_gguf(path, description, {UP: "F16"}, "F16", lambda tensor: weights_of(model)(tensor) * 1e7)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"earlier"


@pytest.mark.parametrize(
    ("types", "cause"),
    [
        ({UP: "Q4_K"}, "blocks of 256 do not divide its width of 64"),
        ({UP: "Q4_K_M"}, "not a GGUF tensor type"),
        ({"model.norm.weight": "Q8_0"}, "not one of the matrices"),
    ],
)
def test_impossible_types_are_refused(tmp_path, llama, types, cause):
    model, description = llama
    with pytest.raises(InputError, match=cause):
        description.size(types)
    with pytest.raises(InputError, match=cause):
        write_gguf(tmp_path / "model.gguf", description, types, "Q8_0", weights_of(model))
    assert not list(tmp_path.iterdir())
