"""Trials share rounded tensors through the disk, and get to the bit what they get without them."""

import dataclasses
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from quant.algorithms.calibration import disk_cache, sources
from quant.config.catalog import BUILT_IN
from quant.methods.steps import rounded_cache
from quant.runtime.quantizer import calibration_of, layers_of, quantize_trial
from quant.runtime.session import Session
from quant.runtime.weight_cache import load_weights, save_weights, sharing_of
from quant.targets.packed.weights import describe_weight, parts_of
from tests.llama_cpp import sample_text, tiny_gguf_model
from tests.tiny import tiny_model, tiny_trial

GPTQ = {"method": "gptq", "bits": 4, "group_size": 32}
MIXED = {"method": "woq", "rounding": "gptq", "group_size": 32}
FOLDED = {"method": "gguf", "fold_scales": True}
EVAL = {"window": 32, "max_tokens": 64}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTSWEEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("QUANTSWEEP_WEIGHTS_GB", raising=False)
    return tmp_path / "cache/weights"


@pytest.fixture
def rounded(monkeypatch):
    """The layers that are rounded for the cache, as they are."""
    found, real = [], rounded_cache.RoundedCache.quantize_together

    def counted(cache, jobs):
        found.extend(job.layer for job in jobs)
        return real(cache, jobs)

    monkeypatch.setattr(rounded_cache.RoundedCache, "quantize_together", counted)
    return found


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A model that every container takes, a text to score and one to calibrate on."""
    folder = tmp_path_factory.mktemp("rounded")
    for seed in (0, 1):
        (folder / f"{seed}.txt").write_text(sample_text(seed, words=2000))
    model = tiny_gguf_model(folder / "model", "llama", intermediate_size=256, tie_word_embeddings=True)
    return model, folder / "0.txt", folder / "1.txt"


def quantize(files, seed=0, device="cpu", **settings):
    trial, _, calibration = tiny_trial(*files, device=device, eval=EVAL, **settings)
    trial = trial.model_copy(update={"seed": seed})
    return quantize_trial(Session(device).load(trial), trial, calibration)


def without_cache(files, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANTSWEEP_WEIGHTS_GB", "0")
        return quantize(files, **settings)[0]


def bytes_of(weights):
    return [
        (layer, describe_weight(stored), {name: part.tolist() for name, part in parts_of(stored).items()})
        for layer, stored in weights.items()
    ]


def assert_same(ours, theirs):
    assert bytes_of(ours.weights) == bytes_of(theirs.weights)
    assert (ours.layer_errors(), ours.method.notes) == (theirs.layer_errors(), theirs.method.notes)
    for mine, other in zip(ours.weights.values(), theirs.weights.values(), strict=True):
        assert (type(mine), mine.kernel) == (type(other), other.kernel)
        assert getattr(mine, "format", None) == getattr(other, "format", None)


@pytest.mark.parametrize(
    "first, second",
    [
        ({"method": "gguf", "type": "Q4_K_M"}, {"method": "gguf", "type": "Q4_K_S"}),
        (MIXED | {"target_bits": 4.5}, MIXED | {"target_bits": 4.9}),
        pytest.param(FOLDED | {"target_mb": 0.11}, FOLDED | {"target_mb": 0.115}, marks=pytest.mark.slow),
    ],
)
def test_a_second_size_rounds_only_the_tensors_whose_format_is_new(
    files, rounded, monkeypatch, first, second
):
    before, read, real = quantize(files, **first)[0], [], disk_cache.recall_tensors
    rounded.clear()
    monkeypatch.setattr(
        disk_cache, "recall_tensors", lambda path: read.append(path.parent.name) or real(path)
    )
    after = quantize(files, **second)[0]
    new = [
        layer
        for layer in after.weights
        if after.method.chosen_format(layer) != before.method.chosen_format(layer)
    ]
    assert 0 < len(new) < len(after.weights) and set(rounded) == set(new)
    assert "type" not in second or 0 < sum("-shrunk-" in name for name in read) <= len(new)
    assert_same(after, without_cache(files, **second))


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "gptq", "bits": 3, "symmetric": False, "tune": 2},
        {"method": "awq", "bits": 4, "rounding": "gptq", "rotate": True},
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in [
                {"method": "comb", "function": "auto", "bits": 3, "column_scales": True},
                {"method": "nvfp4", "rounding": "gptq", "activations": "fp4", "smoothquant": 0.5},
                {"method": "fp8", "rounding": "gptq"},
                {"method": "mlx", "bits": 3},
                {"method": "imatrix", "type": "Q4_0"},
                {"method": "gguf", "type": "IQ2_M", "fold_scales": True, "tune": 2},
            ]
        ),
    ],
)
def test_a_trial_that_is_made_again_rounds_nothing(files, rounded, settings):
    first = quantize(files, **settings)[0]
    assert set(rounded) == set(first.weights)
    rounded.clear()
    assert_same(quantize(files, **settings)[0], first)
    assert not rounded


def test_experts_and_tensors_in_float16_come_back(tmp_path, files, text_file, calibration_file, rounded):
    experts = tiny_model(tmp_path / "experts", "mixtral"), text_file, calibration_file
    odd = tiny_gguf_model(tmp_path / "odd", "llama", intermediate_size=72), *files[1:]
    for paths, settings in ((experts, GPTQ), (odd, {"method": "gguf", "type": "Q4_0"})):
        first = quantize(paths, **settings)[0]
        assert any(layer.kind == "experts" or stored.bits == 16 for layer, stored in first.weights.items())
        rounded.clear()
        assert_same(quantize(paths, **settings)[0], first)
        assert not rounded


@pytest.mark.parametrize(
    "change",
    [{"bits": 3}, {"group_size": 64}, {"clip": 0.01}, {"damping": 0.1}, {"served_scales": True}, {"seed": 1}],
)
def test_another_setting_shares_nothing(files, rounded, change):
    layers = list(quantize(files, **GPTQ)[0].weights)
    quantize(files, **GPTQ | change)
    assert len(rounded) == 2 * len(layers)


def test_other_data_and_another_version_share_nothing(files, rounded, monkeypatch):
    layers = list(quantize(files, **GPTQ)[0].weights)
    quantize((files[0], files[2], files[1]), **GPTQ)
    info = dataclasses.replace(BUILT_IN["gptq"], version="99")
    monkeypatch.setattr("quant.runtime.weight_cache.method_info", lambda _: info)
    quantize(files, **GPTQ)
    assert len(rounded) == 3 * len(layers)


def test_folds_are_part_of_the_key(files, rounded, monkeypatch):
    monkeypatch.setattr(rounded_cache, "_sketch", lambda _: torch.zeros(1))
    settings = {"method": "gguf", "type": "Q4_0"}
    quantize(files, **settings)
    assert_same(
        quantize(files, **settings, fold_scales=True)[0], without_cache(files, **settings, fold_scales=True)
    )


def test_a_changed_matrix_and_a_damaged_file_are_rounded_again(files, rounded):
    first = quantize(files, **GPTQ)[0]
    changed, damaged, *_ = first.weights
    (path := first.method.sharing.files[damaged]).write_bytes(path.read_bytes()[:-4] + b"1234")
    trial, _, calibration = tiny_trial(*files, eval=EVAL, **GPTQ)
    loaded = Session("cpu").load(trial)
    weight = loaded.original.model.get_parameter(f"{changed.path}.weight")
    weight.data = weight.data.clone()
    weight.data[3, 5] += 0.01
    rounded.clear()
    quantize_trial(loaded, trial, calibration)
    assert set(rounded) == {changed, damaged}


def test_reallocation_rounds_only_what_it_changes_and_counts_its_own_time_once(files, rounded):
    settings = MIXED | {"target_bits": 3.5}
    found = quantize(files, **settings, reallocate=True)[0]
    count, draft = len(rounded), without_cache(files, **settings)
    changed = [layer for layer, stored in found.weights.items() if stored.bits != draft.weights[layer].bits]
    assert count == len(found.weights) + len(changed) < 2 * len(found.weights)
    assert not any(found.method.sharing.seconds.values())
    assert_same(found, without_cache(files, **settings, reallocate=True))


def test_a_trial_counts_the_time_that_its_tensors_took(files, monkeypatch):
    ticks = iter(range(0, 10**6, 100))
    monkeypatch.setattr(rounded_cache, "time", type("Clock", (), {"perf_counter": lambda: next(ticks)}))
    assert quantize(files, **GPTQ)[1] < 100
    again, seconds = quantize(files, **GPTQ)
    assert seconds // 100 == len(again.weights)


def test_sequential_rounding_plug_ins_and_programs_share_nothing(files, folder, monkeypatch):
    quantize(files, **MIXED, bits=4, sequential=True)
    assert not folder.exists()
    trial, _, data = tiny_trial(*files, eval=EVAL, **GPTQ)
    calibration = calibration_of(Session("cpu").load(trial), trial, data)
    assert sharing_of(trial, calibration)
    for change in ({"plugin": True}, {"program": "theirs"}):
        info = dataclasses.replace(BUILT_IN["gptq"], **change)
        monkeypatch.setattr("quant.runtime.weight_cache.method_info", lambda _, info=info: info)
        assert not sharing_of(trial, calibration)


def test_a_folder_that_cannot_be_written_is_no_error(files, folder):
    expected = without_cache(files, **GPTQ)
    assert not folder.exists()
    folder.touch()
    assert_same(quantize(files, **GPTQ)[0], expected)


def saved(files, **settings):
    """Keeps a trial's weights, and returns them with a function that loads them."""
    trial = tiny_trial(*files, eval=EVAL, **settings)[0]
    save_weights(trial.trial_id, found := quantize(files, **settings)[0])
    layers = layers_of(Session("cpu").load(trial), trial)
    return found, lambda: load_weights(trial.trial_id, found.layer_errors(), lambda: layers)


@pytest.mark.parametrize("tune", [0, 8])
def test_a_trials_weights_refer_to_the_rounded_ones_and_never_to_others(files, folder, tune):
    found, load = saved(files, **GPTQ, tune=tune)
    assert bytes_of(load()[0]) == bytes_of(found.weights)
    (own,) = folder.glob("[!r]*")
    assert not any(key.endswith(":codes") for key in rounded_cache.recall_tensors(own)[0])
    tensors, about = rounded_cache.recall_tensors(path := next(folder.glob("rounded-*")))
    assert rounded_cache.keep_tensors(path, {key: part.flip(0) for key, part in tensors.items()}, about)
    assert load() is None


def test_the_newest_weights_are_kept_within_the_budget(files, folder, monkeypatch):
    loads = [saved(files, **GPTQ | {"clip": 0.01})[1]]
    budget = 2.5 * sum(file.stat().st_size for file in folder.iterdir())
    monkeypatch.setenv("QUANTSWEEP_WEIGHTS_GB", str(budget / 1e9))
    loads += [saved(files, **GPTQ | {"clip": clip})[1] for clip in (0.02, 0.03)]
    assert sum(file.stat().st_size for file in folder.iterdir()) <= 1.02 * budget
    assert [load() is not None for load in loads] == [False, True, True]


def test_a_gpu_shares_its_tensors_and_the_notes_on_their_kernels(files, rounded, monkeypatch):
    from tests.pretend_cuda import pretend_cuda

    monkeypatch.setattr("quant.metrics.latency.STEPS", 3)
    case = tiny_trial(*files, device="cuda", eval=EVAL, method="awq", bits=4, rounding="gptq")
    with pretend_cuda(capability=(7, 5)):
        first, second = (Session("cuda").run(*case) for _ in range(2))
    assert (first.status, len(rounded)) == ("ok", len(first.layer_errors)), first.error
    assert (second.kl_divergence, second.layer_errors) == (first.kl_divergence, first.layer_errors)
    assert second.notes == first.notes and "The plain path ran" in first.notes


KILLED = {"method": "gguf", "type": "Q4_K_M"}
WORKER = """
import sys, torch
from quant.methods.codebook import CodebookMethod
from tests.quant.methods.test_rounded_cache import KILLED, quantize

def quantize_together(method, jobs, real=CodebookMethod.quantize_together, done=[]):
    if len(done) == 12:
        print("halfway", flush=True)
        sys.stdin.read()
    done.extend(jobs)
    return real(method, jobs)

CodebookMethod.quantize_together = quantize_together
torch.set_num_threads(int(sys.argv[1]))
quantize(sys.argv[2:], **KILLED)
"""


def test_a_killed_worker_loses_less_than_a_block(files, folder, rounded, monkeypatch):
    command = [sys.executable, "-c", WORKER, str(torch.get_num_threads()), *map(str, files)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[3], text=True, **pipes) as worker:
        try:
            assert worker.stdout.readline() == "halfway\n"
        finally:
            os.kill(worker.pid, signal.SIGKILL)
    factored, real = [], sources.factor_for
    monkeypatch.setattr(sources, "factor_for", lambda *args: factored.append(1) or real(*args))
    found = quantize(files, **KILLED)[0]
    # It had rounded 12 of 15 tensors and made 8 of 9 Hessians. Up to four of each were still to be written.
    print(f"{len(rounded) - 3} tensors and {len(factored) - 1} Hessians were made again")
    assert len(found.weights) == 15 and 3 <= len(rounded) <= 7 and 1 <= len(factored) <= 5
    shutil.rmtree(folder.parent)
    assert_same(found, without_cache(files, **KILLED))
