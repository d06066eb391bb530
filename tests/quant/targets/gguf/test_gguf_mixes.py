"""The mixes are those of real llama-quantize."""

import re

import gguf
import numpy as np
import pytest
import torch
import transformers

from quant.config.gguf_types import GRID_MIXES, MIX_NAMES
from quant.errors import InputError
from quant.targets.gguf.description import describe
from quant.targets.gguf.listing import value_of
from quant.targets.gguf.mixes import Fallback, fall_back
from quant.targets.gguf.writer import write_gguf
from tests.families import loaded, tiny_family
from tests.llama_cpp import load_model, run, run_on_text, sample_text, tiny_gguf_model

WIDE = dict(hidden_size=256, intermediate_size=256)


def described(folder, **config):
    """The folder's model, with other sizes and no weights."""
    settings = transformers.AutoConfig.from_pretrained(folder, **config)
    with torch.device("meta"):
        return describe(transformers.AutoModelForCausalLM.from_config(settings), folder, "F16")


@pytest.fixture(scope="module")
def imatrix(tmp_path_factory):
    """A real importance matrix, beside its model. A dry run asks only whether there is one."""
    folder = tiny_gguf_model(tmp_path_factory.mktemp("imatrix"), "llama", intermediate_size=256)
    model = load_model(folder)
    source, matrix = folder / "F16.gguf", folder / "imatrix.gguf"
    write_gguf(source, describe(model, folder, "F16"), {}, "F16", lambda t: model.get_parameter(t.parameter))
    run_on_text("llama-imatrix", source, sample_text(), "-o", matrix, "-c", 128, "--chunks", 1, "-t", 1)
    return matrix


def write_zeros(path, description):
    def read(tensor):
        return torch.zeros(tensor.shape[:: -1 if tensor.transposed else 1], dtype=torch.float16)

    write_gguf(path, description, {}, "F16", read)
    return path


def dry_run(path, imatrix, name, *options):
    """The type that llama-quantize would give each matrix."""
    log = run("llama-quantize", "--dry-run", "--imatrix", imatrix, *options, path, name, 1).stderr
    lines = re.findall(r"\] +(\S+) +- \[.*type = +f16,(.*)", log)
    return {tensor: (re.findall(r"\((\w+)\)", rest) or ["F16"])[-1].upper() for tensor, rest in lines}


def by_gguf_name(description, types):
    return {tensor.name: types[tensor.parameter] for tensor in description.tensors if tensor.quantized}


@pytest.mark.parametrize(
    ("architecture", "config", "names"),
    [
        ("llama", dict(WIDE, num_hidden_layers=17, num_key_value_heads=1), MIX_NAMES),
        ("qwen2", dict(WIDE, num_hidden_layers=9, tie_word_embeddings=True), MIX_NAMES),
        ("gpt2", dict(hidden_size=256, num_hidden_layers=6), MIX_NAMES),
        ("llama", dict(intermediate_size=256, num_hidden_layers=30, tie_word_embeddings=True), MIX_NAMES),
        (
            "phi3",
            dict(WIDE, num_hidden_layers=3, num_key_value_heads=1),
            ["Q2_K", "Q3_K_L", "Q4_K_M", "IQ4_XS", "IQ2_M", "IQ3_M"],
        ),
        ("phi", dict(intermediate_size=80), ["Q2_K", "Q4_K_M", "Q6_K", "IQ4_XS"]),
        ("llama", dict(num_hidden_layers=80), ["Q2_K", "Q3_K_S", "Q4_K_M", "IQ3_M"]),
        ("llama", dict(num_hidden_layers=80, num_key_value_heads=4), ["Q4_K_M"]),
        ("qwen2", dict(num_hidden_layers=80, num_key_value_heads=4), ["Q4_K_M"]),
    ],
)
def test_each_tensor_gets_the_type_that_llama_quantize_gives_it(
    tmp_path, imatrix, architecture, config, names
):
    folder = tiny_gguf_model(tmp_path, architecture, **config)
    description = described(folder)
    path = write_zeros(tmp_path / "F16.gguf", description)
    for name in names:
        assert by_gguf_name(description, description.mix(name)[0]) == dry_run(path, imatrix, name), name


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("Mixtral", dict(num_hidden_layers=8, intermediate_size=256)),
        ("Qwen3-MoE", dict(num_hidden_layers=8, moe_intermediate_size=256, num_key_value_heads=1)),
        ("Qwen3.5 with experts", dict(num_hidden_layers=8, shared_expert_intermediate_size=256)),
        ("Gemma 4", dict(num_hidden_layers=8, layer_types=["sliding_attention", "full_attention"] * 4)),
        ("GPT-OSS", dict(intermediate_size=256)),
    ],
)
def test_experts_and_the_newer_tensors_get_llama_quantizes_types(tmp_path, imatrix, family, config):
    folder = tiny_family(tmp_path, family, hidden_size=256, **config)
    description = describe(model := loaded(folder), folder, "F16")
    write_gguf(path := tmp_path / "F16.gguf", description, {}, "F16", lambda t: value_of(model, t.parameter))
    for name in ("Q2_K", "Q3_K_M", "Q3_K_L", "Q4_0", "Q4_K_S", "Q4_K_M", "Q5_K_M", "IQ4_XS", *GRID_MIXES):
        stored = description.stored_types(description.mix(name)[0])
        ours = {t.name: kind for t, kind in zip(description.tensors, stored, strict=True) if kind != "F32"}
        assert ours == dry_run(path, imatrix, name), name


@pytest.mark.parametrize("name", ["Q2_K_S", "Q4_K", "IQ4_NL", "IQ2_S", "IQ2_M"])
def test_pure_is_as_in_llama_quantize(tmp_path, imatrix, name):
    description = described(tiny_gguf_model(tmp_path, "llama", **WIDE))
    path = write_zeros(tmp_path / "F16.gguf", description)
    types, fallbacks = description.mix(name, pure=True)
    assert by_gguf_name(description, types) == dry_run(path, imatrix, name, "--pure")
    assert not fallbacks


@pytest.mark.parametrize("name", ["IQ4_NL", "Q4_K_M", "IQ3_XXS"])
def test_the_file_is_as_large_as_llama_quantizes(tmp_path, imatrix, name):
    path, description = tmp_path / "theirs.gguf", described(imatrix.parent)
    run("llama-quantize", "--imatrix", imatrix, imatrix.with_name("F16.gguf"), path, name, 1)
    types, _ = description.mix(name)
    reader = gguf.GGUFReader(path)
    stored = {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}
    assert [stored[tensor.name] for tensor in description.tensors] == description.stored_types(types)
    notes = [field for key, field in reader.fields.items() if key.startswith("quantize.imatrix.")]
    note_bytes = sum(np.asarray(part).nbytes for field in notes for part in field.parts)
    assert abs(path.stat().st_size - note_bytes - description.size(types)) < gguf.GGUF_DEFAULT_ALIGNMENT


def test_fallbacks_say_what_was_wanted_and_what_is_used(tmp_path):
    folder = tiny_gguf_model(tmp_path, "llama", num_hidden_layers=1)
    types, fallbacks = described(folder, intermediate_size=256).mix("Q4_K_S")
    assert types["model.layers.0.mlp.down_proj.weight"] == "Q4_K"
    assert fallbacks.keys() == types.keys() - {"model.layers.0.mlp.down_proj.weight"}
    assert fallbacks["model.layers.0.self_attn.q_proj.weight"] == Fallback("Q4_K", "Q5_0")
    assert fallbacks["lm_head.weight"] == Fallback("Q6_K", "Q8_0")
    narrow = described(folder, intermediate_size=80).mix("Q8_0")[1]
    assert narrow == {"model.layers.0.mlp.down_proj.weight": Fallback("Q8_0", "F16")}


def test_unknown_names_are_refused(tmp_path):
    with pytest.raises(InputError, match="not a GGUF block type"):
        fall_back("Q4_K_M", 256)
    with pytest.raises(InputError, match=r"choose from .*Q4_K_M"):
        described(tiny_gguf_model(tmp_path, "llama")).mix("TQ1_0")
