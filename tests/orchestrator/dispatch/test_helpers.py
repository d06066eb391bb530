from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from orchestrator.cluster.cluster import Cluster
from orchestrator.dispatch.base import Attempt
from orchestrator.dispatch.helpers import Helpers
from orchestrator.options import RunOptions
from orchestrator.planning.plan import make_plan
from orchestrator.spec import SweepSpec
from orchestrator.tasks import Hardware, WorkerInfo


class Job(SimpleNamespace):
    __hash__ = object.__hash__


def worker(pid, device="H100"):
    return WorkerInfo(Hardware(device, "", "", ""), "host", pid, 1)


@pytest.fixture
def running():
    calls = [("validate", True), ("run", True), ("run", False)]
    jobs = [Job(call=call, divisible=divisible, model="m") for call, divisible in calls]
    return {worker(n): Attempt(job, worker(n), [], started=n) for n, job in enumerate(jobs)}


def helping(running, count):
    helpers = Helpers(running, retries=1)
    return helpers, [helpers.assign(worker(10 + n), {}).lead.worker.pid for n in range(count)]


def test_helpers_spread_over_the_tasks_that_can_be_divided(running):
    helpers, leads = helping(running, 5)
    assert leads == [0, 1, 0, 1, 0]
    assert helpers.assign(worker(20, "A100"), {}) is None
    assert helpers.assign(worker(21), {"m": {"host"}}) is None


def test_one_leaves_for_each_queued_task_and_all_leave_a_task_that_has_ended(running):
    helpers, _ = helping(running, 5)
    assert (helpers.dismiss(0), helpers.dismiss(1), helpers.dismiss(1)) == ([], [worker(14)], [])
    del running[worker(1)]
    assert helpers.dismiss(3) == [worker(11), worker(13)]


def test_a_worker_that_is_through_with_a_task_is_not_sent_back_but_a_dismissed_one_is(running):
    del running[worker(1)]
    helpers, _ = helping(running, 2)
    (dismissed,) = helpers.dismiss(1)
    for pid in (10, 11):
        helpers.end(worker(pid), lost=False, now=0)
    assert dismissed == worker(11) and helpers.assign(dismissed, {}) and not helpers.assign(worker(10), {})


def test_a_task_whose_helpers_keep_failing_gets_no_more(running):
    del running[worker(1)]
    helpers, _ = helping(running, 2)
    for pid in (10, 11):
        helpers.end(worker(pid), lost=True, now=0)
    assert helpers.assign(worker(12), {}) is None


def test_the_oldest_helper_takes_over_unless_the_task_makes_a_row(running):
    helpers, _ = helping(running, 4)
    race, row = running.pop(worker(0)), running.pop(worker(1))
    assert helpers.take_over(race) and not helpers.take_over(row)
    assert running[worker(10)].task is race.task
    assert [each.worker for each in helpers.of(running[worker(10)])] == [worker(12)]
    assert helpers.dismiss(1) == [worker(11), worker(13)]


@pytest.mark.parametrize(
    "gpus, changes, options, crew",
    [
        (4, {}, {}, 4),
        (3, {}, {}, 0),
        (16, {}, {}, 8),
        (16, {}, {"workers": 12}, 12),
        (4, {}, {"in_process": True}, 0),
        (2, {"search": {"max_size_mb": 5}}, {}, 2),
        (1, {"search": {"max_size_mb": 5}}, {}, 0),
        (0, {}, {"workers": 4}, 0),
    ],
)
def test_only_a_run_that_would_leave_workers_idle_has_a_crew(sweep, fake_gpus, gpus, changes, options, crew):
    fake_gpus(*(f"{n}, GPU-{n}, H100, 80000, Disabled" for n in range(gpus)))
    sweep.change(methods=[{"method": "woq", "bits": [4, 8]}], calibration={"path": "./other.txt"}, **changes)
    cluster = Cluster(make_plan(SweepSpec.from_file(sweep.path)), RunOptions(**options), ExitStack(), print)
    assert (len(cluster.trials), cluster.crew(cluster.trials)) == (3, crew)
