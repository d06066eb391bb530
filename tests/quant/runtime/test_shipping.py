"""What a row says of its export, and of simulated arithmetic."""

import pytest
import torch
import transformers

from quant.errors import InputError
from quant.runtime.session import Session
from tests.served import checkpoint, export
from tests.tiny import tiny_trial

W4 = {"method": "woq", "bits": 4}
EVERYWHERE = ["vllm (SM80+, TP 1/2/4)", "transformers", "sglang (SM80+, TP 1/2)"]


@pytest.fixture(scope="module")
def run(tmp_path_factory, text_file, calibration_file):
    session, root = Session("cpu"), tmp_path_factory.mktemp("shipping")

    def run(arch="llama", dtype="bfloat16", session=session, **settings):
        if not (folder := root / f"{arch}-{dtype}").exists():
            checkpoint(folder, arch, getattr(torch, dtype))
        case = tiny_trial(folder, text_file, calibration_file, **settings)
        row = session.run(*case)
        assert row.original_size_mb in (None, (folder / "model.safetensors").stat().st_size / 1e6)
        return case, row

    return run


def test_base_is_the_checkpoint_as_it_was_downloaded(run):
    _, row = run(method="base")
    assert row.file_size_mb == row.original_size_mb == pytest.approx(row.model_size_mb / 2, rel=0.01)
    assert (row.runs_on, row.notes) == ([*EVERYWHERE[:2], "sglang (SM80+, TP 1/2/4)"], None)


@pytest.mark.parametrize(
    "arch, settings, runs_on, note",
    [
        ("llama", W4, EVERYWHERE, "rounds the scales to bfloat16; `served_scales: true`"),
        (
            "llama",
            {**W4, "served_scales": True, "group_size": 64},
            ["vllm (SM80+, TP 1/2)", *EVERYWHERE[1:]],
            None,
        ),
        ("llama", {**W4, "dtype": "float16"}, ["vllm (SM75+, TP 1/2/4)", *EVERYWHERE[1:]], None),
        ("llama", {"method": "fp8"}, EVERYWHERE, "rounds the scales"),
        ("llama", {**W4, "bits": 8, "activations": "fp8"}, ["transformers"], "only at 4 symmetric bits"),
        ("llama", {**W4, "layers": {"skip": ["*.k_proj"]}}, ["transformers"], "it fuses"),
        (
            "llama",
            {**W4, "layers": {"skip": ["*.o_proj"]}},
            [*EVERYWHERE[:2], "sglang (SM80+, TP 1/2/4)"],
            "*.o_proj stay unquantized, and hold 10.0%",
        ),
        ("llama", {**W4, "group_size": 48}, [], "groups of 48 do not divide the 128 inputs"),
        ("llama", {"method": "comb", "function": "asinh", "bits": 4}, [], None),
        ("llama", {"method": "hqq"}, [], None),
        ("gemma2", {"method": "awq", "bits": 4}, [*EVERYWHERE[:2], "sglang (SM80+, TP 1)"], None),
        (
            "gpt2",
            {"method": "nvfp4", "activations": "fp4", "kv_cache": "fp8"},
            [],
            "no compressed-tensors export",
        ),
        (
            "mixtral",
            {"method": "fp8", "activations": "fp8"},
            ["vllm (SM89+, TP 1/2/4)", "sglang (SM89+, TP 1/2/4)"],
            "misreads",
        ),
        ("mixtral", {"method": "fp8"}, ["transformers"], "FP8 experts need FP8 activations"),
        ("mixtral", {**W4, "activations": "int8"}, [], "experts take int8 activations only"),
    ],
)
def test_a_row_has_the_size_and_the_runtimes_of_its_real_export(run, arch, settings, runs_on, note, tmp_path):
    case, row = run(arch, **settings)
    assert (row.status, row.runs_on) == ("ok", runs_on), row.error or row.notes
    assert row.notes is None if note is None else note in row.notes
    assert row.file_size_mb == export(
        case, row, tmp_path / "out", "compressed-tensors" if runs_on else "packed"
    )
    assert row.file_size_mb < 0.65 * row.original_size_mb
    if not runs_on:
        with pytest.raises(InputError, match="no runtime would load"):
            export(case, row, tmp_path / "refused")
        row.runs_on = None  # as in a row of an earlier release
        with pytest.raises(InputError, match="no runtime would load"):
            export(case, row, tmp_path / "refused")


@pytest.mark.parametrize(
    "settings", [{"method": "mxfp4"}, {**W4, "activations": "int8"}, {**W4, "kv_cache": "fp8"}]
)
def test_simulated_arithmetic_is_labelled_and_has_no_time(run, settings):
    _, row = run(**settings)
    assert row.kernel == "simulated" and "simulated" in row.notes
    assert (row.time_ms, row.prefill_ms, row.peak_mem_alloc_mb) == (None, None, None)


def test_a_streamed_model_gets_the_same_folds_scales_and_scores(run):
    settings = {
        "method": "nvfp4",
        "activations": "fp4",
        "smoothquant": 0.5,
        "kv_cache": "fp8",
        "rounding": "gptq",
    }
    whole, streamed = (run(session=Session("cpu", device_bytes=size), **settings)[1] for size in (None, 1))
    assert streamed.streamed and not whole.streamed
    for column in ("layer_errors", "window_kl", "file_size_mb", "runs_on"):
        assert getattr(streamed, column) == getattr(whole, column), column


def test_a_speech_model_takes_activations_but_no_kv_cache(whisper_dir):
    from quant import quantize
    from quant.errors import UnsupportedError

    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(whisper_dir)
    batch = {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": torch.arange(20)[None]}
    settings = {"bits": 8, "activations": "int8", "static_activations": True, "smoothquant": 0.5}
    with torch.no_grad():
        before, after = (
            model(**batch).logits,
            quantize(model, calibration=[batch], **settings)(**batch).logits,
        )
    assert 0 < (after - before).norm() < 0.2 * before.norm()
    with pytest.raises(UnsupportedError, match="kv_cache needs a text model"):
        quantize(model, bits=8, kv_cache="fp8", calibration=[batch])
