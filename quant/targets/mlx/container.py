"""Exports a quantized copy of a model as a folder for mlx-lm, and runs it there."""

import json
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from quant.config import MethodConfig
from quant.config.trial import Trial
from quant.errors import FaultyExportError, InputError, UnsupportedError
from quant.models.files import CONFIG
from quant.models.modules import QuantizedExperts, quantized_modules, stored_in
from quant.stored import narrowed
from quant.targets.base import Conditions
from quant.targets.container import HERE, Container, code_block, escaped
from quant.targets.mlx import MLX, MLX_LM
from quant.targets.mlx.architectures import differences, ignored_window
from quant.targets.mlx.format import MlxFormat
from quant.targets.mlx.layout import METADATA, Layout
from quant.targets.predictions import Predictions

_HOLDS = "an MLX folder holds only what the methods mlx and mlx_convert make"
_NOT_HERE = 3  # the exit status by which runner.py says that MLX does not start


class MlxFolder(Container):
    """Its methods size it as they choose its types, with `Layout.file_bytes`."""

    note = "It is a folder for Apple's mlx-lm. transformers does not load its weights."
    slack, in_export_dtype = 0.0, True
    runner = MLX_LM.title

    def check(self, config: MethodConfig, row: Mapping[str, Any]) -> None:
        if config.method not in MLX.methods:
            raise InputError(f"{_HOLDS}, and this trial is {config.label}")

    def write(self, model: Any, folder: Path, trial: Trial | None) -> None:
        layout, formats = Layout(model), dict[str, MlxFormat]()
        tensors: dict[str, Tensor] = {}
        for path, module in quantized_modules(model).items():
            weights: list[Any] = stored_in(module)
            format, *others = {getattr(weight, "format", None) for weight in weights}
            if others or not isinstance(format, MlxFormat):
                raise InputError(f"{_HOLDS}, and {path} is stored otherwise")
            stacked = isinstance(module, QuantizedExperts)
            layers = [name.removesuffix(".weight") for name in layout.names(path + ".weight" * (not stacked))]
            formats |= dict.fromkeys(layers, format)
            for suffix, (part, dtype, _) in format.row_parts(weights[0].columns).items():
                each = [weight.get_buffer(part).cpu() for weight in weights]
                whole = (torch.stack(each) if stacked else each[0]).view(dtype)
                tensors |= _shared_out(whole, [f"{layer}.{suffix}" for layer in layers])
        usual = Counter(formats.values()).most_common(1)[0][0]
        for name, parameter in layout.parameters(model).items():
            tensors |= _shared_out(narrowed(parameter.cpu(), usual.float_type), layout.names(name))
        save_file(tensors, folder / "model.safetensors", METADATA)
        quantization = _entry(usual) | {name: _entry(own) for name, own in formats.items() if own != usual}
        # mlx-lm reads the first of these, and the Hub the second.
        settings = dict.fromkeys(("quantization", "quantization_config"), quantization)
        text = json.dumps(layout.settings | {"dtype": usual.dtype} | settings, indent=2)
        (folder / CONFIG).write_text(text + "\n", encoding="utf-8")

    def usage(self, model: Any, folder: Path) -> list[str]:
        commands = [["mlx_lm.generate", "--model", HERE, "--prompt", "Hello"], [*MLX_LM.command, HERE]]
        return [code_block("sh", *map(shlex.join, commands)), *map(escaped, differences(model))]

    def context_length(self, model: Any) -> int | None:
        return ignored_window(model)

    def run_dtype(self, dtype: str, loads: Mapping[str, Conditions]) -> None:
        return None

    def run(self, path: Path, expected: Predictions, trust: bool) -> tuple[list[int], np.ndarray]:
        """In a process of its own, since importing mlx-lm lowers the limit on open files for good."""
        if not (find_spec("mlx") and find_spec("mlx_lm")):
            raise UnsupportedError("it is not installed: pip install mlx-lm, and on Linux 'mlx[cpu]' too")
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch, "predictions.npz")
            job = {"folder": str(path.resolve()), "text": expected.text, "windows": expected.windows}
            done = subprocess.run(
                [sys.executable, "-P", Path(__file__).with_name("runner.py")],
                input=json.dumps(job | {"trust": trust, "out": str(out)}),
                capture_output=True,
                text=True,
                errors="replace",
            )
            cause = done.stderr.strip().rpartition("\n")[2][:300]
            if done.returncode == _NOT_HERE or done.returncode < 0:
                raise UnsupportedError(
                    cause if done.returncode > 0 else f"signal {-done.returncode} ended it"
                )
            if done.returncode:
                raise FaultyExportError(cause)
            with np.load(out) as found:
                return found["tokens"].tolist(), found["log_probabilities"]


def _shared_out(tensor: Tensor, names: list[str]) -> dict[str, Tensor]:
    """Gives each name an equal share of the rows."""
    parts = tensor.chunk(len(names), dim=-2) if len(names) > 1 else [tensor]
    return {name: part.contiguous() for name, part in zip(names, parts, strict=True)}


def _entry(format: MlxFormat) -> dict[str, Any]:
    return {"group_size": format.group_size, "bits": format.bits, "mode": "affine"}
