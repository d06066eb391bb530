"""The pick and the last night, in a real browser. `quantsweep best` and `quantsweep nightly` give the right answers."""

import json
import math
import shlex
from datetime import timedelta

import numpy as np
import pytest

from orchestrator.nightly import night
from orchestrator.report import write_reports
from orchestrator.store import read_manifests
from orchestrator.store.nightly_state import editing, night_lock, read_states
from tests.orchestrator.command import quantsweep
from tests.orchestrator.query.test_shipping import VLLM, filed, shipping_rows, without_bits
from tests.orchestrator.report.pages import copy, follow, page_of, texts
from tests.orchestrator.rows import WINDOWS, comb, row, store_run

ANSWER = ".answer:not([hidden])"
NOISE = np.array([1.4, 0.7] * 4)


def close_calls():
    """Adds a smaller file that wins a tie, a larger one that is tied, and trials that must never be picked."""
    return [
        *shipping_rows(),
        without_bits("gguf", 101.000001, 0.022, type="Q5_0") | {"window_kl": list(0.021 * WINDOWS * NOISE)},
        without_bits("gguf", 120.5, 0.0225, type="Q5_1") | {"window_kl": list(0.021 * WINDOWS * NOISE)},
        filed(row(bits=2, kl=0.0, status="collapsed", error="not finite"), 60.0, VLLM),
        filed(row(bits=3, kl=math.nan), 70.0, VLLM),
    ]


def ask(page, runtime, budget):
    page.locator(".option:visible", has_text=runtime or "any").click()
    page.fill("[name=budget]:visible", str(budget))


def on_first_screen(page, selector):
    box = page.locator(selector).first.bounding_box()
    return page.evaluate("scrollY") == 0 and box["y"] + box["height"] <= page.viewport_size["height"]


@pytest.mark.parametrize(
    ("runtime", "budgets", "different"),
    [
        ("vllm", (109.9, 110, 164.99, 165), 2),
        ("llama.cpp", (90.99, 91, 92, 101, 101.000001, 105, 120.5), 3),
        pytest.param(None, (0, 91, 92, 101, 105, 108, 110, 120.5, 165, 1e9), 4, marks=pytest.mark.slow),
    ],
)
def test_every_budget_gets_the_answer_of_best(visit, tmp_path, runtime, budgets, different):
    page = visit(page_of(tmp_path, close_calls()))
    page.locator(".option", has_text=runtime or "any").click()
    picks = set()
    for budget in budgets:
        page.fill("[name=budget]", str(budget))
        options = ["--results", tmp_path, "--max-size-mb", budget, *(["--for", runtime] if runtime else [])]
        done, [heading] = quantsweep("best", *options), texts(page, f"{ANSWER} h2")
        if done.code:
            assert "no working trial" in done.err and heading == f"Nothing fits in {budget} MB"
            continue
        picks.add(heading)
        assert f"\n{heading}: " in done.out
        [export] = texts(page, f"{ANSWER} > .pair pre")
        assert f"Export it: {export}\n" in done.out or f"needs no export: {export}\n" in done.out
        for sentence in texts(page, f"{ANSWER} .caveat"):
            assert f"  {sentence}\n" in done.out
    assert len(picks) == different


def test_the_copied_commands_give_the_same_trial_whatever_the_names(visit, tmp_path):
    results, label = tmp_path / "it's $(my) `results`", """--a'b" $(id); </pre><b>&amp;"""
    rows = [filed(row(bits=bits, model=label, dataset=label), 20.0 * bits, VLLM) for bits in (4, 6, 8)]
    store_run(results, [row(model="other"), *rows, row(model=label, dataset="z")])
    page = visit(write_reports(results)[-1])
    follow(page, label)
    for runtime, budget, bits in [(None, None, 6), ("transformers", 119, 4), ("vllm", "", 8)]:
        if runtime:
            ask(page, runtime, budget)
        page.click(f"{ANSWER}:visible summary")
        [answer] = json.loads(quantsweep(*shlex.split(copy(page, ".best"))[1:], "--json").out)
        assert (answer["model"], answer["dataset"], answer["runtime"]) == (label, label, runtime)
        assert answer["best"]["bits"] == bits
        export = ["export", answer["best"]["trial_id"], "DIR", "--format", "compressed-tensors"]
        assert shlex.split(copy(page, ".export")) == ["quantsweep", *export, "--results", str(results)]


def test_a_question_without_an_answer_says_what_to_do(visit, tmp_path):
    rows = [filed(row(bits=4), 110.00004, VLLM), filed(row(bits=8), 165.0, VLLM), filed(comb(), 100.0)]
    page = visit(page_of(tmp_path, rows), "phone")
    ask(page, "llama.cpp", 200)
    refusal = quantsweep("best", "--for", "llama.cpp", "--results", tmp_path).err
    assert texts(page, f"{ANSWER} h2") == ["Nothing to ship for llama.cpp"]
    assert texts(page, f"{ANSWER} p")[0] in refusal
    ask(page, "vllm", -1)
    assert texts(page, f"{ANSWER} h2") == ["That is not a size"]
    ask(page, "vllm", 110)
    for budget, made in [("110.1", rows[0]), ("165", rows[1])]:
        page.tap(f"{ANSWER} [data-budget]")
        assert page.input_value("[name=budget]") == budget
        assert texts(page, f"{ANSWER} h2") == [f"Ship woq, {made['bits']} bits"]
        assert page.locator(".call-out text:visible").all_text_contents() == [f"woq, {made['bits']} bits"]
        assert page.get_attribute("#trials .picked", "data-trial") == made["trial_key"]


@pytest.fixture
def nightly(tmp_path, monkeypatch):
    """Runs `nightly` as if it had measured these rows, and returns its exit code."""

    def run(*rows, **spec):
        def execute(spec, _):
            later = len(read_manifests(tmp_path))
            return store_run(tmp_path, rows, later, kind="nightly", spec=spec.model_dump(mode="json"))

        monkeypatch.setattr(night, "execute", execute)
        spec |= {"name": "s", "models": ["phi"], "datasets": ["pydoc"], "methods": ["nf4"]}
        (tmp_path / "s.json").write_text(json.dumps(spec))
        code = quantsweep("nightly", tmp_path / "s.json", "--results", tmp_path).code
        write_reports(tmp_path)  # the spec does not name the rows' model
        return code

    return run


GOOD = [row("base"), row(bits=8), row(bits=4)]
ERROR = "out of memory in <b>/" + "very/long/" * 60 + "path"


@pytest.mark.parametrize(
    ("last", "spec", "code", "headline", "why"),
    [
        (row(bits=4), {}, 0, "found no regression", None),
        (row(bits=4, kl=0.9), {}, 3, "regression", "woq, 4 bits"),
        pytest.param(
            row(bits=4),
            {"gates": [{"bits": 4, "max_kl": 0.1}]},
            3,
            "1 broken gate",
            "is above 0.1",
            marks=pytest.mark.slow,
        ),
        (
            row(bits=5, status="failed", error=ERROR),
            {},
            1,
            "1 failed trial",
            "woq, 5 bits: out of memory in <b>",
        ),
        pytest.param(
            row(bits=4),
            {"gates": [{"bits": 7, "max_kl": 1}]},
            2,
            "quality was not checked",
            "matches no trial",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_last_night_and_the_pick_share_a_phones_first_screen(
    visit, nightly, tmp_path, last, spec, code, headline, why
):
    nightly(*GOOD)
    assert nightly(*GOOD[: 2 if last["bits"] == 4 else 3], last, **spec) == code
    page = visit(tmp_path / "reports" / "m.html", "phone")
    assert texts(page, ".night .pill") == ["failed" if code else "passed"]
    assert headline in texts(page, ".night h2")[0]
    assert [why in reason for reason in texts(page, ".night li")] == ([True] if why else [])
    assert on_first_screen(page, ".night") and on_first_screen(page, f"{ANSWER} .export")
    if last.get("error"):
        page.tap(".night summary")
        assert texts(page, ".night li") == [f"m on text: woq, 5 bits: {ERROR}"]
    follow(page, "All models")
    assert headline in texts(page, ".night h2")[0]


def test_an_accepted_night_is_not_said_to_have_found_nothing(nightly, tmp_path):
    assert (nightly(*GOOD), nightly(*GOOD[:2], row(bits=4, kl=0.9))) == (0, 3)
    assert quantsweep("accept", "latest", "--results", tmp_path).code == 0
    page = (tmp_path / "reports" / "m.html").read_text()
    assert "the last nightly run is the baseline" in page and "no regression" not in page


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda spec: json.dumps(spec | {"models": [{"name": "m", "path": "./emptied"}]}), "emptied"),
        (lambda spec: json.dumps(spec | {"datasets": ["./gone.txt"]}), "gone.txt"),
        (lambda spec: json.dumps(spec)[:-1], "not valid JSON"),
        (lambda spec: None, "cannot read the spec"),
    ],
)
def test_a_night_that_stops_with_an_error_replaces_the_pass_before_it(
    visit, nightly, tmp_path, monkeypatch, spoil, cause
):
    assert nightly(*GOOD) == 0
    monkeypatch.undo()
    (tmp_path / "emptied").mkdir()
    spec = tmp_path / "s.json"
    text = spoil(json.loads(spec.read_text()))
    spec.write_text(text) if text else spec.unlink()
    done = quantsweep("nightly", spec, "--results", tmp_path, "--in-process")
    page = visit(tmp_path / "reports" / "m.html")
    [reason] = texts(page, ".night li")
    assert done.code == 2 and texts(page, ".night .pill") == ["failed"]
    assert cause in reason and cause in done.err
    assert nightly(*GOOD) == 0
    page.reload()
    assert texts(page, ".night .pill") == ["passed"]


def test_a_refused_spec_is_known_by_its_name_wherever_it_lies_and_fails_no_other_sweep(nightly, tmp_path):
    def refused(text):
        (tmp_path / "moved.yaml").write_text(text)
        assert quantsweep("nightly", tmp_path / "moved.yaml", "--results", tmp_path).code == 2
        return "stopped with an error" in (tmp_path / "reports" / "m.html").read_text()

    assert nightly(*GOOD) == 0
    assert [refused("name: other"), refused("name: [s"), refused("name: s")] == [False, False, True]
    assert [state.sweep for state in read_states(tmp_path)] == ["s"]


def test_a_lock_that_is_held_too_long_replaces_the_pass_before_it(nightly, tmp_path):
    assert nightly(*GOOD) == 0
    with night_lock(tmp_path, "s"):
        with editing(tmp_path, "s") as state:
            state.holder.since -= timedelta(days=1)
        assert quantsweep("nightly", tmp_path / "s.json", "--results", tmp_path).code == 2
    page = (tmp_path / "reports" / "m.html").read_text()
    assert "has held the lock" in page and "is the baseline" not in page


def test_a_night_that_was_cut_short_is_no_pass_and_other_models_do_not_show_it(
    visit, nightly, tmp_path, monkeypatch
):
    def interrupted(*_):
        raise KeyboardInterrupt

    nightly(*GOOD)
    store_run(tmp_path, [row(model="other")], night=9, sweep="by-day")
    monkeypatch.setattr(night, "execute", interrupted)
    assert quantsweep("nightly", tmp_path / "s.json", "--results", tmp_path).code == 130
    write_reports(tmp_path)
    page = visit(tmp_path / "reports" / "m.html")
    assert texts(page, ".night .pill") == ["unfinished"]
    page.goto((tmp_path / "reports" / "other.html").as_uri())
    assert texts(page, ".night") == [] and "no nightly run" in page.inner_text("header")
