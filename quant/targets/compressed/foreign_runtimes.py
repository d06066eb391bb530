"""Which runtimes load a compressed-tensors checkpoint that was made elsewhere."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from quant.targets.compressed.runtimes import Verdict, verdict
from quant.targets.compressed.schemes import Scheme, ServedLayer, ServedModel


@dataclass
class Served:
    """What the checkpoint shows a runtime, which is judged by the same rules as our own exports."""

    dtype: str | None
    cache: Any
    layers: list[ServedLayer] = field(default_factory=list)
    reordered: bool = False
    """Whether any of its groups are not runs of columns."""

    def add(self, name: str, weight: Tensor, scheme: Any) -> None:
        """Takes one of its matrices, with its scheme if it is quantized."""
        self.layers.append(ServedLayer(name, len(weight), weight.shape[1], scheme and _scheme(scheme)))

    def verdict(self, architecture: ServedModel) -> Verdict:
        """Judges it as a checkpoint of this architecture."""
        if self.reordered:
            cause = "compressed-tensors no longer reads groups in the order of activations"
            return Verdict([], [f"No runtime is known to load it, because {cause}."])
        dtype, cached = self.dtype or architecture.dtype, self.cache is not None
        runs_on, notes = verdict(replace(architecture, dtype=dtype, layers=self.layers, kv_cache=cached))
        if cached and _number(self.cache) != "fp8":
            runs_on = [runtime for runtime in runs_on if not runtime.startswith("vllm")]
            notes.append("vLLM rejects it, because its KV cache is not FP8.")
        return Verdict(runs_on, notes)


def _scheme(scheme: Any) -> Scheme:
    weights, inputs = scheme.weights, scheme.input_activations
    size = weights.block_structure[1] if weights.block_structure else weights.group_size
    return Scheme(
        "int" if weights.type == "int" else _number(weights),
        weights.num_bits,
        size if size and size > 0 else None,
        weights.symmetric,
        activations=inputs and _number(inputs),
        static=inputs is not None and inputs.dynamic is not True,
    )


def _number(arguments: Any) -> str:
    if arguments.type == "int":
        return f"int{arguments.num_bits}"
    if arguments.num_bits == 4:
        return "nvfp4" if arguments.group_size == 16 else "mxfp4"
    return "fp8"
