"""`fp8`: torchao's weight-only float8."""

from torchao.quantization import Float8WeightOnlyConfig

from quant.formats.torchao import Fp8Weight
from quant.methods.ao_woq import ao_tensor
from quant.methods.contract import Job, Method
from quant.stored import StoredWeight


class Fp8(Method):
    """e4m3 numbers with a scale for each row."""

    def quantize(self, job: Job) -> StoredWeight:
        tensor = ao_tensor(job.weight, Float8WeightOnlyConfig())
        stored = Fp8Weight.holding(tensor, job.weight.shape, 8, job.layer.columns)
        # For a row of zeros torchao divides 0 by a scale of 0, and stores NaN.
        codes, scale = map(stored.get_buffer, stored.parts)
        stored.qdata = codes.float().where(scale > 0, 0).to(codes.dtype)
        return stored
