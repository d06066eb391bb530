"""`gptq`: Frantar et al., "GPTQ: Accurate Post-Training Quantization for Generative Pre-trained Transformers"."""

from quant.methods.woq import Woq


class Gptq(Woq):
    """`woq` with `rounding: gptq`: covering grids fixed beforehand, columns in order of falling activation."""

    rounds_by_gptq = True
