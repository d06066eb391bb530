"""`base`: the model as it is."""

from torch import nn

from quant.config import LayerSelection
from quant.methods.contract import Job, Method
from quant.models.layers import Layer
from quant.stored import DenseWeight, StoredWeight


class Base(Method):
    """It selects no layers, so its model runs on transformers' own modules."""

    def select(self, model: nn.Module, selection: LayerSelection) -> list[Layer]:
        return []

    def quantize(self, job: Job) -> StoredWeight:
        return DenseWeight(job.weight.to(self.compute_dtype))
