"""Nights of a stand-in model: under wrong clocks, and with a search that has a goal."""

import json
from dataclasses import replace
from datetime import timedelta
from unittest import mock
from xml.etree import ElementTree

import pytest

from orchestrator.nightly import night
from orchestrator.run import execute
from orchestrator.store import read_manifests
from orchestrator.store.nightly_state import read_state
from tests.orchestrator.clocks import HOUR, YEAR, clock_off_by
from tests.orchestrator.command import quantsweep
from tests.orchestrator.nightly.faults import lock_held
from tests.orchestrator.standin import SESSION, ScriptedSession
from tests.orchestrator.sweeps import Sweep


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    made = Sweep(tmp_path, name="s")
    monkeypatch.setattr(night, "execute", lambda spec, how: execute(spec, replace(how, session=SESSION)))
    made.ask = lambda *words: quantsweep(*words, "--results", made.results)
    made.night = lambda *options: made.ask("nightly", made.path, "--in-process", *options)
    return made


def with_goal(sweep, **goal):
    sweep.change(calibration="./other.txt", search={"max_windows": 4, **goal})


def cut_off(sweep):
    """Interrupts a night after its first trial."""
    run, calls = ScriptedSession.run, iter([True, False])

    def once(*arguments, **options):
        if not next(calls):
            raise KeyboardInterrupt
        return run(*arguments, **options)

    with mock.patch.object(ScriptedSession, "run", once):
        assert sweep.night().code == 130


@pytest.mark.parametrize("errors", [(YEAR, timedelta(0)), (timedelta(0), -HOUR)])
def test_a_night_measures_and_races_afresh_and_can_be_accepted(sweep, errors):
    with_goal(sweep, max_kl=0.01)
    with clock_off_by(errors[0]):
        assert sweep.night().code == 0
    first = [event["name"] for event in sweep.events("run") + sweep.events("validate")]
    with clock_off_by(errors[1]):
        assert sweep.night().code == 0
        again = [event["name"] for event in sweep.events("run") + sweep.events("validate")]
        assert "validate 4" in first and sorted(again) == sorted(2 * first)
        sweep.change(methods=[{"method": "woq", "bits": [5, 8]}])
        done = sweep.night("--json")
        assert done.code == sweep.ask("compare").code == 2
        assert sweep.ask("accept", "latest").code == 0
    state = read_state(sweep.results, "s")
    assert state.baseline == json.loads(done.out)["run_id"] and not state.verdict.unchecked


def test_a_night_that_goes_on_reuses_its_own_rows_and_no_others(sweep):
    with clock_off_by(HOUR):
        sweep.night()
    cut_off(sweep)
    assert sweep.night().code == 0
    _, cut, last = read_manifests(sweep.results)
    assert sorted(row.run_id for row in last.rows) == [cut.run_id, last.run_id, last.run_id]


def test_a_night_that_was_cut_off_in_the_future_does_not_go_on(sweep):
    with clock_off_by(YEAR):
        cut_off(sweep)
    assert "3 trials, 0 stored" in "".join(sweep.night()[1:])


def test_a_hung_night_with_a_fast_clock_is_noticed(sweep):
    with lock_held(sweep.results, "s", hours=-24 * 365):
        assert sweep.night().code == 0
        with clock_off_by(24 * HOUR):
            done = sweep.night()
    assert done.code == 2 and "has held the lock for 24 h" in done.err


@pytest.mark.parametrize(
    ("goal", "told"),
    [
        ({"max_kl": 1e-6}, "(max_kl 1e-06); the closest is woq, 8 bits"),
        ({"max_size_mb": 3}, "(max_size_mb 3.0); the closest is woq, 4 bits"),
        ({"runtime": "llama.cpp"}, "(runtime llama.cpp); no candidate could be picked"),
    ],
)
def test_a_missed_goal_fails_every_night_and_accept_does_not_lift_it(sweep, webhook, goal, told):
    with_goal(sweep, **goal)
    junit = sweep.folder / "junit.xml"
    done = sweep.night("--junit", junit)
    assert done.code == 3 and told in done.out and told in webhook.texts[0]
    failures = ElementTree.parse(junit).findall("*/testcase/failure")
    assert len(failures) == 1 + ("closest" in told) and all(told in each.text for each in failures)
    assert sweep.ask("accept", "latest").code == 0
    assert "1 missed goal" in (sweep.results / "reports/index.html").read_text()
    again = sweep.night("--json")
    assert again.code == sweep.ask("compare").code == 3 and told in json.loads(again.out)["missed_goals"][0]


def test_a_pick_that_breaks_when_it_is_scored_in_full_misses_the_goal(sweep):
    with_goal(sweep, max_kl=0.01, keep=[{"bits": 8}])
    sweep.script({"run 4": "oom"})
    done = sweep.night()
    assert done.code == 3 and "its pick, woq, 4 bits, is failed (out of memory" in done.out
