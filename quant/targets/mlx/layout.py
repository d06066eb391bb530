"""Where a model's parameters are in an MLX file, and the size of that file."""

from collections.abc import Mapping
from typing import Any

import torch

from quant.models.towers import language_path
from quant.targets.mlx.architectures import find_architecture, refusal
from quant.targets.mlx.format import MlxFormat
from quant.targets.mlx.settings import settings_for
from quant.targets.safetensors_file import Shapes, safetensors_bytes

METADATA = {"format": "mlx"}
_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Layout:
    """It is made from a model or its quantized copy, and raises `InputError` if mlx-lm would not run that."""

    def __init__(self, model: Any) -> None:
        if not type(model).__module__.startswith("transformers.models."):
            raise refusal("it is not one of transformers' own models, and mlx-lm does not run a model's code")
        config = model.config.get_text_config()
        self.architecture = find_architecture(model.config.model_type, config.model_type)
        paths = {module: path for path, module in model.named_modules()}
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        table, head = (end.stored if hasattr(end, "stored") else end.weight for end in ends)
        self._table, self._head = (paths[end] for end in ends)
        self._tied, self._language = table is head, language_path(model)
        self._transposed = {
            f"{path}.weight" for module, path in paths.items() if type(module).__name__ == "Conv1D"
        }
        self.settings = settings_for(config, self.architecture, self._tied)

    def names(self, parameter: str) -> list[str]:
        """The file's tensors, which share the parameter's rows evenly. A tower's parameter has none."""
        if parameter == f"{self._head}.weight" and self._tied:
            parameter = f"{self._table}.weight"
        if self._language and parameter.startswith(f"{self._language}."):
            parameter = "model" + parameter.removeprefix(self._language)
        elif self._language and not parameter.startswith(f"{self._head}."):
            return []
        for ours, theirs in self.architecture.renamed.items():
            parameter = parameter.replace(ours, theirs)
        block, stacked, name = parameter.partition(".experts.")
        return [f"{block}.switch_mlp.{part}.weight" for part in _EXPERTS[name]] if stacked else [parameter]

    def parameters(self, model: Any) -> dict[str, torch.Tensor]:
        """The unquantized parameters that the file holds, with the outputs as rows."""
        return {
            name: parameter.detach().T if name in self._transposed else parameter.detach()
            for name, parameter in model.named_parameters()
            if self.names(name)
        }

    def file_bytes(
        self, shapes: Mapping[str, torch.Size], formats: Mapping[str, MlxFormat], dtype: torch.dtype
    ) -> int:
        """From the shapes of the original's `parameters`, and the formats of some. The rest are in `dtype`."""
        by_name = {name: format for parameter, format in formats.items() for name in self.names(parameter)}
        tensors: Shapes = {}
        for parameter, whole in shapes.items():
            for name in (names := self.names(parameter)):
                shape = (*whole[:-2], whole[-2] // len(names), whole[-1]) if len(names) > 1 else tuple(whole)
                if name not in by_name:
                    tensors[name] = dtype, shape
                    continue
                for part, (_, own, width) in by_name[name].row_parts(shape[-1]).items():
                    tensors[name.removesuffix("weight") + part] = own, (*shape[:-1], width)
        return safetensors_bytes(tensors, METADATA)
