import json
import math
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from orchestrator import SweepSpec, load_results, run_sweep
from orchestrator.choice.paired import difference
from orchestrator.planning.plan import make_plan
from quant import quantize
from quant.config.trial import Trial
from quant.data import load_calibration, load_data
from quant.errors import InputError
from quant.runtime.quantizer import calibration_of, layers_of
from quant.runtime.session import Session
from quant.runtime.tokens import token_source
from tests.tiny import CHAT_TEMPLATE, tiny_chats, tiny_model, tiny_trial, write_chats, write_text

WINDOW = {"window": 64}
GPTQ, WOQ = {"method": "gptq", "bits": 4}, {"method": "woq", "bits": 4}


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("models") / "chat", chat_template=CHAT_TEMPLATE)


@pytest.fixture(scope="module")
def chats_file(tmp_path_factory):
    return write_chats(tmp_path_factory.mktemp("data") / "chats.jsonl")


def by_hand(tokenizer, chat, everything=False):
    """A conversation's first 64 tokens, and the places of those that are scored."""
    words, places = ["<s>"], []
    for turn in chat:
        said = [*turn["content"].split(), "</s>"]
        words.append("su" if turn["role"] == "user" else "so")
        places += range(len(words), len(words) + len(said)) if turn["role"] == "assistant" else []
        words += said
    ids = torch.tensor(tokenizer.convert_tokens_to_ids(words[:64]))
    return ids, torch.tensor([n for n in range(1, len(ids)) if everything or n in places])


@pytest.mark.parametrize("score", ["assistant", "all"])
@torch.no_grad()
def test_scores_equal_a_plain_loop_over_each_conversation_alone(model_dir, chats_file, score):
    base, tokenizer = (
        AutoModelForCausalLM.from_pretrained(model_dir),
        AutoTokenizer.from_pretrained(model_dir),
    )
    model, losses, kls, contexts = quantize(base, "woq", bits=4), [], [], []
    for chat in tiny_chats():
        ids, places = by_hand(tokenizer, chat, score == "all")
        log_p, log_q = (m(ids[None]).logits[0, places - 1].double().log_softmax(-1) for m in (base, model))
        losses.append(-log_q.gather(1, ids[places, None])[:, 0])
        kls.append((log_p.exp() * (log_p - log_q)).sum(-1))
        contexts.append(places)
    loss, kl, context = map(torch.cat, (losses, kls, contexts))

    session, settings = Session("cpu"), WINDOW | {"score": score}
    row = session.run(*tiny_trial(model_dir, chats_file, eval=settings, **WOQ))
    assert (row.status, row.eval_tokens) == ("ok", len(loss))
    assert row.perplexity == pytest.approx(loss.mean().exp().item(), rel=1e-5)
    assert row.kl_divergence == pytest.approx(kl.mean().item(), rel=1e-3)
    assert row.kl_p99 == pytest.approx(kl.quantile(0.99).item(), rel=1e-3)
    bands = [kl[context.log2().floor() == n].mean().item() for n in range(6)]
    assert row.position_kl == pytest.approx(bands, rel=1e-3, nan_ok=True)

    gap = difference(
        "kl_divergence", vars(row), vars(session.run(*tiny_trial(model_dir, chats_file, eval=settings)))
    )
    left_out = np.array([(kl.sum() - part.sum()) / (len(kl) - len(part)) for part in kls])
    assert gap.mean == pytest.approx(row.kl_divergence)
    assert gap.stderr == pytest.approx(math.sqrt(left_out.var() * (len(kls) - 1)), rel=0.05)


def test_the_three_forms_are_one_trial(model_dir, tmp_path):
    forms = [
        lambda q, a: {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]},
        lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
        lambda q, a: {"prompt": q, "completion": a},
    ]
    found = set()
    for form in forms:
        lines = [json.dumps(form(q["content"], a["content"])) for q, a in tiny_chats(exchanges=[1])]
        (tmp_path / "a.jsonl").write_text("\n".join(lines))
        trial = tiny_trial(model_dir, tmp_path / "a.jsonl")
        found.add((trial[0].trial_id, Session("cpu").run(*trial).perplexity))
    assert len(found) == 1 and found.pop()[1] > 1


def test_a_row_says_what_was_cut(model_dir, chats_file):
    row = Session("cpu").run(*tiny_trial(model_dir, chats_file, eval={"window": 8}))
    assert "Of 40 conversations, 40 ran past 8 tokens" in row.notes and "had no token to score" in row.notes


def test_calibration_has_no_padding_and_races_have_other_conversations(model_dir, chats_file, tmp_path):
    other = write_chats(tmp_path / "other.jsonl", chats := tiny_chats(seed=1))
    trial, _, data = tiny_trial(model_dir, chats_file, other, **GPTQ)
    source = token_source(trial, loaded := Session("cpu").load(trial), data, "other")
    whole = [by_hand(loaded.preprocessor, chat)[0].tolist() for chat in chats]
    taken = [ids.tolist() for batch in source.calibration(8) for ids in batch["input_ids"]]
    assert all(ids in whole for ids in taken) and 7 * 64 < sum(map(len, taken)) <= 8 * 64

    windows = source.race_windows(8)
    assert len(windows) >= 4 and len({sum(chat.scored.sum() for chat in each) for each in windows}) == 1
    raced = [chat.ids.tolist() for each in windows for chat in each]
    assert not any(ids[: len(start)] == start for ids in taken for start in raced)


def plan_ids(model, data, methods, only=None, **more):
    spec = {"models": [str(model)], "datasets": [str(data)], "methods": methods, "eval": WINDOW} | more
    return {t.method.method: t for t in make_plan(SweepSpec.from_dict(spec), only).trials("cpu")}


def test_the_template_is_in_the_ids_of_trials_on_chats_and_of_no_others(
    model_dir, chats_file, text_file, tmp_path
):
    other = shutil.copytree(model_dir, tmp_path / "chat")
    (other / "chat_template.jinja").write_text(CHAT_TEMPLATE.replace("su", "bu"))

    def changed(data, **more):
        before, after = (plan_ids(folder, data, [WOQ, GPTQ], **more) for folder in (model_dir, other))
        return {name for name in before if before[name].trial_id != after[name].trial_id}

    assert changed(chats_file) == {"base", "woq", "gptq"}
    assert changed(text_file, calibration=str(chats_file)) == {"gptq"}
    assert changed(text_file) == set()


def test_statistics_of_one_template_are_not_used_for_another(model_dir, chats_file, text_file, tmp_path):
    other = shutil.copytree(model_dir, tmp_path / "chat")
    (other / "chat_template.jinja").write_text(CHAT_TEMPLATE.replace("su", "bu"))
    session = Session("cpu")
    rows = [session.run(*tiny_trial(folder, text_file, chats_file, **GPTQ)) for folder in (model_dir, other)]
    assert rows[0].kl_divergence != rows[1].kl_divergence


def test_a_model_without_a_template_is_refused_before_any_trial(llama_dir, chats_file):
    with pytest.raises(InputError, match="model llama has no chat template"):
        plan_ids(llama_dir, chats_file, [WOQ])


def test_one_file_is_split_alike_for_every_trial_and_only_where_it_must_be(model_dir, text_file):
    trials = plan_ids(model_dir, text_file, [WOQ, GPTQ])
    assert len({trial.dataset_fingerprint for trial in trials.values()}) == 1
    assert plan_ids(model_dir, text_file, [WOQ, GPTQ], "method=woq")["woq"] == trials["woq"]
    whole = plan_ids(model_dir, text_file, [WOQ])["woq"]
    assert whole.trial_id == tiny_trial(model_dir, text_file, eval=WINDOW, **WOQ)[0].trial_id
    assert whole.dataset_fingerprint != trials["woq"].dataset_fingerprint


@pytest.mark.parametrize("kind", ["chats", "text"])
def test_one_file_serves_a_search_and_a_stored_trial_finds_its_calibration(model_dir, tmp_path, kind):
    data = (
        write_chats(tmp_path / "a.jsonl", tiny_chats(count=150))
        if kind == "chats"
        else write_text(tmp_path / "a.txt", words=10_000)
    )
    methods = [GPTQ | {"tune": 2}, {"method": "comb", "bits": 3, "function": ["log", "asinh"]}]
    spec = {"models": [str(model_dir)], "datasets": [str(data)], "methods": methods}
    spec |= {"eval": {"window": 64, "max_tokens": 500}, "search": {"screen": 100}}
    run_sweep(spec, tmp_path / "results", in_process=True)
    rows = load_results(tmp_path / "results", bulky=True)
    assert sorted(rows.status) == ["ok", "ok", "ok", "pruned"]
    assert json.loads(rows[rows.status == "pruned"].evidence.iloc[0])["windows"] >= 4

    trial = Trial.model_validate_json(rows[rows.method == "gptq"].settings.iloc[0])
    scored = load_data(trial.dataset, trial.eval.max_samples)
    again = load_calibration(trial.dataset, trial.calibration, scored)
    assert (scored.fingerprint, again.fingerprint) == (
        trial.dataset_fingerprint,
        trial.calibration_fingerprint,
    )


@pytest.mark.parametrize("use", ["scored", "calibrated", "raced"])
@pytest.mark.parametrize("kind", ["chats", "text"])
def test_a_token_that_the_model_lacks_is_named(tmp_path, use, kind):
    model = tiny_model(tmp_path / "small", vocab_size=227, chat_template=CHAT_TEMPLATE)  # it lacks "tux"
    (good := tmp_path / "good.txt").write_text("ba be bi " * 100)
    if kind == "chats":
        bad = write_chats(tmp_path / "bad.jsonl", [[{"role": "assistant", "content": "ba tux"}]])
    else:
        (bad := tmp_path / "bad.txt").write_text("ba tux " * 100)
    scored, other = (bad, good) if use == "scored" else (good, bad)
    spec = {"models": [str(model)], "datasets": [str(scored)], "calibration": str(other), "eval": WINDOW}
    spec |= {"methods": [WOQ], "search": True} if use == "raced" else {"methods": [GPTQ]}
    with pytest.raises(InputError, match=r"gives token 227, but it knows only 227\. That token is 'tux'"):
        run_sweep(spec, tmp_path / "results", in_process=True)


@pytest.mark.parametrize(("chats", "weighed"), [(False, True), (True, False)])
def test_a_windows_first_prediction_is_weighed_only_where_it_is_scored(
    model_dir, text_file, tmp_path, chats, weighed
):
    other = write_chats(tmp_path / "c.jsonl") if chats else write_text(tmp_path / "t.txt", seed=1)
    trial, _, text = tiny_trial(model_dir, text_file, other, eval=WINDOW, **GPTQ)
    loaded = Session("cpu").load(trial)
    # The last block's output for the first token reaches no other prediction.
    last = [layer for layer in layers_of(loaded, trial) if layer.name.endswith("down_proj")][-1]
    first, later = calibration_of(loaded, trial, text).sensitivities(loaded.original, [last], 0)[last]
    assert later.all() and bool(first.any()) is weighed
