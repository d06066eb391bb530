"""What `plan` and `run` say of Llama 3's shapes before any weights are there."""

import json
import shutil
from types import SimpleNamespace

import psutil
import pytest
from huggingface_hub import constants

from orchestrator.planning import machine
from orchestrator.planning.disk import statistics_bytes
from orchestrator.planning.dtypes import lacks_bfloat16
from orchestrator.planning.plan import make_plan
from orchestrator.planning.sizing import mapped_bytes, worker_bytes
from orchestrator.spec import SweepSpec
from quant.errors import DeviceError
from quant.models import sources

GB = 10**9
LLAMA = {
    "model_type": "llama",
    "hidden_act": "silu",
    "num_key_value_heads": 8,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "vocab_size": 128256,
}
SIZES = {
    8: {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32},
    70: {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
}


@pytest.fixture
def llama(sweep, fake_gpus, monkeypatch):
    """Puts a Hub model of which only config.json is cached into the spec, on a node with one 80 GB GPU."""
    snapshot = sweep.folder / "hub" / "models--acme--llama" / "snapshots" / ("a1" * 20)
    snapshot.mkdir(parents=True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(sweep.folder / "hub"))
    monkeypatch.setattr(sources, "_hub_snapshot", lambda *_: snapshot)
    monkeypatch.setattr(sources, "_hub_summary", lambda *_: (None, None))
    monkeypatch.setattr(sources, "fetch_model", lambda *_: snapshot)
    monkeypatch.setattr(machine, "_cgroups", list)
    monkeypatch.setenv("QUANTSWEEP_CACHE", str(sweep.folder / "cache"))
    fake_gpus("0, GPU-aa, H100, 76294, Disabled")

    def make(billions, disk=2000, memory=1000, dtype=None, **spec):
        (snapshot / "config.json").write_text(json.dumps(LLAMA | SIZES[billions]))
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=4000 * GB, free=disk * GB))
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=memory * GB))
        sweep.change(
            models=[{"path": "acme/llama", "dtype": dtype}], calibration={"path": "./other.txt"}, **spec
        )
        return snapshot

    yield make
    shutil.rmtree(sweep.folder / "hub")  # pytest would keep it, with its sparse file of 70 GB


@pytest.fixture
def plan(sweep, cli):
    def run(expect=0):
        return json.loads(cli("plan", sweep.path, "--results", sweep.results, "--json", expect=expect).out)

    return run


def trials_of(sweep):
    return make_plan(SweepSpec.from_file(sweep.path)).trials("cuda")


@pytest.mark.parametrize(
    "billions, parameters, hessians", [(8, 8_030_261_248, 33), (70, 70_553_706_496, 327)]
)
def test_sizes_come_from_the_configuration(sweep, llama, billions, parameters, hessians):
    settings = [{}, {"weighted": True}, {"rounding": "gptq"}, {"sequential": True}, {"method": "gptq"}]
    llama(billions, methods=[{"method": "woq", "bits": 4, **each} for each in settings])
    trials = [trial for trial in trials_of(sweep) if trial.method.bits]
    assert trials[0].model.parameters == pytest.approx(parameters, rel=1e-4)
    expected = [0, hessians, hessians, 0, hessians]
    assert [statistics_bytes(trial) / GB for trial in trials] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("dtype, mapped, cast", [(None, 141, 0), ("float32", 141, 0), ("float16", 0, 141)])
def test_a_streamed_worker_holds_its_codes_and_hidden_states_and_any_cast(sweep, llama, dtype, mapped, cast):
    llama(70, dtype=dtype, methods=[{"method": "woq", "bits": 4}])
    trials = trials_of(sweep)
    assert mapped_bytes(trials[0]) / GB == pytest.approx(mapped, abs=1)
    assert worker_bytes(trials, 80 * GB) / GB == pytest.approx(2.5 + 35.3 + 9.8 + cast, abs=1)


def test_a_model_that_fits_gets_no_remark(llama, plan):
    llama(8, methods=[{"method": "gptq", "bits": 4}])
    assert [plan()[key] for key in ("notes", "warnings", "refusal")] == [[], [], None]


@pytest.mark.parametrize("billions, gpus, sizes", [(70, 1, ("141.1", "80.0")), (8, 0.25, ("16.1", "20.0"))])
def test_a_larger_model_is_streamed_and_not_refused(
    sweep, llama, plan, monkeypatch, capsys, billions, gpus, sizes
):
    llama(billions, resources={"gpus": gpus})
    (note,) = plan()["notes"]
    assert (
        "takes {} GB in bfloat16 and a worker has {} GB of a GPU, so it will be streamed".format(*sizes)
        in note
    )
    monkeypatch.setattr("tests.orchestrator.standin.ScriptedSession._act", lambda *_, **__: None)
    assert [row.status for row in sweep.execute().rows] == ["ok"] * 3
    assert capsys.readouterr().err.count(note) == 1


def test_weights_that_the_disk_cannot_take_are_refused_until_they_are_there(sweep, llama, plan):
    snapshot = llama(70, disk=100)
    assert "download 141.1 GB of weights (llama)" in plan(expect=2)["refusal"]
    with pytest.raises(DeviceError, match=r"hub has 100\.0 GB free"):
        sweep.execute()
    with open(snapshot / "model-00001-of-00002.safetensors", "wb") as shard:
        shard.truncate(70 * GB)  # sparse
    assert plan()["refusal"] is None


def test_statistics_without_room_tight_memory_and_a_short_timeout_are_warnings(llama, plan):
    llama(70, disk=400, memory=128, methods=[{"method": "gptq", "bits": 4}])
    memory, disk, timeout = plan()["warnings"]
    assert "which has 128.0 GB, so each pass will read the weights from disk again" in memory
    assert "take 327.5 GB" in disk and "room for 258.9 GB after the downloads" in disk
    assert "llama notes gptq fixed 4-bit may take" in timeout and "resources.timeout is 2 h" in timeout
    llama(70, disk=490, resources={"timeout": "12h"})
    (warning,) = plan()["warnings"]
    assert "no room for 35.3 GB of llama's quantized weights" in warning
    llama(70)
    assert plan()["warnings"] == []


def test_a_tuned_gguf_trial_needs_host_memory_for_two_files_and_adams_state(sweep, llama, plan, monkeypatch):
    monkeypatch.setattr("orchestrator.planning.dry_run._unsupported", lambda _: [])  # it has no tokenizer
    llama(70, memory=100, methods=[{"method": "gguf", "type": "Q4_K_M", "tune": [0, 8]}])
    plain, tuned = (worker_bytes([trial], 80 * GB) / GB for trial in trials_of(sweep) if trial.method.type)
    assert plain == pytest.approx(2.5 + 44.1 + 9.8, abs=1)
    assert tuned - plain == pytest.approx(44.1 + 11 + 1, abs=1)
    assert any("a worker and its caches may need 11" in warning for warning in plan()["warnings"])


def test_the_cards_before_ampere_are_known_by_name():
    old = ["Tesla T4", "Tesla V100-SXM2-16GB", "Tesla P40", "NVIDIA GeForce RTX 2080 Ti", "Quadro RTX 8000"]
    new = ["NVIDIA L4", "NVIDIA A10G", "NVIDIA RTX 2000 Ada Generation", "NVIDIA H100 80GB HBM3"]
    assert list(filter(lacks_bfloat16, old + new)) == old


@pytest.mark.parametrize(
    "family, asked, used",
    [("llama", None, "float16"), ("gemma2", None, "bfloat16"), ("llama", *["bfloat16"] * 2)],
)
def test_a_t4_computes_in_float16_where_that_is_safe_and_else_is_warned_of(
    sweep, llama, plan, fake_gpus, monkeypatch, family, asked, used
):
    monkeypatch.setitem(LLAMA, "model_type", family)
    snapshot = llama(8, dtype=asked)
    monkeypatch.setattr("orchestrator.planning.dtypes.fetch_model", lambda *_, **__: snapshot)
    fake_gpus("0, GPU-aa, Tesla T4, 15360, Disabled")
    found = plan()
    assert any("Tesla T4 only emulates" in each for each in found["warnings"]) == (used == "bfloat16")
    monkeypatch.setattr("tests.orchestrator.standin.ScriptedSession._act", lambda *_, **__: None)
    ran = {row.trial_id for row in sweep.execute().rows}
    llama(8, dtype=used)
    assert (
        ran == {each["trial_id"] for each in found["trials"]} == {each.trial_id for each in trials_of(sweep)}
    )


@pytest.mark.parametrize("gpus, crawls", [(0.2, True), (0.33, False)])
def test_writing_with_a_model_that_does_not_fit_alone_is_warned_of(llama, plan, gpus, crawls):
    llama(8, resources={"gpus": gpus}, eval={"answers": 4})
    assert any("uploads 16.1 GB for each token" in warning for warning in plan()["warnings"]) == crawls


@pytest.mark.parametrize(
    "gpus, expected", [(1, "a plainly rounded copy of about 5 bits"), (0.5, "uploads 141.1 GB")]
)
def test_a_rounded_copy_writes_the_mixed_text_where_one_fits(llama, plan, gpus, expected):
    llama(70, resources={"gpus": gpus}, datasets=["mixed"])
    (warning,) = (each for each in plan()["warnings"] if "does not fit the GPU" in each)
    assert expected in warning
