"""Verdicts on made-up rows: tolerances for KL and tasks, changed data and models, gates, and the files for CI."""

import json
import math
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from orchestrator.nightly import night
from orchestrator.spec import SweepSpec
from orchestrator.store import read_manifests
from orchestrator.store.nightly_state import editing
from quant.errors import InputError
from tests.orchestrator.command import quantsweep
from tests.orchestrator.rows import comb, row, store_run

SPEC = {"name": "s", "models": ["phi"], "datasets": ["pydoc"], "methods": ["nf4"]}
NAN = {"status": "collapsed", "error": "the output is not finite", "perplexity": math.inf}


@pytest.fixture
def nights(tmp_path, monkeypatch):
    """Runs `nightly` on the rows that it is given, as if it had measured them."""
    results = tmp_path / "results"

    def run(*rows, options=(), **spec):
        def execute(spec, _):
            later = len(read_manifests(results))
            return store_run(results, rows, later, kind="nightly", spec=spec.model_dump(mode="json"))

        monkeypatch.setattr(night, "execute", execute)
        (tmp_path / "s.json").write_text(json.dumps(SPEC | spec))
        return quantsweep("nightly", tmp_path / "s.json", "--results", results, *options)

    run.results = results
    return run


def scored(value, stderr=0.01, metric="acc", **more):
    return {"task_scores": [{"task": "quiz", "metric": metric, "value": value, "stderr": stderr, **more}]}


def kl(value, noise=0.0):
    return {"kl_divergence": value, "kl_noise": noise}


@pytest.mark.parametrize(
    ("before", "after", "tolerances", "code"),
    [
        (kl(0.004), kl(0.005), {}, 0),
        (kl(0.004), kl(0.0051), {}, 3),
        (kl(0.004), kl(0.0079), {"kl": 1}, 0),
        (kl(1e-4, 1e-3), kl(1e-3, 1e-3), {}, 0),
        (kl(1e-4, 1e-3), kl(2e-3, 1e-3), {}, 3),
        (kl(1e-4, None), kl(2e-4), {}, 3),
        (kl(0.0), kl(1e-9), {}, 0),
        (kl(0.0), kl(1e-3), {}, 3),
        (kl(0.004), kl(None), {}, 2),
        (kl(0.004), kl(math.nan), {}, 2),
        ({}, {"perplexity": None}, {}, 2),
        ({}, {"time_ms": None, "peak_mem_alloc_mb": None}, {}, 0),
        (scored(0.6, 0.03), scored(0.51, 0.04), {}, 0),  # the difference has a standard error of 0.05
        (scored(0.6, 0.03), scored(0.49, 0.04), {}, 3),
        (scored(0.6, 0.03), scored(0.54, 0.04), {"tasks": 1}, 3),
        (scored(0.6), scored(0.9), {}, 0),
        (scored(0.6), scored(0.9, higher_is_better=False), {}, 3),
        (scored(20, None, "word_perplexity"), scored(20.2, None, "word_perplexity"), {}, 3),
        (scored(20, None, "word_perplexity"), scored(15, None, "word_perplexity"), {}, 0),
        (scored(0.6), {}, {}, 2),
    ],
)
def test_kl_and_task_scores(nights, before, after, tolerances, code):
    nights(row("base"), row() | before)
    assert nights(row("base"), row() | after, tolerances=tolerances).code == code


def pair(base, harm, **what):
    """A base and a trial with these perplexities, and a KL that never moves."""
    return row("base", perplexity=base, **what), row(kl=0.01, perplexity=base * harm, **what)


@pytest.mark.parametrize(
    ("after", "code", "told"),
    [
        (pair(100.1, 1.1, text="u"), 0, "data of text"),
        (pair(100.1, 1.1, text="u", checkpoint="b"), 2, "scores on different data"),
        (pair(238_490.0, 1.1, text="u"), 2, "base: perplexity 100.00 → 238,490"),
        (pair(50.0, 1.1, text="u"), 2, "scores on different data"),
        (pair(50.0, 1.3, text="u"), 3, "multiple of base's 1.1000 → 1.3000"),
        (pair(100.0, 1.107, text="u"), 2, "the other data may explain it"),
        (pair(90.0, 1.1, checkpoint="b"), 0, "Improvements"),
        (pair(90.0, 1.2, checkpoint="b"), 3, "multiple of base's 1.1000 → 1.2000"),
        ((row("base", perplexity=100.0, text="u"), row(kl=0.1, perplexity=110.0, text="u")), 3, "KL 0.01"),
        (pair(100.0, 1.1)[:1], 2, "woq, 4 bits: not measured, although"),
        ((*pair(100.0, 1.1), row(bits=8)), 2, "8 bits: not compared"),
    ],
)
def test_what_changed_decides_what_can_be_compared(nights, after, code, told):
    nights(*pair(100.0, 1.1))
    for done in (nights(*after), quantsweep("compare", "--results", nights.results)):
        assert done.code == code and told in done.out


def of(model, **columns):
    return [row("base", model=model), row(model=model), row(bits=8, model=model, **columns)]


def best(nights, model):
    return quantsweep("best", "--model", model, "--results", nights.results).out


def test_a_model_that_vanishes_fails_each_night_until_that_is_accepted(nights, webhook):
    nights(*of("a"), *of("b"))
    for _ in range(2):
        done = nights(*of("a"), gates=[{"max_kl": 9}])
        assert done.code == 2 and done.out.count("not measured") == 1 and "model b: only in" in done.out
    assert "b on text: not measured, although 20250101-020000-s measured it" in webhook.texts[0]
    assert "Flagged: woq" in best(nights, "b") and "Ship woq" in best(nights, "a")
    assert "quality was not checked" in (nights.results / "reports" / "b.html").read_text()
    assert quantsweep("accept", "latest", "--results", nights.results).code == nights(*of("a")).code == 0


SKIPPED, PRUNED = {"status": "skipped", "error": "no kernel"}, {"status": "pruned"}


@pytest.mark.parametrize(
    ("before", "after", "code"),
    [
        ({}, SKIPPED, 3),
        ({}, SKIPPED | {"options": {"group_size": 48}}, 2),  # it is another trial now
        ({}, SKIPPED | {"dtype": "float16"}, 2),
        (PRUNED, SKIPPED, 3),
        (SKIPPED, SKIPPED, 0),
        ({}, PRUNED, 0),
        ({}, None, 2),
        (NAN, None, 2),
        (PRUNED, None, 0),
        (SKIPPED, None, 0),
    ],
)
def test_what_the_baseline_measured_must_be_measured_again_or_pruned(nights, before, after, code):
    nights(*of("m", **before))
    assert nights(*(of("m")[:2] if after is None else of("m", **after))).code == code


@pytest.mark.parametrize(
    ("worse", "spec", "told"),
    [
        ({"kl": 0.01}, {}, "woq, 8 bits: KL 0.0025000 → 0.010000"),
        ({"status": "failed", "error": "<b>boom"}, {}, "status ok → failed"),
        ({}, {"gates": [{"bits": 8, "max_kl": 0.001}]}, "KL 0.0025000 is above 0.001"),
        ({}, {"gates": [{"bits": 8, "max_file_size_mb": 1}]}, "it has no file size"),
    ],
)
def test_nothing_says_to_ship_what_last_night_flagged(nights, worse, spec, told):
    def answers():
        reports = [
            (nights.results / "reports" / name).read_text() for name in ("m.md", "m.html", "index.html")
        ]
        return [best(nights, "m"), *reports]

    nights(*of("m"))
    assert nights(*of("m", **worse), **spec).code
    for text in answers():
        assert "Ship woq, 8" not in text and 'class="pill ship"' not in text
        assert "flagged m on text" in text and told in text
    assert all("<b>boom" not in page for page in answers()[2:])
    (answer,) = json.loads(quantsweep("best", "--json", "--results", nights.results).out)
    assert answer["best"]["bits"] == 8 and told in answer["flags"][-1]
    assert "Ship woq, 4" in quantsweep("best", "--max-bits", 5, "--results", nights.results).out
    assert nights(*of("m")).code == 0
    assert all("flagged m" not in text for text in answers()) and "Ship woq, 8" in answers()[2]


def test_accept_lifts_a_flag(nights):
    nights(*of("m")[:2])
    assert nights(*of("m")).code == 2 and "Flagged: woq, 8 bits" in best(nights, "m")
    quantsweep("accept", "latest", "--results", nights.results)
    assert "Ship woq, 8 bits" in best(nights, "m")


def test_a_baseline_of_nans_from_an_earlier_release_proves_nothing(nights):
    broken = [row("base", **NAN), row(**NAN)]
    run = store_run(nights.results, broken)
    with editing(nights.results, "s") as state:
        state.baseline = run.run_id
    again, mended = nights(*broken), nights(row("base"), row())
    assert again.code == 2 and "not healthy" in again.out and "To accept" not in again.out
    assert mended.code == 2 and "is collapsed (the output is not finite)" in mended.out


def test_a_sweep_whose_quantized_trials_never_worked_is_not_quiet(nights):
    assert [nights(row("base"), row(**NAN)).code for _ in range(2)] == [2, 2]


@pytest.mark.parametrize(
    ("gate", "code", "told"),
    [
        ({"method": "woq", "bits": 8, "max_kl": 0.0025}, 0, "1 gate check passed"),
        ({"method": "woq", "max_kl": 0.01}, 3, "woq, 4 bits: KL 0.64000 is above 0.01 (gates[0].max_kl)"),
        ({"function": "asinh", "params": "nlr", "max_kl": 0.01}, 3, "1 gate check failed"),
        ({"bits": 5, "max_kl": 1}, 2, "gates[0].max_kl matches no trial that has this figure (bits 5)"),
        ({"bits": 8, "max_wer": 1}, 2, "max_wer matches no trial"),
        ({"bits": 2, "max_kl": 100}, 3, "collapsed (the output is not finite), so it cannot pass"),
        ({"bits": 8, "max_perplexity_increase": 0.003}, 0, "passed"),
        ({"bits": 8, "max_perplexity_increase": 0.002}, 3, "perplexity increase 0.0025031"),
        ({"method": "base", "max_perplexity": 19}, 3, "base: perplexity 20.000 is above 19"),
        ({"bits": 8, "max_file_size_mb": 99}, 3, "file size in MB 100.00"),
        ({"bits": 4, "max_file_size_mb": 99}, 2, "it has no file size"),
        ({"bits": 8, "min_task_scores": {"quiz": 0.5}}, 0, "passed"),
        ({"bits": 8, "min_task_scores": {"quiz/acc": 0.7}}, 3, "quiz/acc 0.60000 is below 0.7"),
        ({"bits": 8, "max_task_scores": {"quiz": 0.5}}, 3, "standard error 0.01"),
        ({"bits": 8, "min_task_scores": {"quizz": 0.5}}, 2, "no score for quizz"),
    ],
)
def test_gates_hold_from_the_first_night_and_accept_does_not_lift_them(nights, gate, code, told):
    rows = [row("base"), row(), row(bits=8, file_size_mb=100.0, **scored(0.6)), row(bits=2, **NAN), comb()]
    done = nights(*rows, gates=[gate])
    assert done.code == code and told in done.out
    assert quantsweep("accept", "latest", "--results", nights.results).code == 0
    assert quantsweep("compare", "--results", nights.results).code == code
    assert ("card alarm" in (nights.results / "reports" / "index.html").read_text()) == bool(code)


def test_a_gate_on_quality_stands_in_for_the_baseline(nights):
    nights(*pair(100.0, 1.1))
    rows = (*pair(120.0, 1.1, text="u"), row(bits=8, text="u", file_size_mb=1.0))
    on_base = {"method": "base", "max_perplexity": 150}
    assert nights(*rows, gates=[on_base, {"max_kl": 0.1}]).code == 0
    assert nights(*rows, gates=[on_base, {"bits": 8, "max_file_size_mb": 2}]).code == 2
    assert nights(*rows, gates=[{"method": ["base", "woq"], "max_kl": 0.1}]).code == 2


@pytest.mark.parametrize(
    ("gate", "told"),
    [
        ({"bits": 8}, "needs a limit"),
        ({"maxkl": 1}, "did you mean 'max_kl'"),
        ({"max_kl": -1}, "at least 0"),
        ({"model": "phy", "max_kl": 1}, "no model with this label"),
        ("woq", "must be a mapping"),
    ],
)
def test_a_bad_gate_is_refused(gate, told):
    with pytest.raises(InputError, match=told):
        SweepSpec.from_dict(SPEC | {"gates": [gate]})


def outcomes(path):
    suite = ElementTree.parse(path).find("testsuite")
    found = {case.get("name"): next((child.tag for child in case), "passed") for case in suite}
    totals = [list(found.values()).count(kind) for kind in ("failure", "error", "skipped")]
    assert [int(suite.get(name)) for name in ("failures", "errors", "skipped")] == totals
    return found


@pytest.mark.parametrize("command", ["nightly", "compare"])
def test_the_files_for_ci_name_each_trial_and_keep_text_as_text(nights, tmp_path, monkeypatch, command):
    monkeypatch.setenv("HF_TOKEN", "very-secret-token")
    model = '<b>*m*</b> [a](http://b) `c` &amp; ]]> "é" _d_'
    xml, md = tmp_path / "ci" / "junit.xml", tmp_path / "ci" / "summary.md"
    options = ["--junit", xml, "--summary", md]
    same = [row("base", model=model), row(bits=2, model=model, **NAN)]
    nights(*same, row(model=model))
    failure = {"status": "failed", "error": "\x1b[31m\0 very-secret-token\n# <img src=x>"}
    rows = [*same, row(model=model, **failure), row(bits=8, model=model)]
    assert nights(*rows, options=options if command == "nightly" else ()).code == 3
    if command == "compare":
        assert quantsweep("compare", "--results", nights.results, *options).code == 3
    assert outcomes(xml) == {
        "verdict": "failure",
        "base": "passed",
        "woq, 2 bits": "skipped",
        "woq, 4 bits": "failure",
        "woq, 8 bits": "error",
    }
    assert ElementTree.parse(xml).findall("*/testcase")[1].get("classname") == f"{model} on text"
    inline = [child for token in MarkdownIt().parse(md.read_text()) for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    assert any(child.content.startswith(f"{model} on text: woq, 4 bits: status") for child in inline)
    assert "very-secret" not in xml.read_text() + md.read_text()


def test_an_error_replaces_the_files_of_a_good_night(nights, tmp_path):
    options = ["--junit", tmp_path / "j.xml", "--summary", tmp_path / "s.md"]
    nights(row(), options=options)
    assert outcomes(tmp_path / "j.xml") == {"verdict": "passed", "woq, 4 bits": "passed"}
    assert nights(row(), options=options, modles=1).code == 2
    assert (
        outcomes(tmp_path / "j.xml") == {"verdict": "error"} and "modles" in (tmp_path / "s.md").read_text()
    )


def test_a_file_that_cannot_be_written_hides_no_verdict(nights, tmp_path, webhook):
    done = nights(row(), options=["--junit", tmp_path])
    assert done.code == 2 and "cannot write" in done.err and len(webhook.texts) == 1
    assert nights(row(kl=1.0), options=["--junit", tmp_path]).code == 3
