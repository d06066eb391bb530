"""The real dispatcher with eight simulated GPUs, on made-up prices whose sum is known."""

from collections import defaultdict

import pytest

pytest.importorskip("triton")

from benchmarks import replay
from benchmarks.random_llama import SHAPES
from benchmarks.simulated_ray import SimulatedRay


def test_simulated_calls_run_side_by_side():
    clock = SimulatedRay()
    calls = [clock.spawn(lambda seconds=seconds: clock.sleep(seconds) or seconds) for seconds in (3, 5)]
    assert (clock.wait(calls, timeout=1)[0], clock.now) == ([], 1)
    assert ([*map(clock.get, calls)], clock.now) == ([3, 5], 5)


def test_eight_gpus_divide_the_work_of_one_forecast(tmp_path, monkeypatch):
    priced = {f"harms:{name}_proj": 100.0 for name in ("q", "o")}
    monkeypatch.setattr(replay, "prices", lambda *_: defaultdict(float, priced))
    case = replay.Case(SHAPES["8B"] | {"num_hidden_layers": 4}, "llama.cpp", tmp_path)
    one, eight = (ends["forecast"] - ends["write"] for ends in map(case.replay, (1, 8)))
    assert (one, eight) == (pytest.approx(800, abs=30), pytest.approx(100, abs=15))
