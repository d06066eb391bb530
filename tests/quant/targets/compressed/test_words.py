"""Our packed codes go into a checkpoint as they are. The library's own packing is the answer."""

import pytest
import torch

from quant.packing import unpack
from quant.targets.compressed import served
from tests.quant.formats.kernels.weights import random_weight

helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")


@pytest.mark.parametrize("columns", [1, 9, 24, 77, 128])
@pytest.mark.parametrize("bits", range(2, 9))
def test_the_words_are_the_librarys(bits, columns):
    weight, rows = random_weight(13, columns, bits, zero=True), torch.tensor([12, 0, 3, 4, 5, 7, 8, 9, 10])
    found = served.tensors(weight, served.scheme_of(weight), rows, torch.float16)
    for name, codes, axis in (
        ("packed", unpack(weight.codes, bits, columns), 1),
        ("zero_point", weight.zero, 0),
    ):
        signed = (codes[rows].int() - 2 ** (bits - 1)).to(torch.int8)
        assert torch.equal(found[f"weight_{name}"], helpers.pack_to_int32(signed, bits, axis))
    assert found["weight_shape"].tolist() == [9, columns]
