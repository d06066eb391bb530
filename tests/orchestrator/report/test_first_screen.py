"""The pick and the last night, in a real browser. `quantsweep best` and `quantsweep nightly` give the right answers."""

import json
import math
import re
import shlex
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest

from orchestrator.choice.goal import Goal
from orchestrator.nightly import night
from orchestrator.query.best import find_rankings, pick
from orchestrator.query.rankings import KL
from orchestrator.report import write_reports
from orchestrator.report.choices import choices_of
from orchestrator.store import read_manifests
from orchestrator.store.nightly_state import editing, night_lock, read_states
from quant.config.functions import POOL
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
    ("runtime", "limit", "budgets", "different"),
    [
        ("vllm", "max-size-mb", (109.9, 110, 164.99, 165), 2),
        ("llama.cpp", "max-size-mb", (90.99, 91, 92, 101, 101.000001, 105, 120.5), 3),
        (None, "max-bits", (4, 4.02, 5.95, 6.18, 7.09, 8.02), 3),
        (None, "max-kl", (0, 0.0025, 0.02, 0.022, 0.0225, 0.06, 1), 5),
        pytest.param(
            None, "max-size-mb", (0, 91, 92, 101, 105, 108, 110, 120.5, 165, 1e9), 4, marks=pytest.mark.slow
        ),
    ],
)
def test_every_budget_gets_the_answer_of_best(visit, tmp_path, runtime, limit, budgets, different):
    page = visit(page_of(tmp_path, close_calls()))
    page.locator(".option", has_text=runtime or "any").click()
    page.select_option("[name=limit]", limit)
    picks = set()
    for budget in budgets:
        page.fill("[name=budget]", str(budget))
        options = ["--results", tmp_path, f"--{limit}", budget, *(["--for", runtime] if runtime else [])]
        done, [heading] = quantsweep("best", *options), texts(page, f"{ANSWER} h2")
        if done.code:
            assert (
                "no working trial" in done.err and heading.startswith("Nothing") and f" {budget}" in heading
            )
            continue
        picks.add(heading)
        reason = texts(page, f"{ANSWER} > .pair p")[0].removeprefix("On text, ").partition(";")[0]
        assert f"\n{heading}: {reason}, of " in done.out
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
        words = shlex.split(copy(page, f"{ANSWER} .export"))
        assert re.fullmatch(r"\./\w[\w-]+", words.pop(3))
        export = ["export", answer["best"]["trial_id"], "--format", "compressed-tensors"]
        assert words == ["quantsweep", *export, "--results", str(results)]


def test_every_limit_of_random_trials_gets_the_pick_and_the_ties_of_best(tmp_path):
    random = np.random.default_rng(0)
    rows = []
    for function in POOL[:14]:
        windows = 0.1 * random.lognormal(0, 0.2) * WINDOWS * random.lognormal(0, 0.15, len(WINDOWS))
        made = comb(function.name, kl=float(windows.mean()), window_kl=windows.tolist())
        rows.append(filed(made, random.uniform(90, 110), bits_per_weight=random.uniform(4, 6)))
    store_run(tmp_path, rows)
    (ranking,) = find_rankings(tmp_path, None, None, None)
    steps, stand_ins = choices_of(ranking)[0].steps, 0
    for name, column in {
        "max_size_mb": "file_size_mb",
        "max_bits": "bits_per_weight",
        "max_kl": KL.column,
    }.items():
        for value in (made[column] for made in rows):
            shown = [step for step in steps if step.limit.name == name and step.least <= value][-1].pick
            right = pick(ranking, Goal(**{name: value}))
            assert replace(shown, goal=right.goal, reason=right.reason) == right
            stand_ins += right.instead_of is not None
    assert stand_ins


def test_the_address_keeps_the_question(visit, tmp_path):
    other = [filed(row(bits=bits, dataset="z & y"), 20.0 * bits, VLLM) for bits in (4, 6, 8)]
    file = page_of(tmp_path, [*shipping_rows(), *other])
    page = visit(file)
    page.get_by_role("button", name="z & y").click()
    ask(page, "vllm", 0.7)
    page.select_option("[name=limit]:visible", "max-kl")
    page.locator("tr[data-key] a:visible").last.click()
    assert page.url.endswith("#dataset=z+%26+y&for=vllm&max-kl=0.7")
    page.reload()
    assert texts(page, f"{ANSWER} h2") == ["Ship woq, 4 bits"]
    assert page.input_value("[name=budget]:visible") == "0.7"
    for address, heading in {
        "for=llama.cpp&max-bits=5.5": "Ship gguf, Q4_K_M",
        "max-size-mb=-1": "That is not a limit",
        "dataset=gone&for=']&trial=gone&max-wer=1": "Ship gguf, 105MB",
    }.items():
        page.goto(f"{file.as_uri()}#{address}")
        page.get_by_role("heading", name=heading).wait_for(timeout=10_000)


def test_a_printed_size_fits_a_budget_of_that_figure(visit, tmp_path):
    made = filed(row(bits_per_weight=4.0231), 105.44, VLLM)
    page = visit(page_of(tmp_path, [made]))
    shown = [page.inner_text("main"), (tmp_path / "reports/m.md").read_text()]
    for text in (*shown, quantsweep("best", "--results", tmp_path).out):
        assert set(re.findall(r"\b105\.\d+", text)) == {"105.5"}
        assert set(re.findall(r"\b4\.0\d+", text)) == {"4.03"}
    refusal = quantsweep("best", "--max-size-mb", 105.4, "--max-bits", 4.02, "--results", tmp_path).err
    assert "are 4.03, scales" in refusal and "is 105.5 MB" in refusal


def test_a_question_without_an_answer_says_what_to_do(visit, tmp_path):
    rows = [filed(row(bits=4), 110.00004, VLLM), filed(row(bits=8), 165.0, VLLM), filed(comb(), 100.0)]
    page = visit(page_of(tmp_path, rows), "phone")
    ask(page, "llama.cpp", 200)
    refusal = quantsweep("best", "--for", "llama.cpp", "--results", tmp_path).err
    assert texts(page, f"{ANSWER} h2") == ["Nothing to ship for llama.cpp"]
    assert texts(page, f"{ANSWER} p")[0] in refusal
    ask(page, "vllm", -1)
    assert texts(page, f"{ANSWER} h2") == ["That is not a limit"]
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


def test_a_trial_that_broke_a_gate_is_marked_and_linked_and_the_markdown_tells(visit, nightly, tmp_path):
    broken = [GOOD[2], row(bits=3, status="failed", error="boom")]
    assert nightly(*GOOD[:2], *broken, gates=[{"bits": [3, 4], "max_kl": 0.1}]) == 3
    page = visit(tmp_path / "reports" / "index.html", "phone")
    page.tap(".night summary")
    with page.expect_event("load"):
        page.get_by_role("link", name="is above 0.1").tap()
    assert page.get_attribute("#trials .found", "data-trial") == broken[0]["trial_key"]
    page.tap(".night summary")
    page.get_by_role("link", name="cannot pass").tap()
    assert page.get_attribute("#trials .found", "data-trial") == broken[1]["trial_key"]
    assert 0 < page.locator("#trials .found").bounding_box()["y"] < page.viewport_size["height"]
    assert texts(page, "#trials .pill.flagged") == ["broken gate"] * 2
    above = (tmp_path / "reports" / "m.md").read_text().partition("## Recommendation")[0]
    assert re.search(r"\*\*Night failed\*\* \(s, .*\): 2 broken gates", above)
    assert "- Row 0, m on text: woq, 4 bits: KL 0.64000 is above 0.1" in above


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
