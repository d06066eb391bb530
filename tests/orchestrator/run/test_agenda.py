"""The plan that a search with a goal shows, and its time left."""

import re
from dataclasses import replace

import pytest

from orchestrator.auto.effort import EFFORTS
from orchestrator.planning.estimate import guessed_pace
from orchestrator.run import monitor
from orchestrator.run.agenda import Agenda, describe_pass, pair_of
from orchestrator.tasks import Outcome, Task
from quant.config import DatasetConfig, EvalConfig, MethodConfig
from quant.config.measurement import Progress
from quant.config.model import ResolvedModel
from quant.config.trial import make_trial
from quant.progress import Timeline, advance, begin_pass, in_phase, phase, recording

MODEL = ResolvedModel(name="m", path="/m", fingerprint="m", kind="text", parameters=8 * 10**9)
WORK = EFFORTS["low"].workload(MODEL.parameters, 2, 0, 2, 1, 2, 0.5, 0, replies=12 * 32)


def task_of(call, **method):
    data, config = (
        DatasetConfig(name="d", path="pydoc"),
        MethodConfig(**method or {"method": "gptq", "bits": 4}),
    )
    trial = make_trial(
        MODEL, data, "d", config, device="cpu", eval=EvalConfig(window=256), calibration_fingerprint="c"
    )
    return Task(call, trial, lambda task, outcome: None)


@pytest.fixture
def begun():
    """The agenda, its forecast, and the seconds that are guessed for each of the forecast's passes."""
    agenda, forecast = Agenda(), task_of("forecast")
    agenda.foresee(pair_of(forecast.trial), 14, WORK)
    agenda.add("forecast", forecast)
    agenda.add("baseline", task_of("run", method="base"))
    agenda.announce()
    return agenda, forecast, WORK.passes("forecast")


@pytest.mark.parametrize("workers", [1, 8])
def test_the_time_left_starts_at_what_auto_announced(begun, workers):
    begun[0].crew = workers
    assert begun[0].progress({}, workers)[1] == pytest.approx(WORK.seconds(workers), rel=0.005)


def test_the_estimate_holds_the_replies_of_the_original_the_usual_choice_and_both_finalists():
    more = WORK.seconds(1) - replace(WORK, replies=0).seconds(1)
    assert more == pytest.approx(4 * 12 * 32 * 2.5 * guessed_pace(MODEL.parameters, "cpu", 2))


def test_a_slow_machine_shows_in_the_time_left_before_the_first_task_ends(begun):
    agenda, forecast, passes = begun
    shares = []
    for detail, done in [
        ("sensitivities", 8),
        ("sensitivities", 16),
        ("Hessians", 8),
        (None, 0),
        ("Hessians", 16),
    ]:
        agenda.see(forecast, Progress("calibration", done, done and 16, detail))
        shares.append(agenda.progress({forecast: 1.0}, 1)[0][0].share)
    assert shares == sorted(shares) and shares[0] > 0 and shares[-1] < 1
    behind = passes["sensitivities"] + passes["Hessians"]
    left = agenda.progress({forecast: 3 * behind}, 1)[1]
    assert left == pytest.approx(3 * (WORK.seconds(1) - behind), rel=0.15)


def test_the_tables_of_a_forecast_are_told_apart(begun):
    agenda, forecast, passes = begun
    said = [agenda.see(forecast, Progress("calibration", n, 4, "errors of the formats")) for n in (3, 3, 2)]
    assert said[1:] == ["errors of the formats 3/4", "errors of the formats 2/4, table 2"]
    share = 1 - passes["errors of the formats"] / 4 / sum(passes.values())
    assert agenda.progress({}, 1)[0][0].share == pytest.approx(share, abs=0.001)


def test_statistics_that_were_on_disk_do_not_pass_for_a_fast_machine(begun):
    agenda, forecast, passes = begun
    forecast.done(forecast, Outcome(seconds=passes["errors of the formats"]))
    assert agenda.progress({}, 1)[1] == pytest.approx(WORK.seconds(1) - sum(passes.values()), rel=0.01)


def test_a_pass_keeps_its_name_and_its_count_between_items_and_its_seconds_are_the_phases():
    timeline, seen = Timeline(), []

    def items():
        seen.append(describe_pass(timeline.progress))
        begin_pass("Hessians")
        advance(3, 25)
        yield 1
        seen.append(describe_pass(timeline.progress))

    with recording(timeline), phase("quantize", 1, 2):
        for _ in in_phase("calibration", items()):
            seen.append(describe_pass(timeline.progress))
    assert seen == ["reading statistics", "quantize 1/2", "Hessians 3/25"]
    assert set(timeline.seconds) == {"quantize", "calibration"}


@pytest.fixture
def search(sweep):
    methods = [{"method": "gptq", "bits": [2, 3, 4, 6, 8], "tune": [0, 8]}]
    rules = {"max_size_mb": 5, "max_windows": 4, "keep": {"bits": 8, "tune": 0}}
    sweep.change(methods=methods, calibration="./other.txt", search=rules)
    return sweep


def steps(log):
    return re.findall(r"^(forecast|\w+ \d of [\w ]+): .* \[(?:about .* left|all done)\]$", log, re.MULTILINE)


def test_a_log_follows_the_plan_and_counts_only_candidates(search, capsys):
    (finalist,) = search.execute().picks[0].finalists
    log = capsys.readouterr().err
    assert ": 5 candidates; run " in log and "trial" not in log and "/11" not in log
    assert (
        "plan: forecast (5 candidates), baseline (about 2 models), race (about 1 candidate), "
        "tune (about 1 candidate), test (about 1 candidate); about "
    ) in log
    assert sorted(steps(log)) == [
        "baseline 1 of 2",
        "baseline 2 of 2",
        "forecast",
        "race 1 of 1",
        "test 1 of 1",
        "tune 1 of 1",
    ]
    assert log.rstrip().endswith("[all done]")
    assert (finalist.untuned_kl, finalist.tuned_kl) == pytest.approx((1.05 / 256, 0.8 * 1.05 / 256))
    search.execute()
    assert capsys.readouterr().err.rstrip().endswith("the whole search is stored")


def test_a_resumed_search_says_what_is_stored_and_a_long_task_gets_lines(search, capsys, monkeypatch):
    search.script({"run 4": "raise"})
    search.execute()
    capsys.readouterr()
    monkeypatch.setattr(monitor, "_LINE_SECONDS", 0.5)
    search.script({"run 4": 1.5})
    search.execute()
    log = capsys.readouterr().err
    assert (
        "plan: forecast (5 candidates, stored), baseline (2 models, stored), race (1 candidate, stored), "
        "tune (1 candidate, stored), test (1 candidate); about "
    ) in log
    assert steps(log) == ["test 1 of 1"]
    assert re.search(r"^test: .* 4-bit: running for .* \[about .* left\]$", log, re.MULTILINE)


def test_several_sizes_share_one_plan(search, capsys):
    search.change(search={"sizes_mb": [2, 3, 4], "max_windows": 4})
    search.execute()
    log = capsys.readouterr().err
    expected = [f"{stage} {number} of 3" for stage in ("race", "tune", "test") for number in (1, 2, 3)]
    assert steps(log)[2:] == expected and log.count("plan: ") == 1


def test_a_terminal_gets_a_bar_for_each_stage(search, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    search.script({"validate": 0.6})
    search.execute()
    shown = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", capsys.readouterr().err)
    assert re.search(r"forecast +━{24} +5 candidates +done", shown)
    assert re.search(r"tune +\S+ +0 of about 1 candidate +about \d+ \w+", shown)
    assert "/11" not in shown
