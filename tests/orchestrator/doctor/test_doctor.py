"""`quantsweep doctor` on the CPU, on the pretend GPU, and on Ray's logical GPUs that crash and hang."""

import json
import socket
from importlib.metadata import version

import pytest

from benchmarks.loopback_cluster import loopback_cluster
from orchestrator.doctor import devices, examine, node
from orchestrator.doctor.findings import Finding, Report
from quant.errors import DeviceError
from quant.targets.registry import CONTAINERS, DEFAULT_RUNTIME, RUNTIMES
from tests.orchestrator.doctor.standin import SESSION
from tests.pretend_cuda import pretend_cuda

HOST, SECRET = socket.gethostname(), "an-access-token-1234"


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTSWEEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("QUANTSWEEP_LLAMA_CPP", str(tmp_path))
    monkeypatch.setenv("HF_TOKEN", SECRET)


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setattr(examine, "SESSION", SESSION)


def statuses(printed, ending):
    (found,) = [each for place, each in json.loads(printed.out).items() if place.endswith(ending)]
    return {each["check"]: each["status"] for each in found}


def test_each_gpu_is_checked_though_one_crashes_and_one_hangs(cli, fake_gpus, scripted):
    fake_gpus(*(f"{n}, GPU-{n}, NVIDIA A100, 81920, Disabled" for n in range(3)))
    printed = cli("doctor", "--timeout", 8, "--json", expect=3)
    assert [statuses(printed, f"GPU {n}") for n in range(3)] == [
        {"device": "ok", "first": "ok", "second": "ok"},
        {"device": "ok", "first": "failed", "second": "failed"},
        {"device": "ok", "first": "failed", "second": "unchecked"},
    ]
    for words in ("3 × NVIDIA A100", "fallen off the bus", "no answer in 8.0 s", "401 for [redacted]"):
        assert words in printed.out
    assert SECRET not in printed.out + printed.err


@pytest.mark.slow
def test_on_a_cluster_it_checks_every_node_and_tells_of_gpus_that_are_held(cli, scripted, monkeypatch):
    import ray

    monkeypatch.setattr(devices, "_PLACING_SECONDS", 25)
    with loopback_cluster() as cluster:
        free, held = (cluster.add_node(num_cpus=1, num_gpus=1, resources={name: 1}) for name in ("a", "b"))
        ray.init(address=cluster.address)
        ray.get(ray.util.placement_group([{"GPU": 1, "b": 1}], lifetime="detached").ready())  # another job's
        ray.shutdown()
        printed = cli("doctor", "--address", cluster.address, "--json", expect=1)
    assert set(statuses(printed, f"{free.node_id[:8]}, GPU 0").values()) == {"ok"}
    assert statuses(printed, held.node_id[:8])["1 GPU"] == "unchecked"
    assert statuses(printed, cluster.head.node_id[:8])["libraries"] == "ok"
    assert len(json.loads(printed.out)) == 4


@pytest.mark.slow
def test_without_a_gpu_it_checks_the_cpu_and_leaves_nothing_behind(cli, tmp_path):
    printed = cli("doctor")
    assert f"{HOST}, CPU" in printed.out and f"torch {version('torch')}" in printed.out
    assert printed.out.count("equals the plain path") == 2 and " 0 failed" in printed.out.splitlines()[-1]
    assert {path.name for path in (tmp_path / "cache").iterdir()} <= {"kernels"}


@pytest.fixture
def small_gpu(monkeypatch):
    monkeypatch.setattr("quant.checkup.hardware.TIMED_WIDTH", 32)
    monkeypatch.setattr("quant.checkup.hardware._PIECE_WORDS", 1 << 20)
    monkeypatch.setattr("quant.metrics.latency.STEPS", 3)
    with pretend_cuda(memory_bytes=10**8):
        yield


@pytest.mark.slow
def test_a_sound_gpu_passes_every_check(cli, small_gpu):
    found = statuses(cli("doctor", "--in-process", "--json"), "GPU")
    assert set(found.values()) == {"ok"}
    assert {"memory", "rounding kernel", "int4 kernel", "trial of gguf", "CUDA graphs"} <= found.keys()


def test_a_wrong_kernel_fails_its_check_and_no_other(cli, small_gpu, monkeypatch):
    from tests.pretend_cuda.kernels import STAND_INS

    monkeypatch.setattr("quant.checkup.trials.CONTAINERS", {})
    monkeypatch.setitem(STAND_INS, "rounding_kernel", lambda given: None)
    lines = cli("doctor", "--in-process", expect=3).out.splitlines()
    (failed,) = [line for line in lines if line.startswith("  FAILED")]
    assert "rounding kernel" in failed and "gives wrong values" in failed
    assert " passed, 1 failed, " in lines[-1]


def test_a_broken_driver_is_a_finding_and_the_rest_is_still_checked(cli, scripted, monkeypatch):
    def broken():
        raise DeviceError("nvidia-smi fails")

    monkeypatch.setattr("orchestrator.planning.machine.visible_gpus", broken)
    monkeypatch.setattr(node, "visible_gpus", broken)
    printed = cli("doctor", "--in-process", "--json", expect=3)
    assert (statuses(printed, HOST)["GPUs"], statuses(printed, "CPU")["second"]) == ("failed", "ok")


@pytest.mark.parametrize(
    ("script", "status", "words"),
    [
        (None, "absent", "is not found"),
        ("echo 'version: 9222 (abc)' >&2; echo built >&2", "warning", "version: 9222 (abc), but without"),
        ("echo 'libgomp.so.1: not found'; exit 127", "warning", "--version fails: libgomp"),
    ],
)
def test_a_runtimes_program(script, status, words, tmp_path):
    runtime = RUNTIMES[DEFAULT_RUNTIME]
    if script:
        (program := tmp_path / runtime.command[0]).write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        assert CONTAINERS[runtime.container].find_program(program.name)
    found = node._runtime(runtime)
    assert found[0] == status and words in found[1]


def test_a_cache_that_cannot_be_written_is_a_warning(tmp_path):
    (tmp_path / "cache").touch()
    assert node._cache()[0] == "warning"


def test_the_report_holds_no_secret_home_folder_or_control_character(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    report, text = Report(), f"/home/ada/x {SECRET} https://me:pw@host \x1b[2J"
    report.add("node", Finding("disk", "failed", text, text))
    assert str(report).count("~/x [redacted] https://[redacted]@host \\x1b[2J") == 2


def test_bad_usage(cli):
    assert "leave out --address" in cli("doctor", "--in-process", "--address", "auto", expect=2).err
    assert "is not HOST:PORT" in cli("doctor", "--address", "nonsense", expect=2).err
