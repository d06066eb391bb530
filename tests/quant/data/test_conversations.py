import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from quant.data.chats import Chat
from quant.data.conversations import ChatEncoder
from quant.errors import InputError

HEADER = "{% if add_generation_prompt %}<go>assistant\n{% endif %}"
PLAIN = "{% for m in messages %}<go>{{ m.role }}\n{{ m.content | trim }}<end>\n{% endfor %}" + HEADER
MARKED = (
    "{% for m in messages %}<go>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<end>"
    "{% endgeneration %}{% else %}{{ m.content }}<end>{% endif %}{{ '\n' }}{% endfor %}"
)
# Only the last turn keeps its reasoning, and gets an empty one if it has none.
REWRITING = (
    "{% for m in messages %}<go>{{ m.role }}\n{% set parts = m.content.split('</think>') %}"
    "{% if loop.last and m.role == 'assistant' %}<think>{{ parts[0][7:] if parts[1:] }}</think>{% endif %}"
    "{{ parts[-1] }}<end>\n{% endfor %}"
)
LAST_DIFFERS = PLAIN.replace("<end>", "{{ '</s>' if loop.last else '<end>' }}")
TRAILING_EOS = PLAIN + "</s>"
BRACKETS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}</s>"
    "{% else %}[Q] {{ m.content }} [A]{% endif %}{% endfor %}"
)
BARE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
CALLING = PLAIN.replace("<end>", "{% for c in m.tool_calls %}call {{ c.function.name }}{% endfor %}<end>")


def turns(*contents):
    roles = ["system", "user", "assistant", "user", "assistant"]
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


CHAT = turns("Say yes", "yes", "yes", "assistant", "né 是")


def tokenizer_with(template):
    """One token for each byte, and a BOS token that it adds by itself."""
    special = ["<s>", "</s>", "<go>", "<end>"]
    vocabulary = {
        token: n for n, token in enumerate([*special, *sorted(pre_tokenizers.ByteLevel.alphabet())])
    }
    bytewise = Tokenizer(models.BPE(vocabulary, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    bytewise.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    bytewise.add_special_tokens(special)
    return PreTrainedTokenizerFast(tokenizer_object=bytewise, bos_token="<s>", chat_template=template)


def encode(template, messages=CHAT, window=512, bos="default", score="assistant"):
    tokenizer = tokenizer_with(template)
    (found,) = ChatEncoder(tokenizer, window, bos, score).encode([Chat.of(messages)], "notes")
    return tokenizer.decode(found.ids), tokenizer.decode(found.ids[found.scored])


@pytest.mark.parametrize(
    ("template", "scored"),
    [
        (PLAIN, "yes<end>né 是<end>"),
        (MARKED, "yes<end>né 是<end>"),
        (REWRITING, "yes<end>né 是<end>"),
        (TRAILING_EOS, "yes<end>né 是<end>"),
        (LAST_DIFFERS, "yes<end>né 是</s>"),
        (BRACKETS, "yes</s>né 是</s>"),
        (BARE, "yesné 是"),
    ],
)
def test_the_assistants_words_and_the_end_of_its_turn_are_scored(template, scored):
    assert encode(template) == (tokenizer_with(template).apply_chat_template(CHAT, tokenize=False), scored)


def test_reasoning_is_scored_only_where_the_template_keeps_it():
    chat = turns("s", "q", "<think>hm</think>one", "q", "<think>so</think>two")
    assert encode(REWRITING, chat)[1] == "one<end>so</think>two<end>"


@pytest.mark.parametrize("template", [CALLING, CALLING + "</s>"])
def test_a_tool_call_is_scored_and_the_tools_answer_is_not(template):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add"}}]}
    chat = [
        *turns("s", "q"),
        call,
        {"role": "tool", "content": "4"},
        {"role": "assistant", "content": "four"},
    ]
    assert encode(template, chat)[1] == "call add<end>four<end>"


@pytest.mark.parametrize(
    ("template", "bos", "count"),
    [(BRACKETS, "default", 1), (BRACKETS, "window", 1), (PLAIN, "default", 0), (PLAIN, "window", 1)],
)
def test_bos_is_the_templates_and_never_doubled(template, bos, count):
    text, scored = encode(template, bos=bos)
    assert (text.count("<s>"), scored) == (count, encode(template)[1])


def test_a_long_conversation_keeps_its_first_window_and_all_scores_every_turn():
    chat = turns("s", "q", "a long answer")
    assert encode(BRACKETS, chat, window=25) == ("<s>[Q] s [A][Q] q [A]a long", "a long")
    assert encode(BRACKETS, chat, window=25, score="all")[1] == "[Q] s [A][Q] q [A]a long"


def test_a_template_that_reads_only_lists_of_parts_gets_them():
    parts = PLAIN.replace("{{ m.content | trim }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")
    assert encode(parts) == encode(PLAIN)


def test_todays_date_does_not_reach_the_tokens():
    assert encode("{{ strftime_now('%d %b %Y') }}" + PLAIN)[0].startswith("01 Jan 2025")


def test_a_templates_refusal_names_the_conversation():
    with pytest.raises(InputError, match=r"notes: .* conversation 'yes.*no system turns"):
        encode("{{ raise_exception('no system turns') }}")
