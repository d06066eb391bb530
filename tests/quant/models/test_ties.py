"""A head that was trained apart stays, although config.json says that it is tied."""

import json

import gguf
import pytest
import torch
import transformers as t
from safetensors.torch import load_file

from quant.config import ModelConfig
from quant.models.loading import load_notes, load_skeleton, load_weights
from quant.models.sources import resolve_model
from quantsweep import load_quantized, quantize
from tests.architectures import TEXT, byte_tokenizer, random_model, save_model
from tests.exports import export, perplexity, sweep
from tests.published import FILE, edit_config, edit_tensors


def is_tied(model):
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def stale(folder, family):
    save_model(folder, family)
    config = json.loads((folder / "config.json").read_text())
    tied = {"tie_word_embeddings": True}
    edit_config(folder, **tied, **{"text_config": config["text_config"] | tied} if family not in TEXT else {})
    return folder


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "mistral3"])
@pytest.mark.parametrize("form", ["apart", "copy", "pickled"])
def test_the_model_and_its_skeleton_are_tied_only_if_the_tensors_are_equal(tmp_path, family, form):
    folder = stale(tmp_path, family)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / FILE).items()}
    if form == "copy":
        table = next(tensor for name, tensor in tensors.items() if "embed_tokens" in name)
        edit_tensors(folder, lambda name, _: {name: table} if "lm_head" in name else None)
    elif form == "pickled":
        torch.save(tensors, folder / "pytorch_model.bin")
        (folder / FILE).unlink()
    resolved = resolve_model(ModelConfig(name="m", path=str(folder)))
    loaded = load_weights(resolved, folder, torch.float32)[0]
    for model in (loaded, load_skeleton(resolved, folder)):
        assert is_tied(model) == model.config.tie_word_embeddings == (form == "copy")
    assert any("head of its own" in note for note in load_notes(loaded)) == (form != "copy")


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_5", marks=pytest.mark.slow)])
def test_the_head_is_in_the_scores_the_sizes_and_every_export(tmp_path, family):
    folder, source = stale(tmp_path / "model", family), random_model(family)
    blocks = [{"method": "gguf", "type": "Q8_0"}] * (family == "llama")
    base, *files, row = sweep(tmp_path, folder, *blocks, {"method": "woq", "bits": 8})
    assert base.perplexity == pytest.approx(perplexity(source, byte_tokenizer(), tmp_path), rel=1e-4)
    auto = t.AutoModelForCausalLM if family in TEXT else t.AutoModelForImageTextToText
    for format in ("packed", "hf", "compressed-tensors"):
        out = export(tmp_path, row, format)
        reloaded = (load_quantized if format == "packed" else auto.from_pretrained)(out)
        assert torch.equal(reloaded.lm_head.weight, source.lm_head.weight)
        assert '"tie_word_embeddings": true' not in (out / "config.json").read_text()
    assert row.file_size_mb == (out / FILE).stat().st_size / 1e6
    for each in files:
        (file,) = export(tmp_path, each, "gguf").glob("*.gguf")
        head = next(one for one in gguf.GGUFReader(file).tensors if one.name == "output.weight")
        restored = torch.from_numpy(gguf.quants.dequantize(head.data, head.tensor_type))
        torch.testing.assert_close(restored, source.lm_head.weight.detach(), atol=0.005, rtol=0)
        assert each.file_size_mb == pytest.approx(file.stat().st_size / 1e6, rel=1e-3)


def test_the_copy_of_a_model_in_memory_is_untied_and_the_model_is_left_alone(tmp_path):
    model = t.AutoModelForCausalLM.from_pretrained(stale(tmp_path, "llama"))
    assert not quantize(model, bits=8).config.tie_word_embeddings
    assert model.config.tie_word_embeddings
