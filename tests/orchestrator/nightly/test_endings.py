"""Nights that are cut short by a signal or by their cluster, with the stand-in session."""

import signal
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from orchestrator.dispatch import pool
from orchestrator.dispatch.interrupts import Interrupts
from orchestrator.nightly import night
from quant.errors import DeviceError
from tests.orchestrator.command import quantsweep
from tests.orchestrator.sweeps import DRIVER, Sweep, until


@pytest.fixture
def sweep(tmp_path):
    return Sweep(tmp_path)


@contextmanager
def started(sweep):
    command = [
        sys.executable,
        "-c",
        DRIVER,
        "nightly",
        sweep.path,
        "--results",
        sweep.results,
        "--in-process",
    ]
    hears_hangups = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)  # noqa: E731 - even under nohup
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, preexec_fn=hears_hangups) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("number", "code", "told"),
    [(signal.SIGHUP, 130, "was interrupted"), (signal.SIGKILL, -9, "was killed without a verdict")],
)
def test_a_night_that_a_signal_ends_is_reported_once(sweep, webhook, number, code, told):
    sweep.script({"run 8": "hang"})
    with started(sweep) as process:
        until(lambda: sweep.events("run 8"))
        assert "stepping aside" in quantsweep("nightly", sweep.path, "--results", sweep.results).err
        process.send_signal(number)
        assert process.wait(60) == code
    sweep.script({})
    with started(sweep) as process:
        assert process.wait(120) == 0
    (text,) = webhook.texts
    assert told in text and len(sweep.rows()) == 3


def test_a_signal_outside_the_run_itself_is_reported_too(sweep, webhook, monkeypatch):
    monkeypatch.setattr(night, "_begin", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert quantsweep("nightly", sweep.path, "--results", sweep.results).code == 130
    assert "interrupted" in webhook.texts[0]


def test_nohup_is_respected():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with Interrupts() as interrupts:
            signal.raise_signal(signal.SIGHUP)
        assert not interrupts.requested
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize(("capacity", "told"), [(0, "no node has a GPU"), (1, "other jobs may hold it")])
def test_a_night_stops_waiting_for_its_cluster(sweep, webhook, monkeypatch, capacity, told):
    """The pool is the real one, on a clock that jumps and a cluster that never places a worker."""
    waited = []

    def execute(spec, options):
        cluster = SimpleNamespace(local=False, request="", nodes=list, unmet=lambda _: "no node has a GPU")
        cluster.actor_options = dict
        workers = pool.Pool(cluster, None, options.wait, spec.resources.wait_timeout, lambda _: None)
        workers.capacity = capacity
        monkeypatch.setattr(pool, "time", SimpleNamespace(monotonic=lambda: 1 + 60 * len(waited)))
        while len(waited) < 1000:
            workers.watch()
            waited.append(60)
        raise DeviceError("it waited without end")

    monkeypatch.setattr(night, "execute", execute)
    done = quantsweep("nightly", sweep.path, "--results", sweep.results, "--wait")
    assert done.code == 2 and sum(waited) == 7260 and told in webhook.texts[0]
