"""`checkpoint`: a GGUF file or a compressed-tensors checkpoint that was quantized elsewhere."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from quant.config import LayerSelection
from quant.config.measurement import Measurement
from quant.errors import InputError
from quant.methods.contract import Job, Method
from quant.models.foreign import checkpoint_files
from quant.models.layers import Layer, find_layers
from quant.stored import SIMULATED, DenseWeight, StoredWeight, narrowed
from quant.targets.compressed.schemes import ServedModel
from quant.targets.foreign import Encoding, ForeignCheckpoint, another_model
from quant.targets.lineage import difference
from quant.targets.registry import CONTAINERS


class _DecodedWeight(DenseWeight):
    """A checkpoint's matrix in floating point, with whatever quantizes its inputs and outputs."""

    kernel = SIMULATED

    def __init__(
        self, matrix: Tensor, encoding: Encoding | None, before: nn.Module | None, after: nn.Module | None
    ) -> None:
        super().__init__(matrix)
        self.encoding, self.bits = encoding, encoding.bits if encoding else self.bits
        self.before, self.after = before or nn.Identity(), after or nn.Identity()

    @property
    def format_name(self) -> str:
        return (self.encoding and self.encoding.type_name) or ""

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.after(super().forward(self.before(x), bias))


class Checkpoint(Method):
    """Every parameter of the scored model is the checkpoint's, so a spec's `layers` does not apply."""

    def select(self, model: nn.Module, selection: LayerSelection) -> list[Layer]:
        self._model = cast(Any, model)
        self._path = Path(str(self.config.path))
        if self._path.is_absolute():  # one on the Hub is downloaded when its trial starts
            self._open()
        # The head is always replaced: scoring takes a plain head to be the original's.
        head: Any = self._model.get_output_embeddings()
        path = next(path for path, module in model.named_modules() if module is head)
        layers = [*find_layers(model), Layer(path, path, "linear", *head.weight.shape)]
        return [each for layer in layers for each in _without_aliases(layer)]

    def _open(self) -> None:
        """Refuses what the checkpoint's description shows to be wrong, and decodes nothing."""
        files = checkpoint_files(self._path)
        opened = (container.load().open(files, self._model) for container in CONTAINERS.values())
        self._decode = next(filter(None, opened))

    def prepare(self, layers: Sequence[Layer]) -> None:
        if not self._path.is_absolute():
            raise InputError(f"the checkpoint's path must be absolute, and {self._path} is not")
        self._checkpoint: ForeignCheckpoint = self._decode(self.compute_dtype)
        if cause := difference(self._model, self._checkpoint):
            raise another_model(self._path, cause)
        self.group_size = self._checkpoint.group_size
        self.notes += self._checkpoint.notes

    def quantize(self, job: Job) -> StoredWeight:
        layer, checkpoint = job.layer, self._checkpoint
        name = layer.path if layer.kind == "experts" else f"{layer.path}.weight"
        matrix = checkpoint.read(name) if layer.expert is None else checkpoint.read(name)[layer.expert]
        matrix = narrowed(matrix.T if layer.transposed else matrix, self.compute_dtype).contiguous()
        around = checkpoint.around(layer.path, layer.expert)
        return _DecodedWeight(matrix, checkpoint.encodings.get(name), *around).to(job.weight.device)

    def finish(self, model: nn.Module) -> nn.Module:
        """Puts in the checkpoint's embeddings, norms and biases, and quantizes keys and values if it does."""
        for name, ours in list(model.named_parameters(remove_duplicate=False)):
            theirs = self._checkpoint.read(name)
            if not torch.equal(theirs.float(), ours.detach().cpu().float()):
                owner, _, slot = name.rpartition(".")
                dtype = torch.promote_types(ours.dtype, self.compute_dtype)
                value = nn.Parameter(narrowed(theirs, dtype).to(ours.device), requires_grad=False)
                setattr(model.get_submodule(owner), slot, value)
        self._checkpoint.finish(model)
        return model

    def describe(self, row: Measurement, architecture: ServedModel) -> None:
        """Gives the row the checkpoint's own sizes and runtimes, in place of those of its decoded weights."""
        checkpoint, model = self._checkpoint, self._model
        widths: Counter[int] = Counter()
        for name, encoding in checkpoint.encodings.items():
            widths[encoding.bits] += 1 if name.endswith(".weight") else len(model.get_parameter(name))
        row.file_size_mb, row.model_size_mb = checkpoint.file_bytes / 1e6, checkpoint.tensor_bytes / 1e6
        verdict = checkpoint.verdict(architecture)
        row.runs_on = verdict.runs_on
        for sentence in verdict.notes:
            row.note(sentence)
        total = sum(parameter.numel() for parameter in model.parameters())
        row.quantized_fraction = min(1.0, checkpoint.quantized_count / total)
        if checkpoint.quantized_count:
            row.bits = widths.most_common(1)[0][0]
            row.bits_per_weight = 8 * checkpoint.quantized_bytes / checkpoint.quantized_count


def _without_aliases(layer: Layer) -> list[Layer]:
    """Modules that share a weight in the original need not share it in the checkpoint."""
    return [
        replace(layer, aliases=()),
        *(replace(layer, name=path, path=path, aliases=()) for path in layer.aliases),
    ]
