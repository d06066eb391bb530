"""Packs codes and scales into the bytes that hold them in memory."""

import torch
from torch import Tensor

_SCALE_BIAS = 2.0**63
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-63, 2.0**64


def pack(codes: Tensor, bits: int) -> Tensor:
    """Packs uint8 codes [rows, columns] into one little-endian bit stream per row.

    Code j holds bits j·bits to (j + 1)·bits − 1 of its row. Rows are padded with zeros to a multiple of 8
    codes, so that every 8 codes fill exactly `bits` bytes.
    """
    rows, columns = codes.shape
    codes = torch.nn.functional.pad(codes, (0, -columns % 8)).flatten().view(rows, -1)  # in row order
    if bits == 8:
        return codes
    # Eight codes are one 64-bit word. Close the gaps within pairs, then fours, then the eight.
    words = codes.view(torch.int64)
    for lane, width, mask in _lanes(bits):
        words = (words & mask) | (((words >> lane) & mask) << width)
    return words.view(torch.uint8).view(rows, -1, 8)[..., :bits].reshape(rows, -1).contiguous()


def unpack(packed: Tensor, bits: int, columns: int) -> Tensor:
    """Returns the uint8 codes [rows, columns] that `pack` was given."""
    if bits == 8:
        return packed[:, :columns]
    rows = len(packed)
    words = torch.nn.functional.pad(packed.view(rows, -1, bits), (0, 8 - bits)).view(torch.int64)
    for lane, width, mask in reversed(_lanes(bits)):
        words = (words & mask) | (((words >> width) & mask) << lane)
    return words.view(torch.uint8).view(rows, -1)[:, :columns]


def _lanes(bits: int) -> list[tuple[int, int, int]]:
    """For lanes of 1, 2 and 4 codes, returns the width, the bits in use, and their mask in every other lane."""
    return [
        (8 * n, bits * n, sum(((1 << bits * n) - 1) << start for start in range(0, 64, 16 * n)))
        for n in (1, 2, 4)
    ]


def encode_scale(scale: Tensor) -> Tensor:
    """Rounds float32 scales ≥ 0 to 16 bits: 7 of exponent and 9 of fraction, held as int16.

    float16 cannot hold the steps of a row of 1e-7 and of a row of 60000, and bfloat16's 7 bits of fraction
    would show in the error of 8-bit codes. A scale needs no sign, which pays for the difference.
    """
    raw = (scale.clamp(_SMALLEST_SCALE, _LARGEST_SCALE) / _SCALE_BIAS).view(torch.int32)
    return torch.where(scale > 0, (raw + (1 << 13)) >> 14, 0).to(torch.int16)


def decode_scale(stored: Tensor) -> Tensor:
    """Returns the float32 scales that `encode_scale` rounded to."""
    return ((stored.to(torch.int32) & 0xFFFF) << 14).view(torch.float32) * _SCALE_BIAS
