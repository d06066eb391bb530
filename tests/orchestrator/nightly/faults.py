"""What can go wrong between two nights, for sweeps that run in this process."""

from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from scipy.optimize import brentq
from transformers import AutoModelForCausalLM, AutoTokenizer

from orchestrator.store.nightly_state import editing, night_lock
from quant.models.memory import held_bytes
from quant.runtime.pipeline import Original
from quant.runtime.session import Session


@contextmanager
def worse_checkpoint(folder, text, window, share):
    """Scales a Llama's last norm until its perplexity, by plain transformers, is `share` higher."""
    tokens = AutoTokenizer.from_pretrained(folder)(text.read_text(), return_tensors="pt").input_ids[0]
    windows = tokens[: len(tokens) // window * window].view(-1, window)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder)(windows).logits[:, :-1].flatten(0, 1)

    def perplexity(scale):
        return torch.nn.functional.cross_entropy(logits * scale, windows[:, 1:].flatten()).exp().item()

    with scaled_checkpoint(folder, brentq(lambda k: perplexity(k) / perplexity(1) - 1 - share, 1, 10)):
        yield


@contextmanager
def scaled_checkpoint(folder, scale):
    """Multiplies a Llama's last norm, and so its logits."""
    path, kept = folder / "model.safetensors", folder.with_name("kept.safetensors")
    weights = load_file(path)
    path.rename(kept)
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] * scale}, path, {"format": "pt"})
    try:
        yield
    finally:
        kept.replace(path)


@contextmanager
def tampering(bits, change):
    """Calls `change` with the model of each trial of this width, before it is measured."""
    run, copy = Session.run, Original.copy

    def changed_copy(self, *arguments):
        model = copy(self, *arguments)
        if arguments:  # not the baseline's own copy
            change(model)
        return model

    def changed_run(self, trial, *arguments, **options):
        with mock.patch.object(Original, "copy", changed_copy if trial.method.bits == bits else copy):
            return run(self, trial, *arguments, **options)

    with mock.patch.object(Session, "run", changed_run):
        yield


def failing(bits, error=None):
    def fail(model):
        raise error or RuntimeError("the kernel is gone")

    return tampering(bits, fail)


def heavier(bits, share):
    def leak(model):
        model.leak = torch.zeros(round(held_bytes(model) * share), dtype=torch.uint8)

    return tampering(bits, leak)


def clocked(bits, times_ms):
    """Trials of this width take these times in turn, and all others 10 ms, however busy the machine is."""
    run, times = Session.run, iter(times_ms)

    def clocked_run(self, trial, *arguments, **options):
        time_ms = next(times) if trial.method.bits == bits else 10.0
        return replace(
            run(self, trial, *arguments, **options), time_ms=time_ms, time_ms_iqr=0.1, yardstick_ms=1.0
        )

    return mock.patch.object(Session, "run", clocked_run)


def noisier(bits, spread):
    """Jitters the last norm of the trials of this width, which moves KL far more than perplexity."""

    def jitter(model):
        weight = model.model.norm.weight
        noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
        model.model.norm.weight = torch.nn.Parameter(weight * (1 + spread * (noise - noise.mean())))

    return tampering(bits, jitter)


@contextmanager
def edited(path, content):
    kept = path.read_bytes()
    path.write_bytes(content)
    try:
        yield
    finally:
        path.write_bytes(kept)


def one_word_changed(text):
    return edited(text, b"<unk> " + text.read_bytes().partition(b" ")[2])


@contextmanager
def lock_held(results, sweep, hours):
    """Holds the sweep's lock as a night would that took it this long ago."""
    with night_lock(results, sweep):
        with editing(results, sweep) as state:
            state.holder.since -= timedelta(hours=hours)
        yield
