"""`fp8`: e4m3 numbers with a scale for each row."""

from collections.abc import Sequence

from torchao.quantization import Float8WeightOnlyConfig

from quant.formats.base import Format
from quant.formats.floats import Fp8Format
from quant.formats.torchao import Fp8Weight
from quant.methods.ao_woq import ao_tensor
from quant.methods.codebook import CodebookMethod
from quant.methods.contract import Job
from quant.models.layers import Layer
from quant.stored import StoredWeight


class Fp8(CodebookMethod):
    """Without settings it is torchao's, with float32 scales. With any, its scales are those that a server stores."""

    def formats(self, layer: Layer, bits: int) -> Sequence[Format]:
        return [Fp8Format(scale_dtype=self.scale_dtype)]

    def stacks(self, layer: Layer) -> bool:
        return True

    def quantize(self, job: Job) -> StoredWeight:
        if self.config.for_serving or self.config.calibrated:
            return super().quantize(job)
        tensor = ao_tensor(job.weight, Float8WeightOnlyConfig())
        stored = Fp8Weight.holding(tensor, job.weight.shape, 8, job.layer.columns)
        # For a row of zeros torchao divides 0 by a scale of 0, and stores NaN.
        codes, scale = map(stored.get_buffer, stored.parts)
        stored.qdata = codes.float().where(scale > 0, 0).to(codes.dtype)
        return stored
