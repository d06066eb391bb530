import pytest

from orchestrator.planning.machine import Gpu, Machine, Node, visible_gpus
from orchestrator.planning.plan import make_plan
from orchestrator.planning.sizing import Request, check_fit, choose_device, make_request
from orchestrator.spec import Resources, SweepSpec
from quant.errors import DeviceError

GB = 10**9


@pytest.fixture
def trials(sweep):
    def of(parameters, device="cpu"):
        made = make_plan(SweepSpec.from_file(sweep.path)).trials(device)
        model = made[0].model.model_copy(update={"parameters": int(parameters)})
        return [trial.model_copy(update={"model": model}) for trial in made]

    return of


def gpu_node(gpus, gpu_gb, memory_gb):
    machine = Machine("n", "cpu", {}, (Gpu("A100", gpu_gb * GB),) * gpus)
    return Node("n", 64, gpus, memory_gb * GB, "id", {"A100"}, machine)


def test_gpus_follow_cuda_visible_devices_and_a_mig_part_has_no_name(fake_gpus, monkeypatch):
    fake_gpus(
        "0, GPU-aa, A100, 40960, Disabled", "1, GPU-bb, L4, 23034, [N/A]", "2, GPU-cc, H100, 81559, Enabled"
    )
    assert visible_gpus() == (Gpu("A100", 40 * 2**30), Gpu("L4", 23034 * 2**20), Gpu(None, None))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,GPU-aa")
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    assert [gpu.name for gpu in visible_gpus()] == [None, "A100"]
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    for visible, names in [("1", ["L4"]), ("GPU-b,0", ["L4", "A100"]), ("MIG-x", [None]), ("", [])]:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert [gpu.name for gpu in visible_gpus()] == names


@pytest.mark.parametrize(
    "resources, gpus, wait, device",
    [
        ({}, 8, False, "cuda"),
        ({"gpus": 1}, 0, False, "cpu"),
        ({"gpus": 1}, 0, True, "cuda"),
        ({"accelerator_type": "A100"}, 0, False, "cuda"),
        ({"device": "cpu", "gpus": 1}, 8, False, "cpu"),
    ],
)
def test_auto_takes_cuda_where_there_are_gpus(resources, gpus, wait, device):
    assert choose_device(Resources(**resources), [Node("n", 8, gpus, GB)], wait) == device


def test_a_share_of_a_gpu_never_spans_two():
    node = gpu_node(2, 80, 1000)
    assert [Request("cuda", share, 0).slots(node) for share in (1, 0.5, 0.4, 0.1)] == [2, 4, 4, 20]
    assert Request("cuda", 1, 0, "H100").slots(node) == 0
    assert Request("cuda", 1, 0).threads(node) == 32


@pytest.mark.parametrize(
    "parameters, workers, slots, threads", [(1e8, None, 4, 4), (3e9, None, 2, 8), (1e8, 8, 8, 2)]
)
def test_cpu_workers_share_the_cores_and_fit_in_memory(trials, parameters, workers, slots, threads):
    node = Node("n", 16, 0, 48 * GB)
    request = make_request(Resources(), "cpu", [node], trials(parameters), workers)
    assert (request.slots(node), request.threads(node)) == (slots, threads)
    assert make_request(Resources(), "cpu", [node], trials(parameters)[:1], workers) == request


def test_only_the_cpu_refuses_a_large_model_and_tight_memory_is_told(trials):
    with pytest.raises(DeviceError, match=r"280.0 GB in float32, and the largest node has 64.0 GB"):
        check_fit(Request("cpu", 0, 1), {"id": 1}, [gpu_node(0, 0, 64)], trials(70e9))
    request = Request("cuda", 1, 0)
    assert check_fit(request, {"id": 8}, [gpu_node(8, 80, 2000)], trials(70e9, "cuda")) == []
    assert check_fit(request, {"id": 8}, [gpu_node(8, 80, 1000)], trials(8e9, "cuda")) == []
    (warning,) = check_fit(request, {"id": 8}, [gpu_node(8, 80, 64)], trials(8e9, "cuda"))
    assert "8 workers and their caches" in warning
