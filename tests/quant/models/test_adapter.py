import json
import shutil

import peft
import pytest
import torch
import transformers as t
from safetensors.torch import load_file, save_file

from quant.config import ModelConfig
from quant.errors import InputError
from quant.models.files import weight_files
from quant.models.loading import load_notes, load_preprocessor, load_skeleton, load_weights
from quant.models.sources import fetch_model, resolve_model
from quantsweep import load_quantized
from tests.architectures import byte_tokenizer, save_model
from tests.exports import command, export, logits, perplexity, sweep

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def train(base, folder, size=0.05, rows=None, auto=t.AutoModelForCausalLM, **settings):
    """Saves an adapter with random updates, and returns the unmerged model."""
    model = auto.from_pretrained(base, dtype=torch.float32)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    config = peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "down_proj"]} | settings)
    model = peft.get_peft_model(model, config).eval()
    torch.manual_seed(1)
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += size * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model


def resolve(folder):
    return resolve_model(ModelConfig(name="m", path=str(folder)))


def load(folder, dtype=torch.float32):
    model = resolve(folder)
    return load_weights(model, fetch_model(model), dtype)[0]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def base(tmp_path):
    return save_model(tmp_path / "base", "qwen3", torch.bfloat16)  # its head is tied


@pytest.mark.parametrize(
    ("settings", "tied"),
    [
        ({}, True),
        ({"use_dora": True, "use_rslora": True, "rank_pattern": {"q_proj": 2}}, True),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"modules_to_save": ["embed_tokens", "norm"]}, False),
        ({"modules_to_save": ["embed_tokens", "lm_head"], "rows": 272}, False),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"trainable_token_indices": [5, 270], "rows": 272}, True),
        ({"rows": 260}, True),
    ],
    ids=str,
)
def test_a_merged_adapter_predicts_what_the_unmerged_one_does(tmp_path, base, settings, tied):
    unmerged = train(base, tmp_path / "lora", **settings)
    merged = load(tmp_path / "lora")
    torch.testing.assert_close(logits(merged), logits(unmerged), atol=1e-4, rtol=1e-4)
    assert (
        (merged.lm_head.weight is merged.model.embed_tokens.weight)
        == merged.config.tie_word_embeddings
        == tied
    )
    model = resolve(tmp_path / "lora")
    assert load_skeleton(model, fetch_model(model, False)).lm_head.out_features == settings.get("rows", 264)
    assert [path.resolve() for path in weight_files(fetch_model(model))] == [base / "model.safetensors"]


@pytest.mark.parametrize("auto", [t.AutoModelForCausalLM, t.AutoModelForImageTextToText])
def test_an_adapter_of_an_image_and_text_model_is_merged_whichever_class_it_was_trained_on(tmp_path, auto):
    base = save_model(tmp_path / "base", "qwen3_5")
    unmerged = train(
        base, tmp_path / "lora", auto=auto, rows=272, modules_to_save=["embed_tokens", "lm_head"]
    )
    first, row = sweep(tmp_path, tmp_path / "lora", {"method": "woq", "bits": 8})
    assert first.perplexity == pytest.approx(perplexity(unmerged, byte_tokenizer(), tmp_path), rel=1e-4)
    whole = t.AutoModelForImageTextToText.from_pretrained(export(tmp_path, row, "hf"))
    assert perplexity(whole, byte_tokenizer(), tmp_path) == pytest.approx(row.perplexity, rel=1e-4)


def test_an_adapter_of_whisper_is_merged(tmp_path, whisper_dir):
    unmerged = train(whisper_dir, tmp_path / "lora", auto=t.AutoModelForSpeechSeq2Seq, target_modules=["fc1"])
    inputs = {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": torch.arange(5)[None]}
    torch.testing.assert_close(
        load(tmp_path / "lora")(**inputs).logits, unmerged(**inputs).logits, atol=1e-3, rtol=1e-3
    )


def test_an_update_that_16_bits_would_swallow_is_kept_in_float32_and_reported_in_bfloat16(tmp_path, base):
    unmerged = train(base, tmp_path / "small", size=1e-4)
    train(base, tmp_path / "large", size=0.1)
    update = unmerged.model.model.layers[0].mlp.down_proj.get_delta_weight("default")
    kept = load(tmp_path / "small").model.layers[0].mlp.down_proj.weight
    torch.testing.assert_close(
        kept - load(base).model.layers[0].mlp.down_proj.weight, update, atol=1e-7, rtol=0
    )
    small, large = (load(tmp_path / name, torch.bfloat16) for name in ("small", "large"))
    assert "of the adapter's update" in load_notes(small)[0]
    assert (load_notes(large), large.dtype, large.model.rotary_emb.inv_freq.dtype) == (
        [],
        torch.bfloat16,
        torch.float32,
    )


def test_an_adapter_is_identified_by_its_content_and_its_bases(tmp_path, base):
    train(base, lora := tmp_path / "lora")
    model = resolve(lora)
    assert resolve(shutil.copytree(lora, tmp_path / "copy")).fingerprint == model.fingerprint
    train(base, tmp_path / "copy", size=0.06)
    edit(base / "config.json", rms_norm_eps=0.1)
    assert len({model.fingerprint, resolve(lora).fingerprint, resolve(tmp_path / "copy").fingerprint}) == 3
    with pytest.raises(InputError, match="not those that were planned"):
        fetch_model(model)


def test_a_relative_base_is_found_above_the_adapter(tmp_path, base):
    train(base, lora := tmp_path / "runs/lora")
    edit(lora / "adapter_config.json", base_model_name_or_path="./base")
    assert resolve(lora).base.path == str(base)
    shutil.copytree(base, tmp_path / "runs/base")
    with pytest.raises(InputError, match="may be"):
        resolve(lora)


def test_the_adapters_tokenizer_and_template_win_where_it_has_them(tmp_path, base):
    def tokenizer():
        return load_preprocessor(model := resolve(lora), fetch_model(model, False))

    train(base, lora := tmp_path / "lora")
    edit(base / "tokenizer_config.json", chat_template="the base's")
    own = byte_tokenizer()
    own.add_special_tokens({"eos_token": "<|end|>"})
    own.save_pretrained(lora)
    assert (tokenizer().eos_token, tokenizer().chat_template) == ("<|end|>", "the base's")
    assert load(lora).generation_config.eos_token_id == [258, 256]
    (base / "chat_template.jinja").write_text("the base's file")
    edit(lora / "tokenizer_config.json", chat_template="its own")
    assert tokenizer().chat_template == "its own"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"base_model_name_or_path": "/no/such/base"}, "correct base_model_name_or_path"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"task_type": "SEQ_CLS"}, "only causal"),
        ({"peft_type": "PREFIX_TUNING", "num_virtual_tokens": 4}, "cannot be merged"),
        ({"target_modules": ["q_proj"]}, "no place for its .*down_proj"),
        ({"target_modules": ["q_proj", "k_proj", "down_proj"]}, "it lacks .*k_proj"),
        ({"r": 8}, "size mismatch"),
    ],
    ids=str,
)
def test_an_adapter_that_does_not_fit_is_refused(tmp_path, base, change, cause):
    train(base, tmp_path / "lora")
    edit(tmp_path / "lora/adapter_config.json", **change)
    with pytest.raises(InputError, match=cause):
        load(tmp_path / "lora")


def test_added_tokens_without_their_rows_are_refused(tmp_path):
    train(save_model(tmp_path / "base", "llama"), tmp_path / "lora", rows=272)
    path = tmp_path / "lora/adapter_model.safetensors"
    save_file({name: part for name, part in load_file(path).items() if "lm_head" not in name}, path)
    with pytest.raises(InputError, match="adds tokens"):
        load(tmp_path / "lora")


def test_an_adapter_beside_whole_weights_is_not_applied_and_the_row_says_so(tmp_path, base):
    before = logits(load(base))
    train(base, base)
    assert torch.equal(logits(model := load(base)), before)
    assert "is not applied" in load_notes(model)[0]


def test_every_export_of_an_adapter_is_whole_and_keeps_both_licences(tmp_path, base, capsys):
    train(base, lora := tmp_path / "lora", modules_to_save=["lm_head"])
    for folder in (base, lora):
        (folder / "LICENSE").write_text(folder.name)
    (lora / "chat_template.jinja").write_text("its own")
    _, gguf, woq = sweep(tmp_path, lora, {"method": "gguf", "type": "Q8_0"}, {"method": "woq", "bits": 4})
    for format in ("packed", "hf", "compressed-tensors"):
        out = export(tmp_path, woq, format)
        model = (load_quantized if format == "packed" else t.AutoModelForCausalLM.from_pretrained)(out)
        tokenizer = t.AutoTokenizer.from_pretrained(out)
        assert perplexity(model, tokenizer, tmp_path) == pytest.approx(woq.perplexity, rel=1e-3)
        assert (tokenizer.chat_template, list(out.glob("*adapter*"))) == ("its own", [])
    out = export(tmp_path, gguf, "gguf")
    assert {path.name: path.read_text() for path in out.glob("LIC*")} == {
        "LICENSE": "lora",
        "LICENSE-base": "base",
    }
    assert b"its own" in next(out.glob("*.gguf")).read_bytes()
    assert len(list(out.iterdir())) == 6

    edit(base / "config.json", rms_norm_eps=0.1)
    assert command("export", woq.trial_id, tmp_path / "late", "--results", tmp_path / "results")
    assert "or in its base have changed" in capsys.readouterr().err
