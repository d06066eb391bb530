"""Real llama.cpp tokenizes with published tokenizers as its own cases say, and as transformers does."""

import io
import json
import shutil
import struct
import unicodedata

import pytest
import tokenizers
import transformers
from tokenizers import pre_tokenizers as split

from quant.targets.gguf.description import describe
from quant.targets.predictions import TEXT
from tests.llama_cpp import export_unquantized
from tests.llama_server import llama_cpp_source, llama_server, outside
from tests.tiny_tokenizers import PATTERNS, SAMPLES, tiny_tokenizer

slow = pytest.mark.slow
TURNS = [{"role": role, "content": "What's 12 + 345?\n\n    x"} for role in ("user", "assistant", "user")]


def cases(name):
    """llama.cpp's texts, each with the tokens that it must have."""
    stem = llama_cpp_source() / f"models/ggml-vocab-{name}.gguf"
    between = "\n__ggml_vocab_test__\n"
    texts = stem.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(between).split(between)
    tokens = [list(map(int, line.split())) for line in stem.with_suffix(".gguf.out").read_text().splitlines()]
    return dict(zip(texts, tokens, strict=True))


def vocabulary(name):
    """The metadata of one of llama.cpp's vocabulary files. The gguf package takes ten times as long to read it."""
    file = io.BytesIO((llama_cpp_source() / f"models/ggml-vocab-{name}.gguf").read_bytes())

    def number(code):
        return struct.unpack(code, file.read(struct.calcsize(code)))[0]

    def value(kind):
        if kind == 9:
            inner = number("I")
            return [value(inner) for _ in range(number("Q"))]
        return file.read(number("Q")).decode() if kind == 8 else number("BbHhIif?..Qqd"[kind])

    file.seek(16)
    return {value(8).removeprefix("tokenizer.ggml."): value(number("I")) for _ in range(number("Q"))}


def rebuilt(name):
    """The tokenizer that a vocabulary file was made from."""
    found = vocabulary(name)
    typed = list(zip(found["tokens"], found["token_type"], strict=True))
    vocab = {token: index for index, (token, kind) in enumerate(typed) if kind != 5}
    merges = [tuple(merge.split(" ")) for merge in found["merges"]]
    if name == "gemma-4":
        tokenizer = transformers.GemmaTokenizer(vocab=vocab, merges=merges, add_bos_token=True)
    else:
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
        own = split.Split(tokenizers.Regex(PATTERNS[name]), "isolated") if name in PATTERNS else None
        last = split.ByteLevel(add_prefix_space=False, use_regex=own is None)
        backend.pre_tokenizer = split.Sequence([own or split.Digits(individual_digits=True), last])
        end = found["tokens"][found["eos_token_id"]]
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end)
    added = [(token, kind == 3) for token, kind in typed if kind in (3, 4)]
    tokenizer.add_tokens(
        [tokenizers.AddedToken(token, special=special, normalized=False) for token, special in added]
    )
    return tokenizer


def published(name, folder):
    root = outside("QUANTSWEEP_TOKENIZERS", "published tokenizers")
    if name == "tekken":
        # This file leaves its special tokens to mistral-common, and newer ones list them.
        names = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
        special = [{"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(names)]
        content = json.loads((root / "mistral/tekken_240911.json").read_bytes())
        (folder / "tekken.json").write_text(json.dumps(content | {"special_tokens": special}))
        transformers.MistralConfig().save_pretrained(folder)
    elif name == "mixtral":
        shutil.copy(root / "mistral/tokenizer.model.v1", folder / "tokenizer.model")
        template = (
            "{{ m.content + '</s>' if m.role == 'assistant' else ' [INST] ' + m.content + ' [/INST] ' }}"
        )
        settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_bos_token": True}
        settings["chat_template"] = "<s>{% for m in messages %}" + template + "{% endfor %}"
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    else:
        shutil.copytree(root / name, folder, dirs_exist_ok=True)
    return transformers.AutoTokenizer.from_pretrained(folder)


def llama_cpp_tokens(folder, tokenizer, texts, rows=None):
    """Those of each text, and the export's sentences on what differs."""
    if not (folder / "tokenizer.model").exists():
        (folder / "tokenizer.model").touch()  # the tokenizer is handed over, and need not be read twice
    (folder / "tokenizer.json").unlink(missing_ok=True)
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    config = transformers.LlamaConfig(vocab_size=rows or len(tokenizer), tie_word_embeddings=True, **sizes)
    model = transformers.LlamaForCausalLM(config)
    description = describe(model, folder, "F32", tokenizer)
    path = export_unquantized(folder, folder / "model.gguf", model, description)
    assert path.stat().st_size == description.size({})
    with llama_server(path) as ask:
        found = {text: ask("/tokenize", {"content": text})["tokens"] for text in texts}
    return found, " ".join(description.differences)


def unlike_transformers(found, tokenizer):
    return [text for text, ids in found.items() if ids != tokenizer.encode(text, add_special_tokens=False)]


@pytest.mark.parametrize("name", ["gemma-4", "qwen35", "refact", pytest.param("qwen2", marks=slow)])
def test_llama_cpps_vocabularies_pass_its_cases(tmp_path, name):
    """Refact's is defined as Granite 3's is."""
    wanted, tokenizer = cases(name), rebuilt(name)
    found, _ = llama_cpp_tokens(tmp_path, tokenizer, [*wanted, *SAMPLES])
    assert {text: found[text] for text in wanted} == wanted
    assert not unlike_transformers(found, tokenizer)


@slow
def test_llama_3s_tokenizer_passes_its_cases(tmp_path):
    """SmolLM3 has it too."""
    wanted, tokenizer = cases("llama-bpe"), published("llama3_1", tmp_path)
    assert llama_cpp_tokens(tmp_path, tokenizer, wanted)[0] == wanted


def has_marks_or_other_capitals(text):
    return any(unicodedata.category(c) in ("Mn", "Mc", "Lu") and not c.isascii() for c in text)


@pytest.mark.parametrize(
    ("name", "rows", "may_differ", "said"),
    [
        ("gemma3", 262144, lambda text: False, "no row for '<image_soft_token>'"),
        ("tekken", None, has_marks_or_other_capitals, "combining marks"),
        ("gptoss", None, has_marks_or_other_capitals, "combining marks"),
        ("mixtral", None, lambda text: not text.startswith((" ", "<s>")), "before a text"),
    ],
    ids=["gemma3", "tekken", "gptoss", "mixtral"],
)
def test_published_tokenizers_differ_only_as_they_are_said_to(tmp_path, name, rows, may_differ, said):
    """llama.cpp has no tokens for these, so its texts are checked against transformers."""
    tokenizer, texts = (
        published(name, tmp_path),
        [*cases("qwen35"), *SAMPLES, "a" + " " * 70 + "b" + "\n" * 40],
    )
    texts += [f" {text}" for text in texts]
    if tokenizer.chat_template:
        texts.append(tokenizer.apply_chat_template(TURNS, tokenize=False, add_generation_prompt=True))
    found, differences = llama_cpp_tokens(tmp_path, tokenizer, texts, rows)
    unlike = unlike_transformers(found, tokenizer)
    print(f"{name}: {len(unlike)} of {len(found)} texts differ")
    assert [text for text in unlike if not may_differ(text)] == []
    assert said in differences


@slow
def test_a_tekken_that_was_converted_with_llama_3s_pattern_gets_its_own_back(tmp_path):
    tokenizer, texts = published("tekken", tmp_path), ["'The' camelCase o'clock's //\n/", TEXT]
    wanted = {text: tokenizer.encode(text, add_special_tokens=False) for text in texts}
    tokenizer.backend_tokenizer.pre_tokenizer = tiny_tokenizer("llama-bpe").backend_tokenizer.pre_tokenizer
    found, differences = llama_cpp_tokens(tmp_path, tokenizer, texts)
    assert found == wanted and "Llama 3's pattern" in differences
    assert unlike_transformers(found, tokenizer) == texts[:1]  # `verify` runs on the other
