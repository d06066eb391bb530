"""`eval.answers` on a model whose replies are known, from a spec to the gates, the reports and `auto`."""

import html
import json
from pathlib import Path

import pytest
import yaml

from orchestrator.auto.behaviour import replies_sentences
from orchestrator.cli.verify import Findings
from orchestrator.query.answers import answer_faults
from orchestrator.query.gates import check_gates
from orchestrator.store import read_rows
from quant.runtime import answering
from quant.runtime.pipeline import Quantized
from quant.runtime.session import Session
from tests.orchestrator.command import quantsweep
from tests.talker import CALL, HOSTILE, RAMBLE, SENTENCE, TEMPLATE, mistaking, talker
from tests.tiny import tiny_trial, write_chats

LOOPS, ENDLESS, BROKEN, SOUND = 5, 6, 7, 8
# A trial of this many bits gets this fault.
FAULTS = {LOOPS: (HOSTILE, SENTENCE[0]), ENDLESS: (HOSTILE, RAMBLE[0]), BROKEN: (CALL[3], CALL[4])}
EVAL = {"window": 32, "max_tokens": 64, "answers": 32, "answer_tokens": 32}


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    return talker(tmp_path_factory.mktemp("models") / "talker")


def damage(patch, fault_of):
    whole = Quantized.model

    def model(quantized, original):
        made, fault = whole(quantized, original), fault_of(quantized.method.config)
        return mistaking(made, *fault) if fault else made

    patch.setattr(Quantized, "model", model)


@pytest.fixture(scope="module")
def swept(tmp_path_factory, model_dir, text_file):
    """The results folder, the rows by their bits, what `run` printed, and the size of each batch of replies."""
    folder, batches, greedy = tmp_path_factory.mktemp("answers"), [], answering.greedy
    spec = {"models": str(model_dir), "datasets": str(text_file), "eval": EVAL | {"kernel": "plain"}}
    (folder / "spec.yaml").write_text(
        json.dumps(spec | {"methods": [{"method": "woq", "bits": [5, 6, 7, 8]}]})
    )
    with pytest.MonkeyPatch.context() as patch:
        damage(patch, lambda config: FAULTS.get(config.bits))
        patch.setattr(answering, "greedy", lambda *given: batches.append(len(given[1])) or greedy(*given))
        done = quantsweep("run", folder / "spec.yaml", "--in-process", "--results", folder / "results")
    assert done.code == 0, done
    rows = {row["bits"]: row for row in read_rows(folder / "results").to_pylist()}
    return folder / "results", rows, done.out, batches


def shares(row):
    return row["answer_agreement"], row["answer_loops"], row["tool_call_agreement"]


def test_each_fault_is_caught_and_8_bits_raise_nothing_though_their_wording_differs(swept):
    """To this tokenizer some prompts are repeats, which leaves 6 of the 32 with tools."""
    _, rows, out, _ = swept
    assert shares(rows[32]) == shares(rows[SOUND]) == (1, 0, 1) and not answer_faults(rows[SOUND])
    assert {each["verdict"] for each in rows[SOUND]["changed_replies"]} == {"reworded"}
    assert shares(rows[LOOPS]) == shares(rows[ENDLESS]) == (6 / 32, 26 / 32, 1)
    assert shares(rows[BROKEN]) == (26 / 32, 0, 0)
    told = {
        LOOPS: "loops on 26 of 32 prompts on which the original does not",
        ENDLESS: "never stops on 26 of 32 prompts on which the original does",
        BROKEN: "breaks, changes or leaves out 6 of the original's 6 tool calls",
    }
    for bits, fault in told.items():
        assert answer_faults(rows[bits]) == [fault] and fault in out
    worst = rows[BROKEN]["changed_replies"][0]
    assert (worst["verdict"], worst["original"]) == ("other call", " ".join(CALL))


def test_the_original_replies_once_and_in_batches(swept):
    assert swept[3] == [32] * 5


@pytest.mark.parametrize(
    ("gate", "broken"),
    [
        ({"max_answer_loops": 0}, {LOOPS, ENDLESS}),
        ({"min_tool_call_agreement": 1}, {BROKEN}),
        ({"min_answer_agreement": 1}, {LOOPS, ENDLESS, BROKEN}),
    ],
)
def test_gates_hold_the_shares(swept, gate, broken):
    rows = swept[1]
    found = check_gates([gate], list(rows.values()))
    assert {each.trial_key for each in found.broken} == {rows[bits]["trial_key"] for bits in broken}
    assert not found.unchecked and all("95% interval" in each.text for each in found.broken)


def test_the_page_shows_changed_replies_as_text(swept):
    page = (swept[0] / "reports" / "talker.html").read_text()
    assert page.count('class="exchange"') == sum(len(row["changed_replies"]) for row in swept[1].values())
    assert "<script>alert" not in page and "\x1b" not in page
    assert HOSTILE.replace("\x1b", r"\x1b") in html.unescape(page)
    assert "Replies that agree: 100% (89–100%)" in (swept[0] / "reports" / "talker.md").read_text()


def test_auto_quotes_a_reply_as_text_but_never_the_users_chats(swept):
    pick, usual = swept[1][LOOPS], swept[1][SOUND]
    said = " ".join(replies_sentences(pick, usual, "Q8"))
    assert "alert(1)" in said and said.isprintable() and "Warning: fewer of its replies agree" in said
    private = pick | {"answer_counts": pick["answer_counts"] | {"source": "chats"}}
    assert "alert" not in " ".join(replies_sentences(private, usual, "Q8"))
    assert "Warning" not in " ".join(replies_sentences(usual, pick, "Q5"))


def measured(model_dir, data, **settings):
    trial, *corpus = tiny_trial(model_dir, data, eval=EVAL | settings, method="woq", bits=8)
    row = Session("cpu").run(trial, *corpus)
    assert row.status == "ok", row.error
    return row


def test_what_the_original_does_too_is_no_fault(tmp_path, text_file):
    rambler = talker(tmp_path, TEMPLATE.replace("'call' if", f"'{RAMBLE[0]}' if"))
    row = measured(rambler, text_file, kernel="plain")
    assert (row.answer_loops, row.answer_counts["cut"], row.answer_counts["original_cut"]) == (0, 6, 6)
    assert row.tool_call_agreement is None


def test_chats_give_their_own_prompts_each_once(tmp_path, model_dir):
    chats = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": "ba"}] for text in SENTENCE[:3]
    ]
    row = measured(model_dir, write_chats(tmp_path / "chats.jsonl", chats * 2), kernel="plain")
    assert (row.answer_counts["source"], row.answer_counts["prompts"]) == ("chats", 3)
    assert {each["prompt"] for each in row.changed_replies} <= set(SENTENCE) and "and not 32" in row.notes


def test_a_model_without_a_template_continues_questions_and_keeps_its_other_figures(llama_dir, text_file):
    row, plain = (measured(llama_dir, text_file, answers=count) for count in (4, None))
    assert (row.answer_counts["source"], row.answer_counts["prompts"], row.answer_agreement) == (
        "questions",
        4,
        1,
    )
    assert (row.kl_divergence, row.kernel, plain.answer_counts) == (plain.kl_divergence, plain.kernel, None)


def test_the_template_is_part_of_the_id_only_with_answers(tmp_path, model_dir, text_file):
    other = talker(tmp_path / "talker", TEMPLATE + " ")
    for count, ids in ((4, 2), (None, 1)):
        trials = (
            tiny_trial(each, text_file, eval=EVAL | {"answers": count})[0] for each in (model_dir, other)
        )
        assert len({trial.trial_id for trial in trials}) == ids


def test_auto_warns_on_the_terminal_and_in_the_card(tmp_path, monkeypatch, model_dir, text_file):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    command = [
        "auto",
        model_dir,
        "--for",
        "transformers",
        "--effort",
        "low",
        "--in-process",
        "--max-size-mb",
        9,
    ]
    assert quantsweep(*command, "--answers", 0, "--out", "quiet", "--dry-run").code == 0
    assert "answers" not in yaml.safe_load(Path("quiet.yaml").read_text())["eval"]

    damage(monkeypatch, lambda config: FAULTS[LOOPS] if config.quantizes else None)
    # The export has no such fault, so its check is left out.
    monkeypatch.setattr("orchestrator.cli.auto_export.examine", lambda *_: Findings([], []))
    done = quantsweep(*command, "--data", text_file, "--only-data", "--answers", 16, "--out", "small")
    assert done.code == 0, done
    card = Path("small/README.md").read_text()
    for text in (done.out, card):
        assert "Warning: it loops on 12 of 16 prompts" in text and "75% (51–90%)" in text
    assert r"\<script\>alert" in card and "\x1b" not in done.out + card
