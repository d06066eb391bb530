"""The memory that a runtime takes beside a model's weights."""

import pkgutil
from collections.abc import Mapping
from typing import Any, NamedTuple

from quant.models.blocks import block_heads
from quant.targets.base import Runtime


class Memory(NamedTuple):
    """What serving one conversation of `context` tokens takes, in bytes."""

    context: int
    caches: Mapping[str, int]
    """The KV cache under each value of `kv_cache` that the runtime takes for this model, from the largest down."""
    buffers: int | None = None
    """None where the runtime's own buffers are not known."""
    options: tuple[str, ...] = ()
    """The server's flags under which these figures hold, each with its value."""

    def total(self, file_bytes: float, kv_cache: str = "none") -> float:
        return file_bytes + self.caches[kv_cache] + (self.buffers or 0)


def foresee(runtime: Runtime, model: Any, context: int, limit: int | None = None) -> Memory:
    """The model may be on the meta device. Within a `limit`, the runtime may be set to take less.

    A runtime without rules of its own is taken to keep 16-bit keys and values in every block.
    """
    if runtime.memory:
        return pkgutil.resolve_name(runtime.memory)(model, context, limit)
    numbers = sum(each.kv_heads * (each.head_size + each.value_size) for each in block_heads(model.config))
    return Memory(context, {"none": 2 * numbers * context})
