"""`hqq`: torchao's half-quadratic quantization (Badri and Shaji, 2023)."""

from torchao.quantization.quantize_.workflows import Int4ChooseQParamsAlgorithm

from quant.methods.ao_woq import AoWoq


class Hqq(AoWoq):
    """The format and kernel of 4-bit `ao_woq`, with zero points that are optimized without data."""

    algorithm = Int4ChooseQParamsAlgorithm.HQQ
