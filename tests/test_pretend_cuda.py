"""Every method, setting, export and `auto` on the pretend CUDA device. The catalog and the registry give the cases.

To try one step: pytest tests/test_pretend_cuda.py -m "" -k "gguf and tune"
"""

import dataclasses
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
import torch
import yaml

from orchestrator import load_results
from quant import load_quantized, save_quantized
from quant.config import MethodConfig
from quant.config.catalog import BUILT_IN
from quant.export.trial import export_trial
from quant.runtime.quantizer import quantize_trial
from quant.runtime.session import Session
from quant.targets.base import read_runs_on
from quant.targets.registry import CONTAINERS, DEFAULT_CONTAINER, DEFAULT_RUNTIME, RUNTIMES
from tests.exports import logits
from tests.llama_cpp import sample_text, tiny_gguf_model
from tests.orchestrator.command import quantsweep
from tests.pretend_cuda import NAME, pretend_cuda
from tests.tiny import tiny_model, tiny_trial, write_audio

EVAL = {"window": 32, "max_tokens": 128}
# One of its layers is wide enough for GGUF's K-quants.
MODEL = dict(intermediate_size=256, num_hidden_layers=1, max_position_embeddings=128)
MODEL |= dict(dtype="bfloat16", tie_word_embeddings=True)
NEEDED = {"function": "asinh", "type": "Q4_K_M"}
# How to try each setting that is neither a flag nor a choice, or that needs others. None takes a setting away.
TRIED = {
    "clip": {"clip": 0.01},
    "group_size": {"group_size": 32},
    "function": {"function": "auto"},
    "params": {"params": "rnd_nlr_t"},
    "damping": {"damping": 0.05, "rounding": "gptq"},
    "target_bits": {"target_bits": 4.5, "bits": None},
    "allowed_bits": {"allowed_bits": "4+8", "target_bits": 6, "bits": None},
    "type": {"type": "IQ2_M"},
    "target_mb": {"target_mb": 0.11, "bits": None, "type": None},
    "guided": {"guided": True, "sequential": True},
    "reallocate": {"reallocate": True, "target_bits": 4.5, "target_mb": 0.11, "bits": None, "type": None},
    "tune": {"tune": 2},
    "tune_batch": {"tune": 1, "tune_batch": 4},
    "static_activations": {"static_activations": True, "activations": "int8"},
    "smoothquant": {"smoothquant": 0.5, "activations": "int8"},
}


def slow_but(quick, cases):
    return [pytest.param(case, marks=[pytest.mark.slow] * (case != quick)) for case in cases]


def plainest(method):
    info = BUILT_IN[method]
    bits = {"bits": 4 if 4 in info.bits else info.bits[0]} if info.bits else {}
    return {"method": method, **bits, **{key: NEEDED[key] for key in info.settings & NEEDED.keys()}}


def trying(method, setting):
    """A case such as `tune` or `activations=fp8`, as a method's settings."""
    setting, _, value = setting.partition("=")
    field = MethodConfig.model_fields[setting]
    if value or setting in TRIED:
        changes = {setting: value} if value else TRIED[setting]
    elif field.annotation is bool:
        changes = {setting: not field.default}
    else:
        assert get_origin(field.annotation) is Literal, f"give {setting} a value in TRIED"
        changes = {setting: next(each for each in get_args(field.annotation) if each != field.default)}
    accepted = {"method", "bits", *BUILT_IN[method].settings}
    return {
        key: each
        for key, each in (plainest(method) | changes).items()
        if key in accepted and each is not None
    }


def settings_cases():
    """Each setting under the first method of each format that takes it, and each kind of rounded inputs."""
    cases = {}
    for method, info in BUILT_IN.items():
        for setting in sorted(info.settings - {"activations", "kv_cache", "path"}):
            cases.setdefault((info.export_format, setting), f"{method} {setting}")
        for value, number in info.activations.items() if "activations" in info.settings else ():
            cases.setdefault(number, f"{method} activations={value}")
        for value in info.caches if "kv_cache" in info.settings else ():
            cases.setdefault((info.export_format, value), f"{method} kv_cache={value}")
    return list(cases.values())


def example_of(container):
    method, settings = container.example
    first = {key: values[0] for key, values in (yaml.safe_load(settings) or {}).items()}
    return plainest(method or "woq") | first


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A model that every format takes, a text to score and one to calibrate on."""
    folder = tmp_path_factory.mktemp("pretend")
    model = tiny_gguf_model(folder / "model", **MODEL)
    for seed in (0, 1):
        (folder / f"{seed}.txt").write_text(sample_text(seed, words=4000))
    return model, folder / "0.txt", folder / "1.txt"


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    """No weights are cached, so that an export quantizes on the device too."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QUANTSWEEP_WEIGHTS_GB", "0")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr("quant.metrics.latency.STEPS", 3)  # times mean nothing here


def measure(device, *paths, eval=EVAL, device_bytes=None, **settings):
    trial, data, calibration = tiny_trial(*paths, device=device, eval=eval, **settings)
    row = Session(device, device_bytes=device_bytes).run(trial, data, calibration)
    assert row.status == "ok", row.error
    assert "the triton kernel for" not in (row.notes or "")
    return row, trial, calibration


def assert_scores_agree(row, host):
    """The device computes in bfloat16, and the CPU in float32."""
    assert row.perplexity == pytest.approx(host.perplexity, rel=0.1)
    assert row.kl_divergence == pytest.approx(host.kl_divergence, rel=0.4, abs=5 * row.kl_noise)


@pytest.mark.parametrize("method", slow_but("gptq", BUILT_IN))
def test_a_method_scores_as_on_the_cpu_and_exports_what_it_scored(method, files, tmp_path):
    info, settings = BUILT_IN[method], plainest(method)
    container = CONTAINERS[info.export_format]
    if info.program and not container.find_program(info.program):
        pytest.skip(f"needs {info.program}")
    if "path" in info.settings:
        row, trial, _ = measure("cpu", *files, method="woq", bits=4)
        format = RUNTIMES[next(iter(read_runs_on(row.runs_on)))].container
        export_trial(trial, dataclasses.asdict(row), None, lambda: None, tmp_path / "theirs", format, "cpu")
        settings["path"] = str(tmp_path / "theirs")
        row = sweep(files, settings, pretend=True)
        assert row.kl_divergence == pytest.approx(
            sweep(files, settings, pretend=False).kl_divergence, rel=0.1
        )
        return
    with pretend_cuda():
        row, trial, calibration = measure("cuda", *files, **settings)
        if trial.method.quantizes:
            where = tmp_path / "export", info.export_format, "cuda"
            assert export_trial(trial, dataclasses.asdict(row), None, lambda: calibration, *where) is None
    assert_scores_agree(row, measure("cpu", *files, **settings)[0])


def sweep(files, settings, pretend):
    """Runs one method through the command, and returns its row."""
    model, text, other = map(str, files)
    spec = {"models": [model], "datasets": [text], "calibration": {"path": other, "windows": 4}}
    spec |= {"eval": EVAL, "methods": [settings], "resources": {"device": "cuda" if pretend else "cpu"}}
    Path("sweep.yaml").write_text(yaml.safe_dump(spec))
    with pretend_cuda():
        done = quantsweep("run", "sweep.yaml", "--in-process")
    assert done.code == 0, done.err
    (row,) = (
        load_results("results").query(f"method != 'base' and (device == 'cuda') == {pretend}").itertuples()
    )
    return row


def test_every_setting_has_a_value_to_try():
    assert all(MethodConfig(**trying(*case.split())) for case in settings_cases())


@pytest.mark.parametrize("case", slow_but("woq tune", settings_cases()))
def test_a_setting_runs(case, files):
    with pretend_cuda():
        row, *_ = measure("cuda", *files, **trying(*case.split()))
    assert 0 < row.kl_divergence < 2


@pytest.mark.parametrize("format", slow_but(DEFAULT_CONTAINER, CONTAINERS))
def test_a_sweeps_row_exports_and_so_does_a_model_on_the_device(format, files):
    settings = example_of(CONTAINERS[format])
    row = sweep(files, settings, pretend=True)
    with pretend_cuda():
        done = quantsweep("export", row.trial_id, "export", "--format", format)
        assert (done.code, row.device_name, "warning" in done.err) == (0, NAME, False), done.err
        trial, _, calibration = tiny_trial(*files, device="cuda", eval=EVAL, **settings)
        loaded = Session("cuda").load(trial)
        model = quantize_trial(loaded, trial, calibration)[0].model(loaded.original)
        assert model.device.type == "cuda"
        save_quantized(model, "saved", tokenizer=loaded.preprocessor, format=format)
        if format == DEFAULT_CONTAINER:
            ids = torch.arange(24, device="cuda")[None]
            assert torch.equal(logits(load_quantized("saved", device="cuda"), ids), logits(model, ids))
    assert CONTAINERS[format].load().weight_files(Path("saved"))


@pytest.mark.parametrize("runtime", slow_but(DEFAULT_RUNTIME, RUNTIMES))
def test_auto_picks_exports_and_verifies(runtime, files, monkeypatch):
    monkeypatch.setenv("QUANTSWEEP_LLAMA_CPP", ".")  # its programs are slow, and would not run on the device
    own = ["--data", files[1], "--only-data"]
    model = tiny_gguf_model(Path("wider"), hidden_size=128, **MODEL) if RUNTIMES[runtime].limits else files[0]
    with pretend_cuda():
        done = quantsweep(
            "auto", model, "--for", runtime, *own, "--effort", "low", "--out", "pick", "--in-process"
        )
    assert done.code == 0, done.err
    rows = load_results("results")
    assert set(rows.device_name) == {NAME} and set(rows.status) <= {"ok", "pruned"}, list(rows.error)
    assert "warning" not in done.err and CONTAINERS[RUNTIMES[runtime].container].load().weight_files(
        Path("pick")
    )


@pytest.mark.slow
def test_it_writes_the_mixed_text_and_calibrates_on_it(files):
    flags = ["--data", "mixed", "--method", "gptq,bits=4", "--window", 32, "--max-tokens", 576]
    with pretend_cuda():
        done = quantsweep("run", "--model", files[0], *flags, "--in-process")
    assert done.code == 0, done.err
    assert [len(kinds) for kinds in load_results("results", bulky=True).kl_by_kind] == [9, 9]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["mixtral", "gpt2", "streamed", "old GPU", "graphs"])
def test_other_models_and_devices(case, text_file, calibration_file, tmp_path):
    paths = (
        tiny_model(tmp_path / "m", case if case in ("mixtral", "gpt2") else "llama"),
        text_file,
        calibration_file,
    )
    settings = {"method": "gptq", "bits": 4, "tune": 2}
    with pretend_cuda(capability=(7, 5) if case == "old GPU" else (9, 0)):
        given = {"eval": EVAL | {"cuda_graphs": case == "graphs"}, "device_bytes": (case == "streamed") * 1e5}
        row, *_ = measure("cuda", *paths, **given, **settings)
    assert_scores_agree(row, measure("cpu", *paths, **settings)[0])
    assert (row.streamed, bool(row.cuda_graphs)) == (case == "streamed", case == "graphs")
    assert (
        ("needs compute capability 8.0" in (row.notes or ""))
        == (row.kernel == "plain")
        == (case == "old GPU")
    )


@pytest.mark.slow
def test_speech(whisper_dir, tmp_path):
    with pretend_cuda():
        row, *_ = measure("cuda", whisper_dir, write_audio(tmp_path, clips=1), eval={}, method="woq", bits=8)
    assert (row.eval_samples, row.compute_dtype) == (1, "bfloat16")


@pytest.mark.parametrize(
    "mistake",
    [
        "gpu + host",
        "host.add_(gpu[0])",
        "torch.stack([gpu[0], host[0]])",
        "host[gpu.long()]",
        "gpu.__setitem__(host.long(), host)",
        "gpu.exp().numpy()",
        "gpu.long() @ gpu.long()",
        "torch.rand(2, device='cuda', generator=torch.Generator())",
        "torch.autograd.grad(gpu.requires_grad_().square().sum(), gpu)[0] + host",
    ],
)
def test_the_device_refuses_what_cuda_refuses(mistake):
    with pretend_cuda(), pytest.raises((RuntimeError, TypeError), match=r"device|cuda:0|CUDA"):
        eval(mistake, {"torch": torch, "gpu": torch.ones(2, device="cuda"), "host": torch.ones(2)})


def test_the_device_allows_what_cuda_allows():
    with pretend_cuda():
        host = torch.arange(3)
        gpu = host.cuda()
        with torch.device("cuda"):
            made = torch.ones(3)
        there = [gpu * host[2], gpu[host], gpu.new_zeros(1), made, torch.as_tensor(host, device="cuda")]
        here = [gpu.cpu(), host.clone().copy_(gpu), host[gpu[1]], torch.tensor([gpu[1]]), host]
        assert [each.is_cuda for each in there + here] == [True] * 5 + [False] * 5
        assert there[0].tolist() == [0, 2, 4]
