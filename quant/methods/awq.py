"""`awq`: Lin et al., "AWQ: Activation-aware Weight Quantization for LLM Compression and Acceleration"."""

from collections.abc import Sequence

from torch import Tensor

from quant.methods.woq import Woq
from quant.models.layers import Layer

_POWERS = 10


class Awq(Woq):
    """Columns are scaled by a power of their input's size, and each range is then narrowed.

    The scales are stored with the layer and counted, where the paper folds them into the layer before it.
    That works for any architecture, and lets each layer have its own.
    """

    def prepare(self, layers: Sequence[Layer]) -> None:
        self.config = self.config.model_copy(update={"column_scales": True, "weighted": True})

    def scale_candidates(self, weight: Tensor, cost: Tensor) -> list[Tensor]:
        return [cost.sqrt() ** (-step / _POWERS) for step in range(_POWERS)]
