"""Every container and runtime. A new container is a folder here, and its record in `CONTAINERS`."""

from quant.targets.compressed import COMPRESSED
from quant.targets.gguf import GGUF, LLAMA_CPP
from quant.targets.mlx import MLX
from quant.targets.packed import PACKED
from quant.targets.plain import PLAIN

CONTAINERS = {container.name: container for container in (PACKED, PLAIN, GGUF, COMPRESSED, MLX)}
RUNTIMES = {runtime.name: runtime for container in CONTAINERS.values() for runtime in container.runtimes}
DEFAULT_CONTAINER, DEFAULT_RUNTIME = PACKED.name, LLAMA_CPP.name
RUNTIME_CHOICES = " or ".join(", ".join(RUNTIMES).rsplit(", ", 1))
"""Their names, for the help."""
