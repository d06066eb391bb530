import dataclasses
import gc
import json
import logging
import math
import os
import shutil
import time
import types

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from quant.algorithms.calibration import statistics
from quant.algorithms.gptq import HessianFactor
from quant.config import LayerSelection
from quant.errors import DeviceError, InputError
from quant.methods import comb
from quant.methods.woq import Woq
from quant.runtime import evaluator, loaded_model, tokens
from quant.runtime.session import Session
from tests.tiny import tiny_model, tiny_trial, write_audio

PHASES = ("load_s", "reference_s", "calibration_s", "quantize_s", "tune_s", "eval_s", "probe_s")
TIMES = ("yardstick_ms", "time_ms", "time_ms_iqr", "prefill_ms", *PHASES)
COMB = {"method": "comb", "function": "asinh", "params": "rnd_nlr", "bits": 3}
GPTQ = {"method": "gptq", "bits": 4}


def untimed(row):
    assert row.status == "ok", row.error
    return {key: value for key, value in dataclasses.asdict(row).items() if key not in TIMES}


def count_calls(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or real(*args, **kwargs))
    return calls


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_base_is_what_transformers_gives_in_float32(tmp_path, text_file, stored):
    folder = tiny_model(tmp_path / "llama")
    AutoModelForCausalLM.from_pretrained(folder, dtype=stored).save_pretrained(tmp_path / "cast")
    shutil.copytree(tmp_path / "cast", folder, dirs_exist_ok=True)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor(AutoTokenizer.from_pretrained(folder)(text_file.read_text())["input_ids"][:256]).view(
        4, 64
    )

    row = Session("cpu").run(*tiny_trial(folder, text_file))
    assert row.perplexity == pytest.approx(math.exp(model(ids, labels=ids).loss.item()), rel=1e-5)
    assert (row.bits, row.bits_per_weight, row.quantized_fraction, row.kl_divergence) == (32, 32, 0, 0)
    assert row.model_size_mb == pytest.approx(4 * model.num_parameters() / 1e6, rel=1e-3)
    assert min(row.time_ms, row.prefill_ms) > 0


def test_memory_falls_and_error_rises_with_the_bits(gpt2_dir, text_file):
    session = Session("cpu")
    rows = [session.run(*tiny_trial(gpt2_dir, text_file, method="woq", bits=bits)) for bits in (8, 5, 4, 2)]
    weights = 2 * 12 * 64 * 64
    assert rows[0].peak_mem_alloc_mb - rows[3].peak_mem_alloc_mb == pytest.approx(weights * 6 / 8 / 1e6)
    assert [row.bits_per_weight for row in rows] == [8.1875, 5.1875, 4.1875, 2.1875]
    assert [row.kl_divergence for row in rows] == sorted({row.kl_divergence for row in rows})
    assert (
        rows[0].quantized_fraction
        == weights / AutoModelForCausalLM.from_pretrained(gpt2_dir).num_parameters()
    )
    assert len(rows[0].layer_errors) == 8


def test_a_trial_scores_the_same_alone_after_others_and_with_siblings(
    llama_dir, gpt2_dir, text_file, monkeypatch
):
    ours = tiny_trial(llama_dir, text_file, **COMB)
    alone = untimed(Session("cpu").run(*ours))
    session = Session("cpu")
    session.run(*tiny_trial(gpt2_dir, text_file, method="woq", bits=2))
    fits = count_calls(monkeypatch, comb, "_bundles")
    other = tiny_trial(llama_dir, text_file, **COMB | {"function": "erf", "bits": 5})
    session.run(*other, siblings=[ours[0]])
    assert untimed(session.run(*ours)) == alone
    assert len(fits) == 1
    assert untimed(Session("cpu", cache_bytes=1).run(*ours, siblings=[other[0]])) == alone


def test_what_trials_share_is_paid_once(tmp_path, text_file, calibration_file, monkeypatch):
    folder = tiny_model(tmp_path / "llama", seed=7)
    shared_work = [
        (loaded_model, "load_weights"),
        (tokens, "cut_windows"),
        (evaluator.language, "run_reference"),
    ]
    calls = [count_calls(monkeypatch, *work) for work in [*shared_work, (statistics, "hessians")]]
    factored = count_calls(monkeypatch, HessianFactor, "with_diagonal")
    session = Session("cpu")
    trials = [
        tiny_trial(folder, text_file, calibration_file, method=name, bits=4)
        for name in ("gptq", "awq", "woq")
    ]
    first = [untimed(session.run(*trial)) for trial in trials][0]  # noqa: RUF015
    assert [len(found) for found in calls] == [1, 2, 1, 1]
    assert untimed(Session("cpu").run(*trials[0])) == first  # another worker of this node
    assert len(calls[-1]) == 1
    assert len(factored) == 2 * 4  # two blocks, each with four distinct inputs


def test_a_cache_too_small_for_the_baseline_still_keeps_it(llama_dir, text_file, monkeypatch):
    references, session = (
        count_calls(monkeypatch, evaluator.language, "run_reference"),
        Session("cpu", cache_bytes=1),
    )
    sibling = tiny_trial(llama_dir, text_file, **COMB | {"bits": 4})
    for trial in (tiny_trial(llama_dir, text_file, **COMB), sibling, tiny_trial(llama_dir, text_file)):
        assert session.run(*trial, siblings=[sibling[0]]).status == "ok"
    assert len(references) == 1


def test_statistics_that_the_disk_has_no_room_for_give_the_same_row(
    llama_dir, text_file, calibration_file, tmp_path, monkeypatch
):
    trial = tiny_trial(llama_dir, text_file, calibration_file, **GPTQ)
    expected = untimed(Session("cpu").run(*trial))
    monkeypatch.setenv("QUANTSWEEP_CACHE", str(tmp_path))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=10**6))
    assert untimed(Session("cpu").run(*trial)) == expected
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("method", [GPTQ, {"method": "woq", "target_bits": 4.5, "sequential": True}])
@pytest.mark.parametrize("device_bytes", [None, 1])
def test_no_copy_of_the_model_waits_for_the_garbage_collector(
    tmp_path, text_file, calibration_file, monkeypatch, method, device_bytes
):
    monkeypatch.setenv("QUANTSWEEP_CACHE", str(tmp_path))
    trial, session = (
        tiny_trial(tiny_model(tmp_path / "m"), text_file, calibration_file, **method),
        Session("cpu", device_bytes=device_bytes),
    )

    def blocks():
        return sum(type(found).__name__ == "LlamaMLP" for found in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = blocks()
        assert session.run(*trial).status == "ok"
        assert blocks() - before == 2  # the original's
    finally:
        gc.enable()


def test_a_trial_tells_its_phases_and_their_seconds(
    llama_dir, text_file, calibration_file, tmp_path, monkeypatch
):
    monkeypatch.setenv("QUANTSWEEP_CACHE", str(tmp_path))
    session, seen = Session("cpu"), []
    trial = tiny_trial(llama_dir, text_file, calibration_file, **GPTQ)
    real = Woq.quantize
    monkeypatch.setattr(Woq, "quantize", lambda *args: seen.append(session.progress) or real(*args))
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: seen.append(session.progress)):
        start = time.perf_counter()
        row = session.run(*trial)
        taken = time.perf_counter() - start
    assert list(dict.fromkeys(step.phase for step in seen)) == [
        "reference",
        "calibration",
        "quantize",
        "eval",
        "probe",
    ]
    assert [step[1:3] for step in seen if step.phase == "quantize"] == [(done, 14) for done in range(14)]
    assert {step[1:3] for step in seen if step.phase == "eval"} == {(0, 4), (2, 4)}
    assert {step.detail for step in seen if step.phase == "calibration"} == {"Hessians"}
    assert 0 < row.calibration_s < row.quantize_s
    assert 0 < sum(getattr(row, name) for name in PHASES) - row.calibration_s <= taken
    assert session.progress is None


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_kl_noise_is_the_kl_between_float32_and_the_trials_type(tmp_path, text_file, stored):
    folder = tiny_model(tmp_path / "llama")
    AutoModelForCausalLM.from_pretrained(folder, dtype=stored).save_pretrained(tmp_path / "cast")
    shutil.copytree(tmp_path / "cast", folder, dirs_exist_ok=True)
    ids = torch.tensor(AutoTokenizer.from_pretrained(folder)(text_file.read_text())["input_ids"][:128]).view(
        2, 64
    )
    models = (AutoModelForCausalLM.from_pretrained(folder, dtype=dtype) for dtype in ("float32", "bfloat16"))
    log_p, log_q = (
        (m.model(ids).last_hidden_state[:, :-1].double() @ m.lm_head.weight.double().T).log_softmax(-1)
        for m in models
    )
    expected = (log_p.exp() * (log_p - log_q)).sum(-1).mean().item()

    session, (trial, data, _) = Session("cpu"), tiny_trial(folder, text_file, method="woq", bits=8)
    assert session.run(trial, data).kl_noise == 0
    assert session.run(trial.model_copy(update={"dtype": "bfloat16"}), data).kl_noise == pytest.approx(
        expected, rel=0.02
    )
    narrowed = session.run(*tiny_trial(folder, text_file, method="ao_woq", bits=4))
    assert (narrowed.kl_noise, narrowed.logits_dtype) == (pytest.approx(expected, rel=0.02), "float32")


def test_a_budget_below_the_narrowest_codes_is_skipped(llama_dir, text_file, calibration_file):
    row = Session("cpu").run(
        *tiny_trial(llama_dir, text_file, calibration_file, method="woq", target_bits=2.1)
    )
    assert (row.status, row.error) == ("skipped", "target_bits is 2.1, but 2-bit codes take 2.222 here")


@pytest.mark.slow
def test_target_bits_and_auto_choose_per_layer(llama_dir, text_file, calibration_file):
    settings = {"method": "comb", "function": "auto", "params": "naive", "target_bits": 4.6}
    row = Session("cpu").run(*tiny_trial(llama_dir, text_file, calibration_file, **settings))
    widths = {layer["bits"] for layer in row.layer_errors}
    assert 4.55 < row.bits_per_weight <= 4.6
    assert len(widths) > 1
    assert row.bits == max(widths)
    assert len({layer["function"] for layer in row.layer_errors}) > 1


@pytest.mark.parametrize(
    "method", [{"method": "woq", "bits": 8}, COMB | {"bits": 8, "sequential": True}, GPTQ | {"bits": 8}]
)
def test_speech_rows_have_wer_and_no_language_scores(whisper_dir, tmp_path, method):
    scored, other = write_audio(tmp_path / "a", clips=2), write_audio(tmp_path / "b", seed=1, clips=2)
    trial, session = tiny_trial(whisper_dir, scored, other, **method), Session("cpu")
    session.check(*trial)
    row = session.run(*trial)
    assert (row.perplexity, row.kl_divergence, row.eval_samples) == (None, None, 2)
    assert row.wer == sum(row.clip_errors) / sum(row.clip_words)
    assert len(row.layer_errors) == 16
    assert row.time_ms > 0


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (KeyError("x"), "KeyError: 'x'"),
        (torch.OutOfMemoryError("CUDA ran out"), "out of memory: CUDA ran out"),
    ],
)
def test_a_fault_is_a_failed_row_and_the_next_trial_runs(
    llama_dir, text_file, monkeypatch, caplog, error, text
):
    def broken(*_):
        raise error

    session, trial = Session("cpu"), tiny_trial(llama_dir, text_file, method="woq", bits=4)
    with monkeypatch.context() as patch, caplog.at_level(logging.ERROR, "quant"):
        patch.setattr(Woq, "quantize", broken)
        row = session.run(*trial)
    assert (row.status, row.error, row.perplexity) == ("failed", text, None)
    assert "Traceback" in caplog.text
    assert session.run(*trial).status == "ok"


def test_weights_replaced_at_the_same_path_are_another_trial(tmp_path, text_file):
    folder, session = tiny_model(tmp_path / "llama"), Session("cpu")
    old = tiny_trial(folder, text_file)
    before, stat = session.run(*old), (folder / "model.safetensors").stat()
    tiny_model(folder, seed=1)
    os.utime(folder / "model.safetensors", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    new = tiny_trial(folder, text_file)
    assert new[0].trial_id != old[0].trial_id
    assert new[0].trial_key("cpu") == old[0].trial_key("cpu") != old[0].trial_key("another")
    assert "not those that were planned" in session.run(*old).error
    assert session.run(*new).perplexity != before.perplexity


def test_a_checkpoint_that_lacks_weights_is_not_scored_on_random_ones(tmp_path, text_file):
    path = tiny_model(tmp_path / "llama") / "model.safetensors"
    save_file({name: x.clone() for name, x in load_file(path).items() if "1.mlp.up" not in name}, path)
    assert (
        "lacks model.layers.1.mlp.up_proj.weight"
        in Session("cpu").run(*tiny_trial(path.parent, text_file)).error
    )


def test_check_refuses_what_would_fail_every_trial(tmp_path, llama_dir, text_file):
    session = Session("cpu")
    (short := tmp_path / "short.txt").write_text("ba be")
    with pytest.raises(InputError, match="dataset short has 3 tokens"):
        session.check(*tiny_trial(llama_dir, short))
    with pytest.raises(InputError, match="takes at most 128 tokens"):
        tiny_trial(llama_dir, text_file, eval={"window": 129})
    with pytest.raises(InputError, match="matches no layer"):
        session.check(
            *tiny_trial(llama_dir, text_file, layers=LayerSelection(include=("x",)), method="woq", bits=4)
        )
    bare = shutil.copytree(llama_dir, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(InputError, match="tokenizer"):
        session.check(*tiny_trial(bare, text_file))


def test_a_models_own_code_runs_only_when_trusted(tmp_path, llama_dir, text_file):
    folder = shutil.copytree(llama_dir, tmp_path / "custom")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    with pytest.raises(InputError, match="trust_remote_code: true"):
        Session("cpu").check(*tiny_trial(folder, text_file))
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_is_an_error_not_a_cpu_run():
    with pytest.raises(DeviceError, match="cannot use the GPU"):
        Session("cuda")
