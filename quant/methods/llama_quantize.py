"""What users get from llama.cpp's own quantizer: `llama_quantize` runs it, and `imatrix` imitates it."""

import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import gguf
import numpy as np
import torch
from torch import Tensor

from quant.algorithms.fitting.least_squares import least_squares
from quant.config import LayerSelection
from quant.errors import UnsupportedError
from quant.formats.base import Format, Parameters
from quant.formats.gguf import GGUF_FORMATS
from quant.methods.contract import Job
from quant.methods.gguf import Gguf
from quant.methods.whole_file import HALF
from quant.methods.work import Step, Work
from quant.models.layers import Layer
from quant.stored import StoredWeight
from quant.targets.gguf import llama_cpp_program
from quant.targets.gguf.writer import write_gguf

PROGRAM = "llama-quantize"


class Imatrix(Gguf):
    """llama.cpp's types, scales that are fitted under an importance matrix as it weighs them, and nearest rounding."""

    rounds_by_gptq = False
    allocate_steps: ClassVar[Sequence[Step]] = ()

    def select(self, model: Any, selection: LayerSelection) -> list[Layer]:
        layers, head = super().select(model, selection), model.get_output_embeddings()
        # llama-imatrix leaves out the embeddings and the head.
        self._weighed = {
            layer for layer in layers if not layer.looked_up and model.get_submodule(layer.path) is not head
        }
        return layers

    def fit(
        self, job: Job, groups: Tensor, importance: Tensor | None, formats: Sequence[Format]
    ) -> list[Parameters]:
        squares = groups.square().view(len(groups), -1, GGUF_FORMATS[self.types[job.layer.name]].block)
        weights = squares.add_(2 * squares.mean(dim=-1, keepdim=True)).sqrt_().view_as(groups)
        if job.layer in self._weighed and job.hessian is not None:
            weights *= job.hessian.diagonal().view(groups.shape[1:])
        weights /= weights.mean(dim=-1, keepdim=True).clamp_(min=1e-30)
        return [least_squares(format, groups, weights.clamp_(min=1e-12)) for format in formats]


class LlamaQuantize(Imatrix):
    """Hands the program the model and an importance matrix of our calibration data, and keeps the blocks it makes."""

    def prepare(self, layers: Sequence[Layer]) -> None:
        if (program := llama_cpp_program(PROGRAM)) is None:
            raise UnsupportedError(
                f"{PROGRAM} is not on this worker's PATH or in the folder that QUANTSWEEP_LLAMA_CPP names; "
                "the method imatrix imitates it"
            )
        self._program = program
        super().prepare(layers)

    def _quantize_file(self, work: Work) -> None:
        importances = {
            self._tensors[layer].name: found.upper.diagonal().cpu().clone().numpy()
            for layer, found in work.hessians()
            if layer in self._weighed
        }
        with tempfile.TemporaryDirectory(prefix="quantsweep-") as folder:
            matrix, source, made = (Path(folder, f"{name}.gguf") for name in ("imatrix", "source", "made"))
            _write_importances(matrix, importances)
            description = self._description
            write_gguf(
                source,
                description,
                {},
                description.float_type,
                lambda t: work.original.model.get_parameter(t.parameter),
            )
            options = ["--pure"] * self.config.pure + ["--imatrix", str(matrix)] * bool(importances)
            self._run(*options, source, made, self.config.type, torch.get_num_threads())
            found = {tensor.name: tensor for tensor in gguf.GGUFReader(made).tensors}
            self._blocks = {
                layer: self._taken(layer, found[self._tensors[layer].name]) for layer in work.layers
            }

    allocate_steps = (_quantize_file,)

    def _run(self, *arguments: object) -> None:
        command = [self._program, *map(str, arguments)]
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
        )
        if done.returncode:
            raise UnsupportedError(f"{PROGRAM} failed: {' '.join(done.stderr.splitlines()[-2:])[:300]}")

    def _taken(self, layer: Layer, made: gguf.ReaderTensor) -> Tensor:
        """Notes the type that the program chose, and gives the rows' bytes in the order of transformers."""
        if (name := made.tensor_type.name) not in (*GGUF_FORMATS, HALF):
            raise UnsupportedError(f"{PROGRAM} stored {made.name} as {name}, which cannot be scored here")
        self.types[layer.name], order = name, self._tensors[layer].row_order()
        return torch.from_numpy(np.array(made.data if order is None else made.data[order.argsort()]))

    def quantize(self, job: Job) -> StoredWeight:
        blocks, name = self._blocks.pop(job.layer), self.types[job.layer.name]
        if name == HALF:
            return super().quantize(job)
        return GGUF_FORMATS[name].stored(job.layer.columns, {"blocks": blocks.to(self.device)})


def _write_importances(path: Path, importances: Mapping[str, np.ndarray]) -> None:
    """Writes each column's mean squared input, as llama-imatrix would for one token."""
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["calibration"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for name, values in importances.items():
        writer.add_tensor(f"{name}.in_sum2", values[None])
        writer.add_tensor(f"{name}.counts", np.ones((1, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
