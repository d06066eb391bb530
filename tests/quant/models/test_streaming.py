import dataclasses

import pytest
import torch
from transformers import AutoModelForCausalLM

from quant.config import LayerSelection
from quant.metrics import language
from quant.models.streaming import stream
from quant.runtime.session import Session
from tests.tiny import tiny_config, tiny_model, tiny_trial, write_audio

OF_THE_DEVICE = {
    "time_ms",
    "time_ms_iqr",
    "prefill_ms",
    "yardstick_ms",
    "peak_mem_alloc_mb",
    "peak_mem_reserv_mb",
}
OF_THE_DEVICE |= {"streamed", "notes", "kernel", "cuda_graphs"}
EVAL = {"window": 128, "max_tokens": 2560}


def both_rows(trial, device_bytes, tmp_path, monkeypatch):
    rows = []
    for name, size in (("resident", None), ("streamed", device_bytes)):
        monkeypatch.setenv(
            "QUANTSWEEP_CACHE", str(tmp_path / name)
        )  # so that each gathers its own statistics
        rows.append(Session("cpu", device_bytes=size).run(*trial))
    resident, streamed = (
        {k: v for k, v in dataclasses.asdict(row).items() if k not in OF_THE_DEVICE and not k.endswith("_s")}
        for row in rows
    )
    assert rows[0].status == "ok", rows[0].error
    assert streamed == resident | {"model_size_mb": pytest.approx(resident["model_size_mb"])}
    assert (rows[0].streamed, rows[1].streamed) == (False, True)
    return rows


@pytest.mark.parametrize(
    ("arch", "method"),
    [
        ("llama", {}),
        ("llama", {"method": "comb", "function": "asinh", "bits": 4}),
        ("llama", {"method": "ao_woq", "bits": 4}),
        (
            "llama",
            {"method": "woq", "bits": 4, "layers": LayerSelection(include=("*", "lm_head", "*embed_tokens"))},
        ),
        ("gpt2", {"method": "gptq", "bits": 4}),
        ("gemma2", {"method": "woq", "target_bits": 4.5, "rounding": "gptq"}),
        ("mixtral", {"method": "woq", "target_bits": 5, "sequential": True}),
    ],
)
def test_a_streamed_trial_gives_the_row_of_a_resident_one(
    arch, method, text_file, calibration_file, tmp_path, monkeypatch
):
    folder = tiny_model(tmp_path / "model", arch)
    # A 16-bit checkpoint is widened block by block, so a block that was not brought in would not run.
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(tmp_path / "narrow")
    (tmp_path / "narrow/model.safetensors").replace(folder / "model.safetensors")
    trial = tiny_trial(folder, text_file, calibration_file, eval=EVAL, **method)
    _, streamed = both_rows(trial, 8e6, tmp_path, monkeypatch)
    if method.get("method") == "ao_woq":  # in bfloat16, the quantized model fits where the original does not
        assert (streamed.time_ms > 0, streamed.notes) == (True, None)
    else:
        assert (streamed.time_ms, streamed.peak_mem_alloc_mb) == (None, None)
        assert "does not fit the device" in streamed.notes


def test_speech_streams_too(whisper_dir, tmp_path, monkeypatch):
    scored, other = write_audio(tmp_path / "a", clips=1), write_audio(tmp_path / "b", seed=1, clips=1)
    both_rows(tiny_trial(whisper_dir, scored, other, method="gptq", bits=8), 1, tmp_path, monkeypatch)


def test_each_block_is_brought_in_once_for_all_the_batches():
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(num_hidden_layers=3)).eval()
    windows = torch.randint(3, 256, (9, 16))
    expected = language.run_reference(model, windows, language.Batching(tokens=32))
    brought = []
    stream(model, brought.append)
    found = language.run_reference(model, windows, language.Batching(tokens=32, passes=5))
    assert brought == list(model.model.layers)
    assert torch.equal(found.hidden, expected.hidden)
