"""A tokenizer's tokens, special tokens and chat templates as GGUF metadata."""

import json
from collections.abc import Sequence
from typing import Any

import gguf

from quant.targets.gguf.architectures import Config, refusal
from quant.targets.gguf.tokenizer import BYTE_TOKENS, Scheme, Spec, merges, recognize

# llama.cpp stops generating at tokens with these names, whatever the file says.
_TEXT_ENDS = ("<|endoftext|>", "<|end_of_text|>")
_TURN_ENDS = ("<|eot_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|eom_id|>")


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any, rows: int, configs: Sequence[Config]) -> list[str]:
    """Adds the tokenizer as transformers runs it, which is not always as its tokenizer.json has it.

    `rows` is the embedding's, and `configs` may name more special tokens. Returns the ways in which
    llama.cpp will differ from transformers.
    """
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise refusal(f"its tokenizer, a {type(tokenizer).__name__}, is not built on the tokenizers library")
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    scheme = recognize(spec)
    # The name has no other effect, but only one with "Phi-3" in it makes llama.cpp strip after added tokens.
    writer.add_name("quantsweep export (Phi-3)" if scheme.strips_as_phi3 else "quantsweep export")
    writer.add_tokenizer_model(scheme.model)
    writer.add_tokenizer_pre(scheme.pre)
    tokens, types = _tokens(spec, scheme, rows, tokenizer.unk_token)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    if scheme.model == "gpt2":
        writer.add_token_merges([" ".join(pair) for pair in merges(spec)])
    else:
        writer.add_token_scores([scheme.scores.get(token, 0.0) for token in tokens])
        writer.add_add_space_prefix(scheme.add_space_prefix)
    differences = [*scheme.differences, *_add_special_tokens(writer, tokenizer, tokens, configs)]
    _add_chat_templates(writer, tokenizer.chat_template)
    return differences


def token_ids(spec: Spec, rows: int | None) -> dict[int, str]:
    """Every token by its id, provided that the embedding has a row for each."""
    found = {index: token for token, index in spec["model"]["vocab"].items()}
    found |= {token["id"]: token["content"] for token in spec.get("added_tokens", ())}
    last = max(found)
    if rows is not None and last >= rows:
        raise refusal(f"its tokenizer gives {found[last]!r} the id {last}, but its embedding has {rows} rows")
    return found


def _tokens(spec: Spec, scheme: Scheme, rows: int, unknown: str | None) -> tuple[list[str], list[int]]:
    """A token and its type for each row of the embedding. Rows that have no token get an unused one."""
    known = token_ids(spec, rows)
    taken = set(known.values())
    if len(taken) < len(known):
        raise refusal("its tokenizer has one token under two ids, which llama.cpp rejects")
    kinds = {
        token["content"]: gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        for token in spec["added_tokens"]
    }
    if scheme.model == "llama":
        kinds |= dict.fromkeys(BYTE_TOKENS, gguf.TokenType.BYTE)
        if unknown == "<unk>":
            kinds[unknown] = gguf.TokenType.UNKNOWN
    tokens, types = [], []
    for index in range(rows):
        token = known.get(index)
        if token is None:
            token = f"[PAD{index}]"
            while token in taken:
                token += "_"
            kinds[token] = gguf.TokenType.UNUSED
        tokens.append(token)
        types.append(int(kinds.get(token, gguf.TokenType.NORMAL)))
    return tokens, types


def _add_special_tokens(
    writer: gguf.GGUFWriter, tokenizer: Any, tokens: list[str], configs: Sequence[Config]
) -> list[str]:
    def named(key: str) -> list[int]:
        values = [getattr(tokenizer, key), *(config.get(key) for config in configs)]
        ids = [index for value in values for index in (value if isinstance(value, list) else [value])]
        return [index for index in dict.fromkeys(ids) if isinstance(index, int) and 0 <= index < len(tokens)]

    ends = named("eos_token_id")
    if not ends:
        raise refusal("it names no end-of-text token, so llama.cpp would stop at an arbitrary one")
    before, after = _wrapping(tokenizer)
    if len(before) > 1 or after not in ([], ends[:1]):
        raise refusal(
            f"its tokenizer puts the tokens {before} before a text and {after} after it, "
            "and llama.cpp can add only one BOS and one EOS token"
        )
    writer.add_bos_token_id([*before, *named("bos_token_id"), ends[0]][0])
    writer.add_eos_token_id(ends[0])
    writer.add_add_bos_token(bool(before))
    writer.add_add_eos_token(bool(after))
    if tokenizer.unk_token_id is not None:
        writer.add_unk_token_id(tokenizer.unk_token_id)
    if tokenizer.pad_token_id is not None:
        writer.add_pad_token_id(tokenizer.pad_token_id)

    # The file has room for two more, and those that llama.cpp would not know by name come first.
    unusual = [index for index in ends[1:] if tokens[index] not in _TEXT_ENDS + _TURN_ENDS]
    usual = [index for name in _TURN_ENDS for index in ends[1:] if tokens[index] == name]
    for add, index in zip((writer.add_eot_token_id, writer.add_eom_token_id), unusual + usual, strict=False):
        add(index)
    return [f"llama.cpp does not stop generating at {tokens[index]!r}." for index in unusual[2:]]


def _wrapping(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer puts before and after a text."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
    return ids[: added.index(0)], ids[len(ids) - added[::-1].index(0) :]


def _add_chat_templates(writer: gguf.GGUFWriter, templates: str | dict[str, str] | None) -> None:
    named = templates if isinstance(templates, dict) else {"default": templates}
    writer.add_chat_template(
        [{"name": name, "template": text} for name, text in sorted(named.items()) if text]
    )
    if names := writer.kv_data[0].get(gguf.Keys.Tokenizer.CHAT_TEMPLATES):
        names.value.sort()  # they come from a set, and an export should have the same bytes every time
