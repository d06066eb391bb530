"""The compressed-tensors container, and the runtimes that load it."""

from quant.targets.base import ContainerInfo
from quant.targets.compressed.sglang import SGLANG
from quant.targets.compressed.transformers import TRANSFORMERS
from quant.targets.compressed.vllm import VLLM

_USUAL = "The usual row is our GPTQ with the customary damping of 1%, on the same calibration text."
_RUNTIMES = (VLLM, TRANSFORMERS, SGLANG)
COMPRESSED = ContainerInfo(
    "compressed-tensors",
    "quant.targets.compressed.container:Compressed",
    purpose=", ".join(runtime.title for runtime in _RUNTIMES),
    runtimes=_RUNTIMES,
    example=("gptq", "bits: [4, 8]"),
    origins={"gptq": _USUAL},
)
