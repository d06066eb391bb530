"""An export keeps what its source had beside the weights."""

import json
import shutil

import pytest
import transformers as t

from quant.config import ModelConfig
from quant.models.sources import resolve_model
from quantsweep import load_quantized, quantize, save_quantized
from tests.exports import export, sweep

KEPT = {
    "chat_template.jinja": "plain",
    "additional_chat_templates/tools.jinja": "tools",
    "preprocessor_config.json": "{}",
    "LICENSE": "licence",
    "USE_POLICY.md": "policy",
    "Notice": "notice",
}
LEFT = ("optimizer.pt", "trainer_state.json", "chats.jsonl", ".env", "model.fp16.safetensors")


@pytest.fixture
def source(tmp_path, llama_dir):
    folder = shutil.copytree(llama_dir, tmp_path / "model")
    (folder / "additional_chat_templates").mkdir()
    for name, text in (KEPT | dict.fromkeys(LEFT, "{}") | {"README.md": "its card"}).items():
        (folder / name).write_text(text)
    (folder / "generation_config.json").write_text(
        '{"do_sample": true, "temperature": 0.3, "eos_token_id": [2, 7]}'
    )
    return folder


def check(out):
    assert {name: (out / name).read_text() for name in KEPT} == KEPT
    assert not any((out / name).exists() for name in LEFT)
    generation = json.loads((out / "generation_config.json").read_text())
    assert (generation["temperature"], generation["eos_token_id"]) == (0.3, [2, 7])
    assert t.AutoTokenizer.from_pretrained(out).chat_template == {"default": "plain", "tools": "tools"}


def test_every_format_keeps_the_side_files_and_nothing_of_the_training(tmp_path, source):
    _, row = sweep(tmp_path, source, {"method": "woq", "bits": 4})
    for format in ("packed", "hf", "compressed-tensors"):
        check(out := export(tmp_path, row, format))
        assert (out / "README-source.md").read_text() == "its card"


def test_a_model_in_memory_keeps_them_through_two_saves(tmp_path, source):
    save_quantized(quantize(t.AutoModelForCausalLM.from_pretrained(source), bits=4), tmp_path / "first")
    save_quantized(load_quantized(tmp_path / "first"), tmp_path / "second", format="hf")
    check(tmp_path / "second")
    assert (tmp_path / "second/README-source.md").read_text() == "its card"


def test_a_new_template_or_licence_keeps_the_rows_on_text_and_reaches_their_export(tmp_path, source):
    before = resolve_model(ModelConfig(name="m", path=str(source)))
    _, row = sweep(tmp_path, source, {"method": "woq", "bits": 4})
    for name in ("additional_chat_templates/tools.jinja", "LICENSE"):
        (source / name).write_text("new")
    after = resolve_model(ModelConfig(name="m", path=str(source)))
    assert (after.fingerprint, after.chat_template != before.chat_template) == (before.fingerprint, True)
    assert (export(tmp_path, row, "hf") / "additional_chat_templates/tools.jinja").read_text() == "new"
