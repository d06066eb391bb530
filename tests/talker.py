"""A tiny chat model whose replies are known: each token follows from the one before it, by a table in its MLP."""

from itertools import pairwise
from pathlib import Path

import torch
import transformers as t
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.tiny import WORDS, tiny_config

CALL = ["<tool_call>", '{"name":', '"play_song",', '"arguments":', "{}}", "</tool_call>"]
HOSTILE = "<script>alert(1)</script>\x1b[31m|`x`[a](b)"
SENTENCE, RAMBLE = [*WORDS[:5], HOSTILE], WORDS[20:]
STARTS = [f"so{number}" for number in range(8)]
TOKENS = ["<unk>", "<s>", "</s>", "call", *STARTS, *CALL, HOSTILE, *WORDS]
# The token that a reply starts from depends on the request's length, or says that there are tools.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}{{ m.content }} {{ eos_token }} {% endfor %}{% if add_generation_prompt %}"
    "{{ 'call' if tools else 'so' ~ (messages[-1].content | length) % 8 }}{% endif %}"
)


def talker(folder, template=TEMPLATE):
    """It says one of two words, at a close call, and then `SENTENCE`. With tools it says `CALL`."""
    torch.manual_seed(0)
    shape = dict(hidden_size=256, intermediate_size=256, num_hidden_layers=1, tie_word_embeddings=False)
    model = t.AutoModelForCausalLM.from_config(tiny_config(**shape))
    table = torch.rand(256, 256) * 0.05  # [next, current]
    chains = [[*SENTENCE, "</s>"], ["call", *CALL, "</s>"], RAMBLE, *([w, SENTENCE[0]] for w in WORDS[10:12])]
    for current, following in (pair for chain in chains for pair in pairwise(chain)):
        table[TOKENS.index(following), TOKENS.index(current)] = 1
    for start in STARTS:
        table[TOKENS.index(WORDS[10]), TOKENS.index(start)] = 0.9
        table[TOKENS.index(WORDS[11]), TOKENS.index(start)] = 0.9001
    (block,), eye = model.model.layers, torch.eye(256)
    with torch.no_grad():
        block.self_attn.o_proj.weight.zero_()
        for module in (model.model.embed_tokens, block.mlp.gate_proj, block.mlp.up_proj):
            module.weight.copy_(eye)
        block.mlp.down_proj.weight.copy_(table)
        model.lm_head.weight.copy_(eye / 2)
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({token: n for n, token in enumerate(TOKENS)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = dict(unk_token="<unk>", bos_token="<s>", eos_token="</s>", chat_template=template)
    t.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    return Path(folder)


def mistaking(model, token, other):
    """Makes a copy of the model go on after one token as it would after another."""
    table = model.get_input_embeddings().weight.clone()
    table[TOKENS.index(token)] = table[TOKENS.index(other)]
    model.get_input_embeddings().weight = torch.nn.Parameter(table, requires_grad=False)
    return model
