"""Which of llama.cpp's tokenizers cuts text as a given one does.

A `spec` here is the content of a tokenizer.json.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from quant.targets.gguf.architectures import refusal

Spec = Mapping[str, Any]
Pair = tuple[str, str]

SPACE = "▁"
BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_DIGIT = r"\p{N}"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_QWEN2 = "|".join([_SUFFIX, _LEAD + r"\p{L}+", _DIGIT, _SIGNS + r"[\r\n]*", _SPACES])
_QWEN35 = "|".join([_SUFFIX, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES])
_LLAMA3 = "|".join([_SUFFIX, _LEAD + r"\p{L}+", _DIGIT + "{1,3}", _SIGNS + r"[\r\n]*", _SPACES])
_TEKKEN = "|".join([*_CASED, _DIGIT, _SIGNS + r"[\r\n/]*", _SPACES])
_GPT4O = "|".join(
    [*(f"{word}{_SUFFIX}?" for word in _CASED), _DIGIT + "{1,3}", _SIGNS + r"[\r\n/]*", _SPACES]
)
# For the patterns that split the text in turn, `tokenizer.ggml.pre` by whether a word that is in the
# vocabulary is taken whole, without merging (`ignore_merges`).
_PRE_TOKENIZERS: dict[tuple[str, ...], dict[bool, str]] = {
    (_GPT2,): {False: "gpt-2"},
    (_DIGIT, _GPT2): {False: "smollm"},
    (_QWEN2,): {False: "qwen2"},
    (_QWEN35,): {False: "qwen35"},
    (_LLAMA3,): {False: "dbrx", True: "llama-bpe"},
    (_TEKKEN,): {True: "tekken"},
    (_GPT4O,): {False: "gpt-4o"},
}
_BY_CASE = (
    "Its tokenizer splits words where their case changes, and llama.cpp knows the case of ASCII letters only, so "
    "it can split a word with other capitals differently. Older builds, such as 9222, also cut words at combining "
    "marks, which changes the tokens of Hindi, Thai and other scripts that use them."
)
_MISCONVERTED = (
    "Its tokenizer.json has Mistral's Tekken vocabulary with Llama 3's pattern. The scores were measured so, and "
    "the file has Tekken's own pattern, which splits a few words differently."
)
_NFC = (
    "llama.cpp does not normalize text to NFC, as this tokenizer does, so it tokenizes text in another "
    "form, such as a letter followed by a combining accent, differently."
)
_PREPEND = {"type": "Prepend", "prepend": SPACE}
_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
# transformers adds this when it converts a tokenizer.model, so that a leading space gets a prefix too.
_DOUBLE_FIRST = {"type": "Replace", "pattern": {"Regex": rf"\A{SPACE}"}, "content": 2 * SPACE}
# Gemma's splits at spaces after it has marked them all, which does nothing.
_AT_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
_PHI3_UNSTRIPPED = {"<unk>", "<s>", "<|endoftext|>"}


@dataclass(frozen=True)
class Scheme:
    """One of llama.cpp's tokenizers, with its settings."""

    model: str  # "gpt2" is byte-level BPE, and "llama" is SentencePiece's BPE
    pre: str = "default"
    add_space_prefix: bool = False
    prepend_scheme: str | None = None  # where Metaspace puts a space, if llama.cpp cannot do quite the same
    nfc: bool = False
    strips_as_phi3: bool = False
    scores: Mapping[str, float] = field(default_factory=dict, repr=False)
    differences: tuple[str, ...] = ()


def recognize(spec: Spec) -> Scheme:
    """The scheme that gives this tokenizer's tokens, found from its structure and never from its name."""
    model = spec["model"]
    kind = model.get("type") or ("BPE" if "merges" in model else "of another kind")
    if kind != "BPE":
        raise refusal(f"its tokenizer is {kind}, and the export covers byte-level and SentencePiece BPE")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise refusal(f"its tokenizer sets `{key}`, which llama.cpp's cannot do")
    if not model["merges"]:
        raise refusal("its tokenizer has no merges, and llama.cpp needs at least one")
    normalizers = list(_steps(spec.get("normalizer"), "normalizers"))
    splitters = list(_steps(spec.get("pre_tokenizer"), "pretokenizers"))
    byte_level = any(step["type"] == "ByteLevel" for step in splitters)
    scheme = (_byte_level if byte_level else _sentencepiece)(spec, normalizers, splitters)
    as_phi3, kept_spaces = _stripping(spec)
    return replace(scheme, strips_as_phi3=as_phi3, differences=(*scheme.differences, *kept_spaces))


def as_trained(spec: Spec) -> Scheme:
    """As `recognize`, but with Tekken's own pattern where a conversion gave its vocabulary Llama 3's."""
    scheme, vocabulary = recognize(spec), spec["model"]["vocab"]
    # Tekken has a thousand special tokens, and then the bytes in their order.
    if scheme.pre == "llama-bpe" and [vocabulary.get(token) for token in ("[INST]", "Ā", "a")] == [
        3,
        1000,
        1097,
    ]:
        return replace(scheme, pre="tekken", differences=(*scheme.differences, _MISCONVERTED, _BY_CASE))
    return scheme


def merges(spec: Spec) -> list[Pair]:
    """The merges, from the first to be applied to the last."""
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in spec["model"]["merges"])
    return [(left, right) for left, right in pairs]


def _steps(step: Spec | None, key: str) -> Iterator[Spec]:
    if step and step["type"] == "Sequence":
        for inner in step[key]:
            yield from _steps(inner, key)
    elif step:
        yield step


def _byte_level(spec: Spec, normalizers: list[Spec], splitters: list[Spec]) -> Scheme:
    for step in normalizers:
        if step["type"] != "NFC":
            raise refusal(f"its tokenizer normalizes text with {step['type']}, which llama.cpp does not do")
    *before, last = splitters
    if last["type"] != "ByteLevel":
        raise refusal(f"its pre-tokenizer applies {last['type']} after ByteLevel, which llama.cpp cannot do")
    if last.get("add_prefix_space"):
        raise refusal("its byte-level tokenizer sets `add_prefix_space`, which llama.cpp's cannot do")
    patterns = (*map(_pattern, before), *([_GPT2] if last.get("use_regex", True) else []))
    if patterns not in _PRE_TOKENIZERS:
        raise refusal(
            "its pre-tokenizer is not GPT-2's, SmolLM's, Qwen2's, Qwen3.5's, Llama 3's, Tekken's or GPT-4o's; "
            f"it splits text at {' and then '.join(patterns) or 'nothing'}"
        )
    model, names = spec["model"], _PRE_TOKENIZERS[patterns]
    if model.get("unk_token") and sum(len(token) == 1 for token in model["vocab"]) < 256:
        raise refusal("its tokenizer turns some bytes into an unknown token, and llama.cpp would drop them")
    whole = bool(model.get("ignore_merges"))
    if whole not in names:
        _check_merges_suffice(spec)
    differences = [_NFC] * bool(normalizers) + [_BY_CASE] * (patterns[0] in (_TEKKEN, _GPT4O))
    pre = names.get(whole) or names[not whole]
    return Scheme("gpt2", pre, nfc=bool(normalizers), differences=tuple(differences))


def _pattern(step: Spec) -> str:
    """The regular expression whose matches a step isolates."""
    if step["type"] == "Digits" and step.get("individual_digits"):
        return _DIGIT
    if step["type"] == "Split" and "Regex" in step["pattern"]:
        pattern = step["pattern"]["Regex"]
        matches_everything = (pattern,) in _PRE_TOKENIZERS
        keeps_only_matches = step["behavior"] == "Removed" and step.get("invert")
        if step["behavior"] == "Isolated" or (keeps_only_matches and matches_everything):
            return pattern
    raise refusal(f"its pre-tokenizer has a step that llama.cpp's lack: {step!r:.200}")


def _sentencepiece(spec: Spec, normalizers: list[Spec], splitters: list[Spec]) -> Scheme:
    model = spec["model"]
    if not model.get("byte_fallback") or not model["vocab"].keys() >= BYTE_TOKENS:
        raise refusal("its tokenizer is neither byte-level nor has a token for each byte to fall back on")
    if splitters == [_AT_SPACES] and _MARK in normalizers:
        splitters = []
    prefix, prepend_scheme = _space_prefix(spec, normalizers, splitters)
    differences = []
    if prefix and normalizers and any(token.get("normalized") for token in spec.get("added_tokens", ())):
        differences.append(
            "transformers looks for some of this tokenizer's added tokens after it has marked the spaces, and "
            "llama.cpp does so before, so the two can differ in the spaces next to those tokens."
        )
    if model.get("ignore_merges"):
        _check_merges_suffice(spec)
    return Scheme(
        "llama",
        add_space_prefix=prefix,
        prepend_scheme=prepend_scheme,
        scores=_scores(spec),
        differences=tuple(differences),
    )


def _space_prefix(spec: Spec, normalizers: list[Spec], splitters: list[Spec]) -> tuple[bool, str | None]:
    """Whether a space is put before the text, and Metaspace's scheme if it is not SentencePiece's own."""
    if not splitters and normalizers in ([_PREPEND, _MARK], [_MARK, _PREPEND], [_MARK]):
        return _PREPEND in normalizers, None
    if [(step["type"], step.get("replacement")) for step in splitters] == [("Metaspace", SPACE)]:
        step = splitters[0]
        if step.get("split", True) and any(SPACE in token[1:] for token in _ordinary_tokens(spec)):
            raise refusal("its tokenizer splits text at spaces, and llama.cpp's would merge across them")
        where = step.get("prepend_scheme", "always") if step.get("add_prefix_space", True) else "never"
        if where == "always" and normalizers == [_MARK, _DOUBLE_FIRST]:
            return True, None
        if normalizers in ([], [_MARK]):
            return (False, None) if where == "never" else (True, where)
    steps = ", ".join(step["type"] for step in normalizers + splitters) or "nothing"
    raise refusal(f"its tokenizer prepares text with {steps}, and llama.cpp's only marks the spaces")


def _ordinary_tokens(spec: Spec) -> list[str]:
    added = {token["content"] for token in spec.get("added_tokens", ())}
    return [token for token in spec["model"]["vocab"] if token not in added and token not in BYTE_TOKENS]


def _last_pairs(spec: Spec) -> Iterator[tuple[str, int | None, int]]:
    """Merges each token's own characters until two pieces are left, or no merge applies.

    Yields the token, the rank of the merge that completes it if there is one, and the number of pieces.
    """
    ranks = {pair: rank for rank, pair in enumerate(merges(spec))}
    for token in _ordinary_tokens(spec):
        pieces = list(token)
        while len(pieces) > 2:
            found = [(ranks[pair], at) for at, pair in enumerate(pairwise(pieces)) if pair in ranks]
            if not found:
                break
            at = min(found)[1]
            pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
        yield token, ranks.get((pieces[0], pieces[1])) if len(pieces) == 2 else None, len(pieces)


def _scores(spec: Spec) -> dict[str, float]:
    """Scores under which llama.cpp merges in the tokenizer's order.

    llama.cpp joins any two neighbours that spell a token, the best score first. Wherever a token forms in a
    text, it forms from the same two pieces as it does alone, so its score is that merge's rank, negated.
    """
    scores = {}
    for token, rank, pieces in _last_pairs(spec):
        if rank is not None:
            scores[token] = -1.0 - rank
        elif pieces == 2:
            raise refusal(f"no merge of its tokenizer makes the token {token!r}, but llama.cpp would use it")
    return scores


def _check_merges_suffice(spec: Spec) -> None:
    """`ignore_merges` changes nothing if the merges lead to every token anyway."""
    for token, rank, pieces in _last_pairs(spec):
        if rank is None and pieces > 1:
            raise refusal(
                f"llama.cpp cannot follow its tokenizer's `ignore_merges`, on which the token {token!r} depends"
            )


def _stripping(spec: Spec) -> tuple[bool, list[str]]:
    """Whether added tokens swallow whitespace in Phi-3's way, which alone llama.cpp knows, and what else they do."""
    added = spec.get("added_tokens", ())
    if word := next((token["content"] for token in added if token.get("single_word")), None):
        raise refusal(f"its token {word!r} sets `single_word`, which a GGUF file cannot record")
    contents = {token["content"] for token in added}
    before, after = ([token["content"] for token in added if token.get(key)] for key in ("lstrip", "rstrip"))
    as_phi3 = contents >= {"</s>", *_PHI3_UNSTRIPPED} and set(after) == contents - _PHI3_UNSTRIPPED
    return as_phi3, [
        f"This tokenizer drops whitespace {side} {listed(tokens)}, and llama.cpp keeps it."
        for side, tokens in (("before", before), ("after", [] if as_phi3 else after))
        if tokens
    ]


def listed(tokens: Sequence[str]) -> str:
    """The first few tokens, for a sentence."""
    more = f" and {len(tokens) - 3} more" if len(tokens) > 3 else ""
    return ", ".join(map(repr, tokens[:3])) + more
