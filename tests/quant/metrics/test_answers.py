import math

import pytest
import torch
from scipy import stats

from orchestrator.query.answers import answer_faults
from quant import quantize
from quant.data import prompts, questions
from quant.data.chats import Chat
from quant.metrics.answers import Prompt, Reply, read_replies, wilson
from quant.metrics.tool_calls import read_calls
from quant.models.sampling import greedy
from tests.architectures import TEXT, marked, random_model

PROMPTS = [[5, 6], [7, 8, 9, 10, 11, 12, 13], [14, 15, 16]]


@torch.no_grad()
def logits_after(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0, -1]


def plainly(model, prompt, limit, ends=()):
    reply = []
    while len(reply) < limit and not set(reply) & set(ends):
        reply.append(int(logits_after(model, prompt + reply).argmax()))
    return reply


@pytest.mark.parametrize("family", marked(TEXT, {"llama", "gpt2", "gemma2", "qwen3_5_text", "lfm2"}))
def test_a_padded_batch_replies_as_a_plain_loop_does(family):
    model = random_model(family)
    model.generation_config.update(repetition_penalty=2.0, do_sample=True, top_k=5)
    ends = {plainly(model, PROMPTS[0], 3)[-1]}
    assert greedy(model, PROMPTS, 8, ends) == [plainly(model, prompt, 8, ends) for prompt in PROMPTS]


def test_a_reply_is_likely_if_a_plain_loop_finds_each_token_half_as_likely_as_the_best():
    model, asked = random_model("llama"), [Prompt(list(range(n, n + 2 + n % 5)), "") for n in range(16)]
    own, replies = (
        [Reply(ids, "", False) for ids in greedy(each, [prompt.ids for prompt in asked], 6, ())]
        for each in (model, quantize(model, bits=3, kernel="plain"))
    )

    def likely(prompt, reply):
        chances = (logits_after(model, prompt.ids + reply.ids[:n]).softmax(-1) for n in range(6))
        return all(p[token] >= p.max() / 2 for p, token in zip(chances, reply.ids, strict=True))

    expected = list(map(likely, asked, replies))
    assert [each.likely for each in read_replies(model, (), asked, replies, own)] == expected
    assert len(set(expected)) == 2


@pytest.mark.parametrize(("count", "total"), [(0, 16), (1, 3), (40, 64), (64, 64)])
def test_the_interval_is_wilsons(count, total):
    assert wilson(count, total) == pytest.approx(
        stats.binomtest(count, total).proportion_ci(method="wilson"), 1e-5
    )


@pytest.mark.parametrize(
    ("ids", "ended", "loops"),
    [
        ([1, 2, *[3] * 16], False, True),
        ([*range(30), *[3] * 15], False, False),
        ([50, *list(range(9)) * 3], False, True),
        ([50, 51, *list(range(9)) * 2, *range(8)], False, False),
        ([3] * 30, True, False),
    ],
)
def test_a_loop_is_a_phrase_three_times_up_to_the_limit(ids, ended, loops):
    assert Reply(ids, "", ended).loops is loops


@pytest.mark.parametrize(
    ("call", "damaged"),
    [
        ('<tool_call>\n{"name": "ring", "arguments": {"who": "Tom"}}\n</tool_call>', ('"who"', "who")),
        ('<tool_call>{"name": "ring", "arguments": {}}</tool_call>', ("<tool_call>", "")),
        ('<tool_call>{"name": "ring", "arguments": {}}</tool_call>', ("}}", "}}}")),
        ('<|python_tag|>{"name": "ring", "parameters": {"who": "Tom"}}', ("ring", "sing")),
        ('[TOOL_CALLS] [{"name": "ring", "arguments": "{\\"who\\": 1}"}]', ("}]", "}")),
        ('[TOOL_CALLS]ring[ARGS]{"who": "Tom"}', ("}", "")),
        ('Sure. [ring(who="Tom :)")]', ('")', ")")),
        (
            "<tool_call><function=ring>\n<parameter=who>Tom</parameter>\n</function></tool_call>",
            ("</p", "<p"),
        ),
        ("<tool_call>ring\n<arg_key>who</arg_key><arg_value>Tom</arg_value></tool_call>", ("</arg_key>", "")),
        ('to=functions.ring <|constrain|>json<|message|>{"who": "Tom"}', (":", "")),
        ('<|tool_call>call:ring{who:<|"|>Tom<|"|>}<tool_call|>', ("}", "")),
    ],
)
def test_a_call_parses_in_each_syntax_until_it_is_damaged(call, damaged):
    whole = read_calls(call, ["ring", "sing"])
    assert whole.functions == ("ring",) and whole.repeats(whole)
    assert not read_calls(call.replace(*damaged), ["ring", "sing"]).repeats(whole)


def test_prose_and_data_are_no_calls():
    assert not read_calls('I would ring Tom. {"name": "Pip", "age": 3}', ["ring"]).functions


@pytest.mark.parametrize(("looping", "mended"), [(4, 0), (5, 0), (9, 3), (10, 3), (6, 6)])
def test_new_loops_must_outnumber_mended_ones_by_the_sign_test(looping, mended):
    counts = {"prompts": 64, "looping": looping, "mended": mended, "endless": 0, "calls": 0}
    faults = answer_faults({"answer_counts": counts, "answer_agreement_interval": [0.5, math.inf]})
    assert bool(faults) == (stats.binomtest(looping, looping + mended, alternative="greater").pvalue < 0.05)


def test_the_built_in_prompts_are_distinct_and_not_those_of_mixed():
    asked = questions.built_in()
    texts = {each.messages[0]["content"] for each in asked}
    seen = {text for kind in (prompts.CALIBRATED | prompts.UNSEEN).values() for text in kind.requests}
    assert len(texts) == 96 and not texts & seen
    assert [bool(each.tools) for each in asked] == [False, False, False, True] * 24


def test_a_chat_is_cut_before_its_first_call_or_else_its_first_reply():
    user, said = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "ring"}}]}
    chats = [[said, user, said, user, said], [user, said, user, call], [user], [said]]
    assert [len(each.messages) for each in questions.from_chats(map(Chat.of, chats))] == [2, 3, 1]
