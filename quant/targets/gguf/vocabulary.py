"""A tokenizer's tokens, special tokens and chat templates as GGUF metadata."""

import json
import re
from collections.abc import Mapping
from typing import Any

import gguf

from quant.targets.gguf.architectures import Config, refusal
from quant.targets.gguf.spaces import PREPEND_SCHEME, choose_prefix
from quant.targets.gguf.tokenizer import BYTE_TOKENS, SPACE, Scheme, Spec, listed, merges

_Keys, _Type = gguf.Keys.Tokenizer, gguf.TokenType
# llama.cpp stops generating at tokens with these names, whatever the file says.
_TEXT_ENDS = ("<|endoftext|>", "<|end_of_text|>")
_TURN_ENDS = ("<|eot_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|eom_id|>")
# Added tokens of these forms are markup, which llama.cpp should not print, even if they are not marked as special.
_MARKUP = re.compile(r"<\|.*\|>|<｜.*｜>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]")
# llama-server finds Gemma 4's reasoning and tool calls by these, so it must see them, although they are special.
_SHOWN = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
)
# The tokens for filling in the middle, as the tokenizer's attribute and in their usual spellings.
_INFILL = {
    _Keys.FIM_PRE_ID: ("prefix_token", "<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>"),
    _Keys.FIM_SUF_ID: ("suffix_token", "<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>"),
    _Keys.FIM_MID_ID: ("middle_token", "<|fim_middle|>", "<fim_middle>", "<fim-middle>"),
}
# llama.cpp stops at these three as well, so those that a tokenizer lacks can name further ends.
_INFILL_ENDS = {
    _Keys.FIM_PAD_ID: ("<|fim_pad|>", "<fim_pad>", "<fim-pad>"),
    _Keys.FIM_REP_ID: ("<|repo_name|>", "<|fim_repo|>", "<reponame>", "<fim-repo>"),
    _Keys.FIM_SEP_ID: ("<|file_sep|>",),
}


def definition(tokenizer: Any) -> Spec:
    """The tokenizer as transformers runs it, which is not always as its tokenizer.json has it."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise refusal(f"its tokenizer, a {type(tokenizer).__name__}, is not built on the tokenizers library")
    return json.loads(tokenizer.backend_tokenizer.to_str())


def add_tokenizer(
    writer: gguf.GGUFWriter,
    tokenizer: Any,
    spec: Spec,
    scheme: Scheme,
    rows: int,
    generation: Config,
    template: str | None,
    bare: bool,
) -> list[str]:
    """Returns the ways in which llama.cpp will differ from transformers.

    `rows` is the embedding's, `generation` may name more special tokens, and `template` is that of chats.
    """
    differences = list(scheme.differences)
    writer.add_tokenizer_model(scheme.model)
    writer.add_tokenizer_pre(scheme.pre)
    tokens, types = _tokens(spec, scheme, rows, tokenizer.unk_token)
    writer.add_token_list(tokens if bare or scheme.model == "gpt2" else _unmarked(tokens, types))
    writer.add_token_types(types)
    if scheme.model == "gpt2":
        writer.add_token_merges([" ".join(pair) for pair in merges(spec)])
    else:
        prefix = scheme.add_space_prefix
        if scheme.prepend_scheme:
            prefix, difference = choose_prefix(tokenizer, None if bare else template, scheme.prepend_scheme)
            differences.append(difference)
        writer.add_token_scores([scheme.scores.get(token, 0.0) for token in tokens])
        writer.add_add_space_prefix(prefix)
    unnamed_ends = _add_special_tokens(writer, tokenizer, tokens, generation)
    if not bare:
        unnamed_ends = _add_other_tokens(writer, tokenizer, tokens, generation, unnamed_ends)
        if scheme.nfc:
            writer.add_bool("tokenizer.ggml.normalizer.nfc", True)
        writer.add_string(PREPEND_SCHEME, scheme.prepend_scheme or "")
    differences += [f"llama.cpp does not stop generating at {tokens[index]!r}." for index in unnamed_ends]
    if rowless := [token["content"] for token in spec["added_tokens"] if token["id"] >= rows]:
        differences.append(
            f"The embedding has no row for {listed(rowless)}, which llama.cpp reads as plain text."
        )
    return differences


def token_ids(spec: Spec, rows: int | None) -> dict[int, str]:
    """Every token that has a row in the embedding, by its id. Only added tokens may lack one."""
    added = {token["id"]: token["content"] for token in spec.get("added_tokens", ())}
    found = {index: token for token, index in spec["model"]["vocab"].items()} | added
    last = max(found.keys() - added.keys())
    if rows is not None and last >= rows:
        raise refusal(f"its tokenizer gives {found[last]!r} the id {last}, but its embedding has {rows} rows")
    return {index: token for index, token in found.items() if rows is None or index < rows}


def _tokens(spec: Spec, scheme: Scheme, rows: int, unknown: str | None) -> tuple[list[str], list[int]]:
    """A token and its type for each row of the embedding. Rows that have no token get an unused one."""
    known = token_ids(spec, rows)
    taken = set(known.values())
    if len(taken) < len(known):
        raise refusal("its tokenizer has one token under two ids, which llama.cpp rejects")
    kinds = {
        token["content"]: _added_type(token["content"], token["special"]) for token in spec["added_tokens"]
    }
    if scheme.model == "llama":
        kinds |= dict.fromkeys(BYTE_TOKENS, _Type.BYTE)
        if unknown == "<unk>":
            kinds[unknown] = _Type.UNKNOWN
    tokens, types = [], []
    for index in range(rows):
        token = known.get(index)
        if token is None:
            token = f"[PAD{index}]"
            while token in taken:
                token += "_"
            kinds[token] = _Type.UNUSED
        tokens.append(token)
        types.append(int(kinds.get(token, _Type.NORMAL)))
    return tokens, types


def _added_type(token: str, special: bool) -> gguf.TokenType:
    return (
        _Type.CONTROL if token not in _SHOWN and (special or _MARKUP.fullmatch(token)) else _Type.USER_DEFINED
    )


def _unmarked(tokens: list[str], types: list[int]) -> list[str]:
    """llama.cpp looks for a user-defined token, and prints it, as it is spelled. So its spaces must be real ones."""
    taken = set(tokens)
    return [
        plain if kind == _Type.USER_DEFINED and (plain := token.replace(SPACE, " ")) not in taken else token
        for token, kind in zip(tokens, types, strict=True)
    ]


def _named(role: str, tokenizer: Any, generation: Config, rows: int) -> list[int]:
    """The ids that the tokenizer and then the settings give to a role, such as eos."""
    values = [getattr(tokenizer, f"{role}_token_id", None), generation.get(f"{role}_token_id")]
    ids = [index for value in values for index in (value if isinstance(value, list) else [value])]
    return list(dict.fromkeys(index for index in ids if isinstance(index, int) and 0 <= index < rows))


def _add_special_tokens(
    writer: gguf.GGUFWriter, tokenizer: Any, tokens: list[str], generation: Config
) -> list[int]:
    """Returns the ends for which there was no room."""
    rows = len(tokens)
    if not (ends := _named("eos", tokenizer, generation, rows)):
        raise refusal(
            "it names no end-of-text token that has a row, so llama.cpp would stop at an arbitrary one"
        )
    before, _, after = _wrapping(tokenizer, "a")
    if len(before) > 1 or after not in ([], ends[:1]):
        raise refusal(
            f"its tokenizer puts the tokens {before} before a text and {after} after it, "
            "and llama.cpp can add only one BOS and one EOS token"
        )
    if before and before[0] >= rows:
        raise refusal(
            f"its tokenizer starts each text with the id {before[0]}, but its embedding has {rows} rows"
        )
    writer.add_bos_token_id([*before, *_named("bos", tokenizer, generation, rows), ends[0]][0])
    writer.add_eos_token_id(ends[0])
    writer.add_add_bos_token(bool(before))
    writer.add_add_eos_token(bool(after))
    for role in ("unk", "pad"):
        for index in _named(role, tokenizer, {}, rows):
            getattr(writer, f"add_{role}_token_id")(index)

    # The file has room for two more, and those that llama.cpp would not know by name come first.
    unusual = [index for index in ends[1:] if tokens[index] not in _TEXT_ENDS + _TURN_ENDS]
    usual = [index for name in _TURN_ENDS for index in ends[1:] if tokens[index] == name]
    for add, index in zip((writer.add_eot_token_id, writer.add_eom_token_id), unusual + usual, strict=False):
        add(index)
    return unusual[2:]


def _add_other_tokens(
    writer: gguf.GGUFWriter, tokenizer: Any, tokens: list[str], generation: Config, ends: list[int]
) -> list[int]:
    """Adds the special tokens of other roles, and as many of `ends` as there is room for. Returns the rest."""
    rows = len(tokens)
    added = {token: index for token, index in tokenizer.get_added_vocab().items() if index < rows}
    roles = {"pad": _Keys.PAD_ID, "sep": _Keys.SEP_ID, "mask": _Keys.MASK_ID, "eot": _Keys.EOT_ID}
    found = {key: _named(role, tokenizer, generation, rows) for role, key in roles.items()}
    for key, (attribute, *names) in _INFILL.items():
        own = str(getattr(tokenizer, attribute, None) or tokenizer.init_kwargs.get(attribute) or "")
        found[key] = [added[name] for name in (own, *names) if name in added]
    found |= {key: [added[name] for name in names if name in added] for key, names in _INFILL_ENDS.items()}
    ends = [index for index in ends if not any(found[key][:1] == [index] for key in _INFILL_ENDS)]
    # Where it can fill in the middle, llama.cpp builds the prompt with two of them.
    for key in [_Keys.FIM_PAD_ID] if found[_Keys.FIM_PRE_ID] else _INFILL_ENDS:
        if ends and not found[key]:
            found[key] = [ends.pop(0)]
    _, between, after = _wrapping(tokenizer, "a", "b")
    if between:
        separators = {*found[_Keys.SEP_ID], tokenizer.eos_token_id} & {*between[bool(after) :]}
        writer.add_add_sep_token(bool(separators))
        found[_Keys.SEP_ID] += separators
    for key, ids in found.items():
        if ids and key not in writer.kv_data[0]:
            writer.add_uint32(key, ids[0])
    return ends


def _wrapping(tokenizer: Any, *texts: str) -> tuple[list[int], list[int], list[int]]:
    """The tokens that the tokenizer puts before, between and after one text or a pair."""
    encoded = tokenizer(*texts, return_special_tokens_mask=True)
    ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
    start, end = added.index(0), len(ids) - added[::-1].index(0)
    return ids[:start], [ids[at] for at in range(start, end) if added[at]], ids[end:]


def add_chat_templates(writer: gguf.GGUFWriter, named: Mapping[str, str | None]) -> None:
    writer.add_chat_template(
        [{"name": name, "template": text} for name, text in sorted(named.items()) if text]
    )
    if names := writer.kv_data[0].get(_Keys.CHAT_TEMPLATES):
        names.value.sort()  # they come from a set, and an export should have the same bytes every time
