"""Tiny tokenizers, each defined as a family of published ones is."""

import functools
import json
import random
import struct

from tests.tiny import WORDS

# The kind of tokenizer that each family's published models have.
KINDS = {
    "Qwen3": "qwen2",
    "Qwen3.5": "qwen35",
    "Gemma 3": "gemma3",
    "Gemma 4": "gemma4",
    "Mixtral": "metaspace",
    "Mistral Nemo, Small and Ministral": "tekken",
    "Phi-4-mini": "phi4",
    "GPT-OSS": "gpt-4o",
    "SmolLM3": "smollm3",
    "Granite 3": "smollm",
    "Granite 4": "dbrx",
}
SAMPLES = [
    "In 1984 there were 1234567 of them,  12 at $3.50 and   007 more; ½ of x² is ٣٤.",
    "I'm sure they've said it's Tom's, but WE'LL see, and you'd say he'S o'clock.",
    "two  spaces,   three,\ta tab \n a line\n\n\nand\r\nanother  \n\n    indented:\n\t\tend   ",
    "日本語のテキストと中文，한국어 문장。Привет, мир! café naïve ß हिन्दी",
    "Emoji 🙂🙂 👩‍👩‍👧 🇫🇷 and signs ≤ → … “quoted” (a+b)*c == d_e //\n#!/bin/sh \\n",
]
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN35 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BY_CASE = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+SUFFIX"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*SUFFIX"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT4O = _BY_CASE.replace("SUFFIX", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?")
PATTERNS = {
    "qwen2": _LLAMA3.replace("{1,3}", ""),
    "qwen35": _QWEN35,
    "tekken": _BY_CASE.replace("SUFFIX", "").replace("{1,3}", ""),
    "gpt-4o": _GPT4O,
    "phi4": _GPT4O,
}
_GEMMAS = ("gemma3", "gemma4")
_PIECES = ("sentencepiece", "metaspace", "phi3", *_GEMMAS)


def sample_text(seed=0, words=2500):
    """Made-up words, with numbers and punctuation."""
    rng = random.Random(seed)
    drawn = rng.choices([*WORDS, "12", "1984", "it's"], k=words)
    return "".join(word + rng.choice([" "] * 8 + [", ", ".\n"]) for word in drawn).strip()


@functools.cache
def _trained(kind):
    """A tokenizer.json. Its training text has the samples, so that a wrong split changes their tokens."""
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, trainers
    from tokenizers import pre_tokenizers as split

    tokenizer = Tokenizer(models.BPE(ignore_merges=kind in ("llama-bpe", "smollm3", "tekken", "gpt-4o")))
    corpus = [*sample_text().split("\n"), *SAMPLES[:3] * 30, SAMPLES[3][:20]]
    if kind in ("qwen35", "tekken", "gpt-4o", "phi4"):
        corpus += ["camelCase HTTPServer a//\n/b हिन्दी"] * 60
    if kind in _PIECES:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        settings = dict(vocab_size=700, special_tokens=reserved, max_token_length=6, show_progress=False)
        tokenizer.train_from_iterator(corpus, trainers.BpeTrainer(**settings))
        spec = json.loads(tokenizer.to_str())
        spec["added_tokens"] = spec["added_tokens"][:3]
        spec["model"] |= {"byte_fallback": True, "unk_token": "<unk>", "fuse_unk": True}
        return json.dumps(spec)
    pattern = Regex(PATTERNS.get(kind, _LLAMA3))
    own_pattern = kind in ("gpt-2", "smollm")
    first = [split.Digits(individual_digits=True)] if kind == "smollm" else []
    if not own_pattern:
        first += [
            split.Split(pattern, "removed", invert=True)
            if kind == "phi4"
            else split.Split(pattern, "isolated")
        ]
    # Trained without splitting, it has merges that only the right pre-tokenizer keeps from being used.
    tokenizer.pre_tokenizer = split.ByteLevel(add_prefix_space=False, use_regex=False)
    settings = dict(vocab_size=700, initial_alphabet=split.ByteLevel.alphabet(), max_token_length=6)
    tokenizer.train_from_iterator(corpus, trainers.BpeTrainer(**settings, show_progress=False))
    last = split.ByteLevel(add_prefix_space=False, use_regex=own_pattern)
    tokenizer.pre_tokenizer = split.Sequence([*first, last])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer.to_str()


def tiny_tokenizer(kind):
    """A tokenizer of about 700 tokens, with two special tokens for chats and one ordinary added token.

    For byte-level BPE, `kind` is gpt-2, smollm, qwen2, qwen35, dbrx, llama-bpe, smollm3 (which adds no BOS), tekken,
    gpt-4o or phi4 (whose tokens strip whitespace). For SentencePiece's BPE it is sentencepiece, metaspace (as
    transformers builds it for Llama 2), phi3 (which strips too), gemma3 (with tokens for runs of whitespace) or gemma4.
    """
    import transformers
    from tokenizers import AddedToken, Tokenizer, decoders, normalizers, pre_tokenizers, processors

    backend = Tokenizer.from_str(_trained(kind))
    pieces = backend.model.byte_fallback
    if kind == "metaspace":
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if kind in _GEMMAS:
        backend.normalizer = normalizers.Replace(" ", "▁")
        backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    if kind in ("qwen2", "qwen35"):
        backend.normalizer = normalizers.NFC()
    if pieces:
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * (kind not in _GEMMAS))
    added = functools.partial(AddedToken, normalized=False, rstrip=kind in ("phi3", "phi4"))
    backend.add_special_tokens([AddedToken("<|endoftext|>", normalized=False), "<s>"])
    backend.add_special_tokens([added(name) for name in ("</s>", "<|im_start|>", "<|im_end|>")])
    backend.add_tokens([added("<think>")])
    if kind == "gemma3":
        backend.add_tokens([added("\n"), added("\n\n")])
    if kind == "gemma4":
        backend.add_special_tokens([added("<|channel>"), added("<channel|>")])
    if pieces or kind in ("llama-bpe", "tekken"):
        start = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=start)
    special = dict(bos_token="<s>", eos_token="<|endoftext|>", unk_token="<unk>" if pieces else None)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def write_sentencepiece(path, words, add_prefix=True):
    """Writes a tokenizer.model for BPE with three special tokens, 256 bytes, and the words from best to worst."""

    def field(number, data):
        return bytes([number << 3 | 2, len(data)]) + data

    pieces = [("<unk>", 0, 2), ("<s>", 0, 3), ("</s>", 0, 3), *((f"<0x{n:02X}>", 0, 6) for n in range(256))]
    pieces += [(word, -rank, 1) for rank, word in enumerate(words)]
    listed = (
        field(1, text.encode()) + struct.pack("<BfBB", 0x15, score, 0x18, kind)
        for text, score, kind in pieces
    )
    trainer = b"\x18\x02\x98\x02\x01"  # model_type: BPE, byte_fallback: true
    normalizer = field(1, b"identity") + bytes([0x18, add_prefix, 0x20, 0])  # and all spaces are kept
    path.write_bytes(b"".join(field(1, each) for each in listed) + field(2, trainer) + field(3, normalizer))
