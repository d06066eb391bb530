"""Tiny 16-bit checkpoints whose shapes servers accept, and trials of them from the row to the export."""

import dataclasses

import torch
import transformers

from quant.export.trial import export_trial
from tests.tiny import tiny_model

SHAPES = {"hidden_size": 128, "intermediate_size": 256}


def checkpoint(folder, arch="llama", dtype=torch.bfloat16, **config):
    """Its norms and biases are uneven and a few channels are outliers, as in a trained model."""
    tiny_model(folder, arch, **({"n_embd": 128} if arch == "gpt2" else SHAPES) | config)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
            parameter.data[::37] += 3 * (name.endswith("weight") and ("layers" in name or ".h." in name))
    model.to(dtype).save_pretrained(folder)
    return folder


def export(case, row, folder, format="compressed-tensors"):
    """Exports the trial that `tiny_trial` gave, and returns the size of its weights' files in MB."""
    trial, _, calibration = case
    warning = export_trial(trial, dataclasses.asdict(row), None, lambda: calibration, folder, format, "cpu")
    assert warning is None
    return sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 1e6
