"""A GGUF trial from its row to its file, and llama.cpp's view of that file."""

import dataclasses
from typing import Any, NamedTuple
from unittest import mock

import gguf

from quant.export import trial as export
from quant.runtime.session import Session
from quant.runtime.storage import describe_storage
from tests.llama_cpp import llama_cpp_kl, run
from tests.tiny import tiny_trial

LIMIT = 0.001


class Shipped(NamedTuple):
    row: Any
    file: Any
    model: Any
    """The quantized model that was scored."""

    @property
    def types(self):
        return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(self.file).tensors}

    def kl(self):
        """llama.cpp decodes the file first. Else it would round activations, which re-routes a few tokens."""
        wide = self.file.parent.with_name(f"{self.file.parent.name}-F32.gguf")
        run("llama-quantize", "--allow-requantize", self.file, wide, "F32", 1)
        return llama_cpp_kl(wide, self.model)


def shipped(folder, texts, out, method="gguf", **settings):
    trial, data, calibration = tiny_trial(folder, *texts, method=method, **settings)
    session, scored = Session("cpu"), []
    with mock.patch("quant.runtime.session.describe_storage", wraps=_describe(scored)):
        row = session.run(trial, data, calibration)
    assert row.status == "ok", row.error
    assert not export.export_trial(
        trial, dataclasses.asdict(row), None, lambda: calibration, out, "gguf", "cpu"
    )
    (file,) = out.glob("*.gguf")
    assert row.file_size_mb == file.stat().st_size / 1e6
    return Shipped(row, file, scored[0])


def _describe(scored):
    def describe(row, trial, model, *rest):
        scored.append(model)
        describe_storage(row, trial, model, *rest)

    return describe
