"""`base`: the model as it is."""

from quant.methods.contract import Job, Method
from quant.stored import DenseWeight, StoredWeight


class Base(Method):
    """A sweep selects no layers for it, so its model runs on transformers' own modules."""

    def quantize(self, job: Job) -> StoredWeight:
        return DenseWeight(job.weight.to(self.compute_dtype))
