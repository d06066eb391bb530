import pytest
import torch

from quant.runtime.session import Session
from tests.tiny import tiny_model, tiny_trial, write_audio

pytestmark = pytest.mark.gpu
WIDE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8}


@pytest.fixture(scope="module")
def wide_dir(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("models") / "wide", initializer_range=0.02, **WIDE)


def run(session, *paths, dtype=None, **settings):
    trial, data, calibration = tiny_trial(*paths, device=session.device.type, **settings)
    return session.run(trial.model_copy(update={"dtype": dtype or trial.dtype}), data, calibration)


@pytest.mark.parametrize(
    "method",
    [
        {"method": "base"},
        {"method": "woq", "bits": 4},
        {"method": "comb", "function": "asinh", "params": "rnd_nlr_t", "bits": 4},
        {"method": "woq", "target_bits": 4.5, "rounding": "gptq", "sequential": True, "column_scales": True},
    ],
)
def test_cuda_agrees_with_the_cpu(llama_dir, text_file, calibration_file, method):
    paths = llama_dir, text_file, calibration_file
    cpu, cuda = (run(Session(device), *paths, dtype="float32", **method) for device in ("cpu", "cuda"))
    assert cuda.status == "ok", cuda.error
    assert cuda.perplexity == pytest.approx(cpu.perplexity, rel=0.02 if "rounding" in method else 2e-3)
    assert cuda.kl_divergence == pytest.approx(cpu.kl_divergence, rel=0.3)


def test_allocated_memory_is_the_quantized_models_alone(wide_dir, text_file):
    session = Session("cuda")
    first, base, eight, again = (
        run(session, wide_dir, text_file, **method)
        for method in (
            {"method": "woq", "bits": 4},
            {},
            {"method": "woq", "bits": 8},
            {"method": "woq", "bits": 4},
        )
    )
    assert (base.compute_dtype, base.bits) == ("bfloat16", 16)
    assert first.model_size_mb < first.peak_mem_alloc_mb < eight.peak_mem_alloc_mb
    assert first.peak_mem_alloc_mb < base.peak_mem_alloc_mb <= base.peak_mem_reserv_mb
    assert (again.peak_mem_alloc_mb, again.perplexity) == (first.peak_mem_alloc_mb, first.perplexity)


@pytest.mark.parametrize("method", [{"method": "gptq", "bits": 4}, {"method": "woq", "target_bits": 6}])
def test_a_streamed_trial_agrees_with_a_resident_one(
    wide_dir, text_file, calibration_file, method, tmp_path, monkeypatch
):
    resident = run(Session("cuda"), wide_dir, text_file, calibration_file, **method)
    monkeypatch.setenv("QUANTSWEEP_CACHE", str(tmp_path))
    streamed = run(Session("cuda", device_bytes=300e6), wide_dir, text_file, calibration_file, **method)
    assert (resident.streamed, streamed.streamed, streamed.time_ms) == (False, True, None), streamed.error
    assert streamed.kl_divergence == pytest.approx(resident.kl_divergence, rel=0.1)


def test_running_out_of_memory_is_a_failed_row(wide_dir, llama_dir, text_file):
    session = Session("cuda")
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(150e6 / session.device_memory_bytes)
    try:
        row, after = run(session, wide_dir, text_file), run(session, llama_dir, text_file)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert (row.status, after.status) == ("failed", "ok")
    assert row.error.startswith("out of memory")


def test_a_graph_takes_the_launches_out_of_a_step(llama_dir, text_file):
    eager, graph = (
        run(
            Session("cuda"),
            llama_dir,
            text_file,
            eval={"window": 64, "cuda_graphs": on},
            method="woq",
            bits=4,
        )
        for on in (False, True)
    )
    assert graph.status == "ok", graph.error
    assert graph.time_ms > 0
    assert graph.perplexity == eager.perplexity


def test_speech_runs_in_bfloat16(whisper_dir, tmp_path):
    row = run(Session("cuda"), whisper_dir, write_audio(tmp_path), method="woq", bits=8)
    assert (row.eval_samples, row.compute_dtype) == (3, "bfloat16"), row.error


def test_it_writes_the_mixed_text_and_calibrates_on_it(tmp_path):
    from orchestrator.planning.plan import make_plan
    from orchestrator.spec import SweepSpec
    from quant.data import MixedData
    from tests.llama_cpp import tiny_gguf_model

    model = tiny_gguf_model(tmp_path / "wide", hidden_size=256, intermediate_size=256, dtype="bfloat16")
    methods = [
        {"method": "imatrix", "type": "Q3_K_S"},
        {"method": "gguf", "type": "Q3_K_S", "fold_scales": True},
    ]
    spec = {"models": [str(model)], "datasets": ["mixed"], "eval": {"window": 64, "max_tokens": 1152}}
    trials, session = (
        make_plan(SweepSpec.from_dict(spec | {"methods": methods})).trials("cuda"),
        Session("cuda"),
    )
    rows = {
        trial.method.method: session.run(trial, MixedData("test"), MixedData("validation"))
        for trial in trials
    }
    assert [row.error for row in rows.values()] == [None] * 3
    assert len(rows["gguf"].kl_by_kind) == 9 and rows["gguf"].kl_divergence < rows["imatrix"].kl_divergence
