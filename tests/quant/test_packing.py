import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quant.packing import decode_scale, encode_scale, pack, unpack


@pytest.mark.parametrize("bits", range(2, 9))
@given(columns=st.integers(1, 70), seed=st.integers(0, 1000))
def test_rows_are_little_endian_bit_streams_and_round_trip(bits, columns, seed):
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(2**bits, (3, columns), generator=generator, dtype=torch.uint8)
    packed = pack(codes, bits)
    assert packed.shape == (3, -(-columns // 8) * bits)
    for row, stream in zip(codes.tolist(), packed.tolist(), strict=True):
        assert int.from_bytes(stream, "little") == sum(code << bits * j for j, code in enumerate(row))
    assert torch.equal(unpack(packed, bits, columns), codes)


def test_scales_keep_ten_bits_from_tiny_to_huge():
    scales = torch.logspace(-18, 18, 1001)
    stored = encode_scale(scales)
    assert stored.element_size() == 2
    assert ((decode_scale(stored) - scales).abs() <= scales * 2**-10).all()
    assert torch.equal(encode_scale(decode_scale(stored)), stored)
    assert decode_scale(encode_scale(torch.zeros(1))).item() == 0
