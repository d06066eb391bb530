"""A file holds what llama.cpp's converter would put in it, and llama-server acts on that."""

import json
import os
import subprocess
import sys

import gguf
import pytest
import transformers

from quant.targets.gguf.description import describe
from tests.llama_cpp import export_unquantized, llama_cpp_tokens, load_model, tiny_gguf_model
from tests.llama_server import llama_cpp_source, llama_server
from tests.tiny_tokenizers import write_sentencepiece

CARD = """---
license: other
license_name: tiny-terms
license_link: https://example.com/terms
language:
- en
- no
tags: [chat, größe]
pipeline_tag: text-generation
base_model: acme/Tiny-1.5B-v2
datasets:
- acme/talks
- name: Letters
  author: Acme
---
# Prose
"""
SAMPLING = dict(temperature=0.6, top_k=20, top_p=0.8, min_p=0.02, repetition_penalty=1.05)


def edit(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def fields(path):
    return {key: (field.types, field.contents()) for key, field in gguf.GGUFReader(path).fields.items()}


def described(folder, **options):
    description = describe(load_model(folder), folder, **options)
    return {key: entry.value for key, entry in description.metadata.items()}, description


def exported(folder):
    model = load_model(folder)
    description = describe(model, folder)
    path = export_unquantized(folder, folder / "ours.gguf", model, description)
    assert path.stat().st_size == description.size({})
    return path


def test_the_converter_writes_no_key_that_we_lack(tmp_path):
    source, folder = llama_cpp_source(), tmp_path / "Tiny-Chat-v0.3"
    tiny_gguf_model(folder, "llama", "metaspace")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"pad_token": "<pad>", "sep_token": "<sep>", "mask_token": "<mask>"})
    tokenizer.chat_template = {"default": "{{ messages[0].content }}", "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained(folder)
    edit(folder / "tokenizer_config.json", clean_up_tokenization_spaces=False)
    edit(folder / "generation_config.json", do_sample=True, **SAMPLING)
    (folder / "README.md").write_text(CARD, encoding="utf-8")
    command = [
        sys.executable,
        source / "convert_hf_to_gguf.py",
        folder,
        "--outfile",
        tmp_path / "theirs.gguf",
    ]
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(source / "gguf-py"), *sys.path]),
        "HF_HUB_OFFLINE": "1",
    }
    done = subprocess.run([*command, "--outtype", "f32"], capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr[-3000:]

    theirs, ours = fields(tmp_path / "theirs.gguf"), fields(exported(folder))
    wanted = {key: value for key, value in theirs.items() if key.startswith(("general.", "tokenizer."))}
    assert len(wanted) > 40
    # The converter gives every token of a tokenizer.json one score, so that llama.cpp merges in a wrong order.
    assert set(wanted.pop("tokenizer.ggml.scores")[1]) <= {-1000.0, -10000.0}
    tokens, types = (wanted.pop(f"tokenizer.ggml.{key}")[1] for key in ("tokens", "token_type"))
    own_tokens, own_types = (
        ours[f"tokenizer.ggml.{key}"][1][: len(tokens)] for key in ("tokens", "token_type")
    )
    assert own_tokens == tokens
    # It also takes for special only the tokens that tokenizer_config.json gives a role.
    retyped = {token for token, kind, own in zip(tokens, types, own_types, strict=True) if kind != own}
    assert retyped == {"<unk>", "</s>", "<|im_start|>", "<|im_end|>"}
    assert {key: ours.get(key) for key in wanted} == wanted


def test_llama_server_takes_the_defaults_the_template_and_the_infill_tokens(tmp_path):
    folder = tiny_gguf_model(tmp_path, "llama", "metaspace")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<a>", "<b>", "<c>"], special_tokens=True)
    tokenizer.chat_template = (
        "<s>{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    )
    tokenizer.save_pretrained(folder)
    edit(folder / "tokenizer_config.json", prefix_token="<a>", suffix_token="<b>", middle_token="<c>")
    edit(folder / "generation_config.json", do_sample=True, **SAMPLING)
    chat = [{"role": "user", "content": "it's 12"}]
    with llama_server(exported(folder)) as ask:
        used = ask("/completion", {"prompt": "a", "n_predict": 1})["generation_settings"]
        prompt = ask("/apply-template", {"messages": chat})["prompt"]
        tokens = ask("/tokenize", {"content": prompt, "add_special": True})["tokens"]
        infill = ask("/infill", {"input_prefix": "x", "input_suffix": "y", "n_predict": 1})["prompt"]
    used["repetition_penalty"] = used["repeat_penalty"]
    assert {key: used[key] for key in SAMPLING} == pytest.approx(SAMPLING)
    assert tokens == tokenizer.apply_chat_template(chat)["input_ids"]
    assert infill.endswith("<a>x<b>y<c>")


def test_a_snapshot_is_named_after_its_repository(tmp_path):
    found, _ = described(tiny_gguf_model(tmp_path / "models--acme--Tiny-0.1M-Instruct/snapshots/0a1b2c"))
    names = [
        found[f"general.{key}"] for key in ("name", "organization", "basename", "finetune", "size_label")
    ]
    assert names == ["Tiny 0.1M Instruct", "Acme", "Tiny", "Instruct", "0.1M"]


@pytest.mark.parametrize("kind", ["phi3", "gpt-2"])
def test_a_name_neither_brings_nor_loses_phi_3s_stripping(tmp_path, kind):
    """Under a name with phi3 in it, llama.cpp crashes on a vocabulary that lacks Phi-3's tokens."""
    folder = tiny_gguf_model(tmp_path, "llama", kind)
    (folder / "README.md").write_text(f"---\nname: {'mine' if kind == 'phi3' else 'Dolphi3 of Phi-3'}\n---\n")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert (
        llama_cpp_tokens(exported(folder), "a<|im_end|>\n\nb") == tokenizer("a<|im_end|>\n\nb")["input_ids"]
    )


@pytest.mark.parametrize(
    ("card", "wanted", "warns"),
    [
        (
            b"---\nlicense: [mit, other]\nversion: 1.10\n---\n",
            {"license": "mit,other", "version": "1.10"},
            False,
        ),
        (b"\xef\xbb\xbf---\r\nlicense: mit\r\n---\r\n", {"license": "mit"}, False),
        (
            b"---\nlicense:\nname: {a: b}\ntags: [[1], 2, null]\nbase_model: [[x], -, /]\n---",
            {"tags": ["2"]},
            False,
        ),
        (b"---\n- a list\n---\n", {}, False),
        (b"---\nlicense: [mit\n---\n", {}, True),
        (b"\xff\xfe", {}, True),
    ],
)
def test_an_odd_card_does_not_stop_the_export(tmp_path, card, wanted, warns):
    (tiny_gguf_model(tmp_path / "mine") / "README.md").write_bytes(card)
    found = {
        key.removeprefix("general."): value for key, (_, value) in fields(exported(tmp_path / "mine")).items()
    }
    assert {key: found[key] for key in ("license", "version", "tags") if key in found} == wanted
    assert found["name"] == "Mine"
    assert bool(described(tmp_path / "mine")[1].differences) == warns


def test_settings_that_are_no_numbers_are_named_and_left_out(tmp_path):
    folder = tiny_gguf_model(tmp_path)
    model = load_model(folder)
    settings = dict(temperature="hot", top_k=20.0, top_p=None, mirostat=2**40, suppress_tokens=[5, 9999])
    edit(folder / "generation_config.json", **settings)
    description = describe(model, folder)
    found = {key: entry.value for key, entry in description.metadata.items()}
    assert {key: value for key, value in found.items() if "sampling" in key} == {"general.sampling.top_k": 20}
    assert found["tokenizer.ggml.suppress_tokens"] == [5]
    assert [sentence.split("`")[1] for sentence in description.differences] == ["temperature", "mirostat"]
    assert export_unquantized(
        folder, folder / "ours.gguf", model, description
    ).stat().st_size == description.size({})


def test_markup_is_hidden_unless_llama_server_parses_it(tmp_path):
    folder = tiny_gguf_model(tmp_path, "llama", "gemma4")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<|fim_prefix|>", "<tool_call>"])
    tokenizer.save_pretrained(folder)
    found, _ = described(folder)
    types = dict(zip(found["tokenizer.ggml.tokens"], found["tokenizer.ggml.token_type"], strict=True))
    names = [gguf.TokenType(types[token]).name for token in ("<|fim_prefix|>", "<tool_call>", "<|channel>")]
    assert names == ["CONTROL", "USER_DEFINED", "USER_DEFINED"]
    assert found["tokenizer.ggml.fim_pre_token_id"] == tokenizer.convert_tokens_to_ids("<|fim_prefix|>")


def test_a_processors_chat_template_is_kept(tmp_path):
    (tiny_gguf_model(tmp_path) / "chat_template.json").write_text('{"chat_template": "{{ messages }}"}')
    assert described(tmp_path)[0]["tokenizer.chat_template"] == "{{ messages }}"


def test_a_bare_file_has_nothing_of_the_card_or_the_defaults(tmp_path):
    folder = tiny_gguf_model(tmp_path, "qwen2")
    before, _ = described(folder, bare=True)
    (folder / "README.md").write_text(CARD, encoding="utf-8")
    edit(folder / "generation_config.json", do_sample=True, **SAMPLING)
    assert described(folder, bare=True)[0] == before
    assert before["general.name"] == "quantsweep export" and "tokenizer.ggml.normalizer.nfc" not in before


def test_a_lone_tokenizer_model_gives_sentencepieces_tokens(tmp_path):
    import sentencepiece

    folder = tiny_gguf_model(tmp_path, "llama", bos_token_id=1, eos_token_id=2)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}'
    )
    write_sentencepiece(folder / "tokenizer.model", ["▁t", "he", "an", "▁a", "▁the", *"▁aehnt"])
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    assert llama_cpp_tokens(exported(folder), "the ant, then é") == [1, *theirs.encode("the ant, then é")]


@pytest.mark.parametrize(("folder", "name", "bases"), [("mine", "Mine", 1), ("Tiny-v2", "Tiny v2", None)])
def test_a_fine_tune_is_not_named_after_the_model_that_it_was_loaded_from(tmp_path, folder, name, bases):
    edit(tiny_gguf_model(tmp_path / folder) / "config.json", _name_or_path="acme/Tiny-v2")
    found, _ = described(tmp_path / folder)
    assert (found["general.name"], found.get("general.base_model.count")) == (name, bases)
    assert found.get("general.organization") == (None if bases else "Acme")
