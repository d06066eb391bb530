"""`gptq`: Frantar et al., "GPTQ: Accurate Post-Training Quantization for Generative Pre-trained Transformers"."""

from collections.abc import Sequence

from quant.methods.woq import Woq
from quant.models.layers import Layer


class Gptq(Woq):
    """`woq` with `rounding: gptq`: covering grids fixed beforehand, columns in order of falling activation."""

    def prepare(self, layers: Sequence[Layer]) -> None:
        self.config = self.config.model_copy(update={"rounding": "gptq"})
