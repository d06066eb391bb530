"""What users get from llama.cpp's own quantizer: `llama_quantize` runs it, and `imatrix` imitates it."""

import re
import subprocess
import tempfile
from collections import Counter, defaultdict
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
from quant.targets.gguf.listing import value_of
from quant.targets.gguf.mixes import fall_back, wanted_type
from quant.targets.gguf.tensors import GgufTensor, is_quantizable, put_back
from quant.targets.gguf.writer import write_gguf

PROGRAM = "llama-quantize"


class Imatrix(Gguf):
    """llama.cpp's types, scales that are fitted under an importance matrix as it weighs them, and nearest rounding."""

    rounds_by_gptq = False
    allocate_steps: ClassVar[Sequence[Step]] = ()

    def select(self, model: Any, selection: LayerSelection) -> list[Layer]:
        layers, head = super().select(model, selection), model.get_output_embeddings()
        # llama-imatrix leaves out the embeddings and the head.
        path = next(path for path, module in model.named_modules() if module is head)
        self._weighed = {layer for layer in layers if layer.kind != "embedding" and layer.path != path}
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
        description, self._layers = self._description, defaultdict(list)
        for layer in work.layers:
            self._layers[self._parameters[layer]].append(layer)
        squares = {
            layer: found.upper.diagonal().cpu().clone().numpy()
            for batch in work.calibration.hessians(work.original, work.layers)
            for layer, found in batch
            if layer in self._weighed
        }
        tensors = [tensor for tensor in description.tensors if tensor.parameter in self._layers]
        importances = {
            tensor.name: self._importances(tensor, squares)
            for tensor in tensors
            if self._layers[tensor.parameter][0] in squares
        }
        with tempfile.TemporaryDirectory(prefix="quantsweep-") as folder:
            matrix, source, made = (Path(folder, f"{name}.gguf") for name in ("imatrix", "source", "made"))
            _write_importances(matrix, importances)
            model = work.original.model
            write_gguf(
                source, description, {}, description.float_type, lambda t: value_of(model, t.parameter)
            )
            options = ["--pure"] * self.config.pure + ["--imatrix", str(matrix)] * bool(importances)
            self._run(
                *options, *self._pinned(tensors), source, made, self.config.type, torch.get_num_threads()
            )
            found = {tensor.name: tensor for tensor in gguf.GGUFReader(made).tensors}
            self._blocks: dict[Layer, np.ndarray] = {}
            for parameter in self._layers:
                self._take(parameter, found, work)

    allocate_steps = (_quantize_file,)

    def _importances(self, tensor: GgufTensor, squares: Mapping[Layer, np.ndarray]) -> np.ndarray:
        """A row for each of the tensor's experts."""
        layers = [layer for parameter in tensor.parameters for layer in self._layers[parameter]]
        ends = np.cumsum([layer.rows for layer in layers])
        owners = np.searchsorted(ends, tensor.row_order()[:: tensor.shape[-2]], side="right")
        found = np.stack([squares[layers[owner]] for owner in owners])
        return found if tensor.columns is None else np.ascontiguousarray(found[:, tensor.columns])

    def _pinned(self, tensors: Sequence[GgufTensor]) -> list[str]:
        """The options that keep what no trial changes, and that give all the parts of a parameter one type."""
        description, names = self._description, defaultdict(list)
        for each in description.carried:
            if is_quantizable(each.name, each.shape):
                names[each.type_name].append(each.name)
        for tensor in () if self.config.pure else tensors:
            usual = fall_back(
                wanted_type(str(self.config.type), tensor.name, description.layout), tensor.width
            )
            if (ours := self.types[self._layers[tensor.parameter][0].name]) != usual:
                names[ours].append(tensor.name)
        patterns = {kind: "|".join(map(re.escape, each)) for kind, each in names.items()}
        return [
            word for kind, pattern in patterns.items() for word in ("--tensor-type", f"^({pattern})$={kind}")
        ]

    def _run(self, *arguments: object) -> None:
        command = [self._program, *map(str, arguments)]
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
        )
        if done.returncode:
            raise UnsupportedError(f"{PROGRAM} failed: {' '.join(done.stderr.splitlines()[-2:])[:300]}")

    def _take(self, parameter: str, made: Mapping[str, gguf.ReaderTensor], work: Work) -> None:
        """Notes the type that the program chose, and keeps the rows' bytes in the order of transformers."""
        tensors, layers = self._description.matrices[parameter], self._layers[parameter]
        first = made[tensors[0].name]
        name, *others = {made[tensor.name].tensor_type.name for tensor in tensors}
        if others or name not in (*GGUF_FORMATS, HALF):
            kinds = " and ".join([name, *others])
            raise UnsupportedError(f"{PROGRAM} stored {first.name} as {kinds}, which cannot be scored here")
        self.types |= {layer.name: name for layer in layers}
        if name == HALF:
            return
        counts = Counter[str]()
        for each in {each for tensor in tensors for each in tensor.parameters}:
            counts[each] = sum(layer.rows for layer in self._layers[each])
        rows = np.zeros((counts[parameter], first.data.shape[-1]), np.uint8)
        if sum(len(tensor.row_order()) for tensor in tensors) < len(rows):  # a template lacks tokenless rows
            plain = super().quantize(Job(layers[0], work.original.weight(layers[0]), 0))
            rows = plain.get_buffer("blocks").cpu().numpy()
        for tensor in tensors:
            put_back(rows, parameter, tensor, made[tensor.name].data, counts)
        self._blocks |= zip(layers, np.split(rows, len(layers)), strict=True)

    def quantize(self, job: Job) -> StoredWeight:
        if (name := self.types[job.layer.name]) == HALF:
            return super().quantize(job)
        blocks = torch.tensor(self._blocks.pop(job.layer), device=self.device)
        return self._placed(job.layer, GGUF_FORMATS[name].stored(job.layer.columns, {"blocks": blocks}))


def _write_importances(path: Path, importances: Mapping[str, np.ndarray]) -> None:
    """Writes each column's mean squared input, as llama-imatrix would for one token."""
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["calibration"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for name, values in importances.items():
        writer.add_tensor(f"{name}.in_sum2", values)
        writer.add_tensor(f"{name}.counts", np.ones((len(values), 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
