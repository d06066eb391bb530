"""Checks a device's state, its arithmetic and its memory."""

from functools import partial

import torch

from quant.config.checkup import Result
from quant.errors import DeviceError
from quant.formats.kernels.checks import difference
from quant.metrics.latency import timed
from quant.models.footprint import USABLE_SHARE
from quant.runtime.session import Session

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
TIMED_WIDTH = 4096
_WIDTH = 256
_PIECE_WORDS = 1 << 24
_IDLE_SHARE = 0.85  # of a GPU's memory is free at the least, unless another program uses it


def describe(session: Session) -> Result:
    if session.device.type != "cuda":
        return Result(f"{session.device_name}, {torch.backends.cpu.get_cpu_capability()}")
    (free, total), capability = torch.cuda.mem_get_info(), torch.cuda.get_device_capability()
    found = (
        f"{session.device_name}, compute capability {capability[0]}.{capability[1]}, CUDA {torch.version.cuda}, "
        f"{free / 1e9:.1f} GB of {total / 1e9:.1f} GB is free"
    )
    if free < _IDLE_SHARE * total:
        return Result(f"{found}, so another program uses it", "warning")
    if capability < (8, 0):
        return Result(f"{found}; it has no bfloat16 of its own, so give models `dtype: float16`", "warning")
    return Result(found)


def arithmetic(device: torch.device) -> Result:
    """Compares matrix products with the host's in float64, and times them on a GPU."""
    pair, found = torch.randn(2, _WIDTH, _WIDTH, generator=torch.Generator().manual_seed(0)), []
    for dtype in DTYPES:
        name, (left, right) = str(dtype).removeprefix("torch."), pair.to(dtype)
        # A GPU may round partial sums to the type. In float32 this is too tight for TF32, which must be off.
        slack = _WIDTH**0.5 * max(1e-5, 4 * torch.finfo(dtype).eps)
        if wrong := difference(
            (left.to(device) @ right.to(device)).cpu(), left.double() @ right.double(), slack
        ):
            raise DeviceError(f"a matrix product in {name} {wrong}")
        if device.type == "cuda":
            large = torch.randn(TIMED_WIDTH, TIMED_WIDTH, dtype=dtype, device=device)
            milliseconds = min(timed(partial(torch.mm, large, large), device) for _ in range(5))
            name += f" ({2 * TIMED_WIDTH**3 / milliseconds / 1e9:,.0f} TFLOP/s)"
        found.append(name)
    return Result(f"matrix products are right in {', '.join(found)}")


def memory(device: torch.device) -> Result:
    """Fills as much of a GPU as a worker may, reads it back, and times copies from and to the host."""
    torch.cuda.empty_cache()
    host = torch.randint(-(2**62), 2**62, (_PIECE_WORDS,), generator=torch.Generator().manual_seed(0))
    pattern, back = torch.empty_like(host, device=device), torch.zeros_like(host)
    up, down = (
        host.nbytes / timed(partial(a.copy_, b), device) / 1e6 for a, b in ((pattern, host), (back, pattern))
    )
    if not torch.equal(host, back):
        raise DeviceError("what is copied to the GPU comes back changed")
    count = int(USABLE_SHARE * torch.cuda.mem_get_info()[0]) // host.nbytes - 2
    try:
        pieces = [pattern ^ number for number in range(count)]
        wrong = sum(int(piece.bitwise_xor_(number).ne_(pattern).sum()) for number, piece in enumerate(pieces))
    finally:
        pieces = []
        torch.cuda.empty_cache()
    filled = f"{max(0, count) * host.nbytes / 1e9:.1f} GB"
    if wrong:
        raise DeviceError(f"{wrong:,} words of {filled} read back changed")
    return Result(f"{filled} reads back as written; {up:.1f} GB/s from the host and {down:.1f} GB/s to it")
