"""Real llama.cpp tokenizes as transformers does, and tokenizers that it cannot follow are refused."""

import dataclasses
import json
import re

import gguf
import pytest
import transformers

from quant.errors import InputError
from quant.targets.gguf.description import check_exportable, describe
from quant.targets.gguf.spaces import as_prompt
from tests.llama_cpp import (
    ARCHITECTURES,
    SAMPLES,
    export_unquantized,
    llama_cpp_tokens,
    load_model,
    run_on_text,
    sample_text,
    tiny_gguf_model,
)
from tests.tiny_tokenizers import tiny_tokenizer

PLAIN = "\n".join([*SAMPLES, sample_text(seed=2, words=300)])
WITHOUT_MARKS = PLAIN.replace("हिन्दी", "camelCase HTTPServer")
CHAT = "<|im_start|>user\nHi <think> there<|im_end|>\n<|im_start|> bot</s>  x<|endoftext|> y<s><think>z"
PRE = "tokenizer.ggml.pre"


def exported(folder):
    """The description, the file and the tokenizer."""
    model = load_model(folder)
    description = describe(model, folder)
    path = export_unquantized(folder, folder / "model.gguf", model, description)
    assert path.stat().st_size == description.size({})
    return description, path, transformers.AutoTokenizer.from_pretrained(folder)


def edit(path, change):
    content = json.loads(path.read_text(encoding="utf-8"))
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("architecture", "kind"), [*ARCHITECTURES.items(), ("llama", "smollm"), ("phi3", "dbrx")]
)
def test_llama_cpp_gives_the_same_tokens(tmp_path, architecture, kind):
    description, path, tokenizer = exported(tiny_gguf_model(tmp_path, architecture, kind))
    assert description.metadata[PRE].value == ("default" if kind in ("sentencepiece", "phi3") else kind)
    for text in (PLAIN + CHAT, " " + CHAT):
        assert llama_cpp_tokens(path, text) == tokenizer(text)["input_ids"]


@pytest.mark.parametrize(
    ("kind", "pre"),
    [
        *[("qwen35", "qwen35"), ("tekken", "tekken"), ("gpt-4o", "gpt-4o"), ("phi4", "gpt-4o")],
        *[("smollm3", "llama-bpe"), ("gemma3", "default"), ("gemma4", "default")],
    ],
)
def test_newer_tokenizers_give_the_same_tokens(tmp_path, kind, pre):
    description, path, tokenizer = exported(tiny_gguf_model(tmp_path, "llama", kind))
    assert description.metadata[PRE].value == pre
    by_case = pre in ("tekken", "gpt-4o")
    assert any("case changes" in sentence for sentence in description.differences) == by_case
    text = (WITHOUT_MARKS if by_case else PLAIN) + "<|im_start|>user\nHi<|im_end|><s>a<think>b"
    assert llama_cpp_tokens(path, text) == tokenizer(text)["input_ids"]


@pytest.mark.parametrize(("kind", "side"), [("phi4", "after"), ("gpt-2", "before")])
def test_whitespace_that_llama_cpp_keeps_is_named(tmp_path, kind, side):
    folder = tiny_gguf_model(tmp_path, "llama", kind)
    edit(folder / "tokenizer.json", lambda spec: spec["added_tokens"][-1].update(lstrip=side == "before"))
    description, path, tokenizer = exported(folder)
    assert llama_cpp_tokens(path, "a <think> b") != tokenizer("a <think> b")["input_ids"]
    assert f"drops whitespace {side} " in description.differences[-1]


@pytest.mark.parametrize(
    ("kind", "other"),
    [
        *[("gpt-2", "smollm"), ("llama-bpe", "qwen2"), ("dbrx", "gpt-2")],
        *[("qwen35", "qwen2"), ("tekken", "gpt-2"), ("gpt-4o", "dbrx")],
    ],
)
def test_a_wrong_pre_tokenizer_is_noticed(tmp_path, kind, other):
    right, path, tokenizer = exported(tiny_gguf_model(tmp_path, "llama", kind))
    metadata = {**right.metadata, PRE: gguf.GGUFValue(other, gguf.GGUFValueType.STRING)}
    export_unquantized(tmp_path, path, description=dataclasses.replace(right, metadata=metadata))
    text = WITHOUT_MARKS if kind in ("tekken", "gpt-4o") else PLAIN
    assert llama_cpp_tokens(path, text) != tokenizer(text)["input_ids"]


def test_metaspace_differs_only_as_it_is_said_to(tmp_path):
    description, path, tokenizer = exported(tiny_gguf_model(tmp_path, "llama", "metaspace"))
    assert llama_cpp_tokens(path, PLAIN) == tokenizer(PLAIN)["input_ids"]
    assert llama_cpp_tokens(path, "ba<|im_end|>ko") == tokenizer("ba<|im_end|> ko")["input_ids"]
    [sentence] = description.differences
    assert "after each special token" in sentence


CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
MIXTRAL = (
    "<s>{% for m in messages %}"
    "{{ ' [INST] ' + m.content + ' [/INST]' if loop.index % 2 else ' ' + m.content + '</s>' }}{% endfor %}"
)
ZEPHYR = "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}</s>\n{% endfor %}"
TURNS = [{"role": role, "content": "it's 12"} for role in ("user", "assistant") * 2]


def with_template(folder, template, where="first"):
    tiny_gguf_model(folder, "llama", "metaspace")
    edit(folder / "tokenizer.json", lambda spec: spec["pre_tokenizer"].update(prepend_scheme=where))
    (folder / "chat_template.jinja").write_text(template)
    return exported(folder)


@pytest.mark.parametrize("where", ["first", "always"])
@pytest.mark.parametrize("template", [CHATML, MIXTRAL], ids=["chatml", "mixtral"])
def test_a_sentencepiece_chat_has_the_tokens_that_it_was_trained_on(tmp_path, template, where):
    description, path, tokenizer = with_template(tmp_path, template, where)
    chat = tokenizer.apply_chat_template(TURNS, tokenize=False)
    assert llama_cpp_tokens(path, chat) == tokenizer(chat)["input_ids"]
    assert "the tokens that transformers does" in description.differences[0]
    assert llama_cpp_tokens(path, as_prompt(path, PLAIN)) == tokenizer(PLAIN)["input_ids"]


def test_a_chat_that_starts_with_plain_text_lacks_one_space(tmp_path):
    description, path, tokenizer = with_template(tmp_path, ZEPHYR)
    chat = tokenizer.apply_chat_template(TURNS, tokenize=False)
    assert llama_cpp_tokens(path, chat) != tokenizer(chat)["input_ids"] == llama_cpp_tokens(path, f" {chat}")
    assert "by 1 of its spaces" in description.differences[0]


def test_a_template_that_fails_leaves_plain_text_exact(tmp_path):
    _, path, tokenizer = with_template(tmp_path, "{{ raise_exception('only tools') }}")
    assert llama_cpp_tokens(path, PLAIN) == tokenizer(PLAIN)["input_ids"]


def test_a_token_for_a_run_of_spaces_is_found_and_printed_as_spaces(tmp_path):
    folder = tiny_gguf_model(tmp_path, "llama", "gemma3")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([transformers.AddedToken("▁" * 9, normalized=False)])
    tokenizer.save_pretrained(folder)
    description, path, _ = exported(folder)
    [run] = tokenizer.convert_tokens_to_ids(["▁" * 9])
    assert description.metadata["tokenizer.ggml.tokens"].value[run] == " " * 9
    assert llama_cpp_tokens(path, "a" + " " * 9)[-1] == run


def test_added_tokens_without_a_row_are_left_out(tmp_path):
    tokenizer = tiny_tokenizer("gpt-2")
    folder = tiny_gguf_model(tmp_path, "llama", "gpt-2", vocab_size=len(tokenizer))
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(folder)
    check_exportable(folder)
    description, path, _ = exported(folder)
    assert "tokenizer.ggml.padding_token_id" not in description.metadata
    assert llama_cpp_tokens(path, PLAIN) == tokenizer(PLAIN)["input_ids"]
    assert "no row for '[PAD]'" in description.differences[0]


@pytest.mark.parametrize(
    ("kind", "rows", "cause"), [("gpt-2", 700, "no end-of-text"), ("tekken", 701, "starts each")]
)
def test_a_token_that_every_text_needs_must_have_a_row(tmp_path, kind, rows, cause):
    folder = tiny_gguf_model(tmp_path, "llama", kind, vocab_size=rows)
    with pytest.raises(InputError, match=cause):
        describe(load_model(folder), folder)


def test_a_tokenizer_without_a_space_prefix_is_exact(tmp_path):
    folder = tiny_gguf_model(tmp_path, "llama", "metaspace")
    edit(folder / "tokenizer.json", lambda spec: spec["pre_tokenizer"].update(prepend_scheme="never"))
    description, path, tokenizer = exported(folder)
    assert llama_cpp_tokens(path, PLAIN + CHAT) == tokenizer(PLAIN + CHAT)["input_ids"]
    assert not description.differences


def test_a_tokenizer_as_converted_from_a_sentencepiece_model_is_exact(tmp_path):
    def convert(spec):
        patterns = [({"String": " "}, "▁"), ({"Regex": r"\A▁"}, "▁▁")]
        steps = [{"type": "Replace", "pattern": old, "content": new} for old, new in patterns]
        spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
        spec["pre_tokenizer"]["prepend_scheme"] = "always"

    edit(tiny_gguf_model(tmp_path, "mistral", "metaspace") / "tokenizer.json", convert)
    description, path, tokenizer = exported(tmp_path)
    assert llama_cpp_tokens(path, f" {PLAIN}{CHAT}") == tokenizer(f" {PLAIN}{CHAT}")["input_ids"]
    assert not description.differences


def test_nfc_differs_only_as_it_is_said_to(tmp_path):
    description, path, tokenizer = exported(tiny_gguf_model(tmp_path, "qwen2"))
    assert llama_cpp_tokens(path, "cafe\u0301") != tokenizer("cafe\u0301")["input_ids"]
    [sentence] = description.differences
    assert "NFC" in sentence


def test_a_tokenizer_in_gpt2s_older_files_is_exported(tmp_path):
    folder = tiny_gguf_model(tmp_path, "gpt2")
    transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    check_exportable(folder)
    _, path, tokenizer = exported(folder)
    assert llama_cpp_tokens(path, PLAIN) == tokenizer(PLAIN)["input_ids"]
    (folder / "merges.txt").unlink()
    with pytest.raises(InputError, match="holds no tokenizer"):
        check_exportable(folder)


def test_the_vocabulary_has_a_typed_token_for_each_row(tmp_path):
    _, path, _ = exported(tiny_gguf_model(tmp_path, "mistral"))
    fields = gguf.GGUFReader(path).fields
    tokens, types = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type"))
    kinds = {token: gguf.TokenType(kind).name for token, kind in zip(tokens, types, strict=True)}
    assert len(kinds) == 736
    expected = {"<unk>": "UNKNOWN", "<s>": "CONTROL", "<0x0A>": "BYTE", "a": "NORMAL"}
    assert kinds.items() >= (expected | {"<think>": "USER_DEFINED", "[PAD735]": "UNUSED"}).items()


def test_generation_stops_at_each_end_token(tmp_path):
    folder = tiny_gguf_model(tmp_path, "llama")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ends = tokenizer.convert_tokens_to_ids(
        ["<|im_end|>", "<|im_start|>", "<think>", "<|endoftext|>", *"dcba"]
    )
    edit(folder / "generation_config.json", lambda config: config.update(eos_token_id=ends))
    description, path, _ = exported(folder)
    log = run_on_text("llama-tokenize", path, "a").stderr
    stops = {int(index) for index in re.findall(r"EOG token\s*= (\d+)", log)}
    assert stops >= set(ends[:-1])
    assert description.differences == ("llama.cpp does not stop generating at 'a'.",)


@pytest.mark.parametrize("named", [False, True])
def test_chat_templates_are_kept(tmp_path, named):
    folder = tiny_gguf_model(tmp_path, "qwen2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    default = "{% for m in messages %}«{{ m.content }}»\n{% endfor %}"
    others = {"rag": "{{ documents }}", "tool_use": "{{ tools }}"} if named else {}
    tokenizer.chat_template = {"default": default, **others} if named else default
    tokenizer.save_pretrained(folder)
    fields = gguf.GGUFReader(exported(folder)[1]).fields
    assert fields["tokenizer.chat_template"].contents() == default
    if named:
        assert fields["tokenizer.chat_templates"].contents() == list(others)
        assert {name: fields[f"tokenizer.chat_template.{name}"].contents() for name in others} == others


def split_step(**settings):
    return lambda spec: spec["pre_tokenizer"]["pretokenizers"][0].update(settings)


def unmerged_token(spec):
    del spec["model"]["merges"][-1]


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("dbrx", split_step(pattern={"Regex": r"\w+"}), r"splits text at \\w\+"),
        ("tekken", split_step(pattern={"Regex": r"\p{Lu}\p{Ll}*"}), "is not GPT-2's"),
        ("gpt-4o", unmerged_token, "ignore_merges"),
        ("dbrx", split_step(behavior="MergedWithNext"), "has a step"),
        ("smollm", split_step(individual_digits=False), "has a step"),
        ("gpt-2", split_step(add_prefix_space=True), "add_prefix_space"),
        ("gpt-2", lambda spec: spec.update(normalizer={"type": "Lowercase"}), "Lowercase"),
        ("gpt-2", lambda spec: spec["model"].update(dropout=0.1), "dropout"),
        (
            "gpt-2",
            lambda spec: (spec["model"].update(ignore_merges=True), unmerged_token(spec)),
            "ignore_merges",
        ),
        (
            "gpt-2",
            lambda spec: spec["added_tokens"][-1].update(single_word=True),
            "'<think>' sets `single_word`",
        ),
        ("sentencepiece", lambda spec: spec["model"].update(byte_fallback=False), "for each byte"),
        ("sentencepiece", lambda spec: spec.update(normalizer={"type": "NFKC"}), "NFKC"),
        ("sentencepiece", unmerged_token, "no merge"),
        ("metaspace", lambda spec: spec["pre_tokenizer"].update(split=True), "merge across"),
    ],
)
def test_tokenizers_that_llama_cpp_lacks_are_refused(tmp_path, kind, change, cause):
    folder = tiny_gguf_model(tmp_path, "llama", kind)
    edit(folder / "tokenizer.json", change)
    with pytest.raises(InputError, match=cause):
        check_exportable(folder)
    with pytest.raises(InputError, match=cause):
        describe(load_model(folder), folder)


def test_a_tokenizer_of_whole_words_is_refused(llama_dir):
    with pytest.raises(InputError, match="tokenizer is WordLevel"):
        check_exportable(llama_dir)


def test_two_tokens_before_each_text_are_refused(tmp_path):
    folder = tiny_gguf_model(tmp_path, "llama")
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    edit(folder / "tokenizer.json", lambda spec: spec["post_processor"]["single"].insert(0, start))
    with pytest.raises(InputError, match="only one BOS"):
        describe(load_model(folder), folder)
