"""From the codes of one group to vectors of weights. A decoder is set up once for each group."""

from typing import NamedTuple

from llvmlite import ir

from quant.kernels.cpu.inverses import inverse
from quant.kernels.cpu.vector import (
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTS,
    LANES,
    Value,
    Variable,
    if_given,
    loop,
    vector,
)

BLOCK = 4 * LANES
_BYTES, _SHORTS = ir.VectorType(I8, 32), ir.VectorType(I16, 16)


class Format(NamedTuple):
    """What a kernel is compiled for. Shapes, zero points and column scales are left to run time."""

    bits: int
    function: str | None
    tabulated: bool
    """Whether a group is wide enough that working out all of its levels first saves work."""
    avx2: bool


def decode_scales(stored: Value) -> Value:
    """`quant.packing.decode_scale`, for one number."""
    return (stored.to(I32) << 14).view(F32) * 2.0**63


def _from_float16(stored: Value) -> Value:
    """A float16 in every lane. Without F16C, LLVM's own conversion calls a library that may be missing."""
    bits = stored.to(I32).splat()
    magnitude = bits & 0x7FFF
    normal = ((magnitude << 13) + (112 << 23)).view(FLOATS)
    value = normal.where(magnitude > 0x3FF, magnitude.to(FLOATS) * 2.0**-24)
    return (value.view(INTS) | (bits & 0x8000) << 16).view(FLOATS)


class Decoder:
    """8 codes fill exactly `bits` bytes, and nothing past those is read."""

    def __init__(self, format: Format, scale: Value, parameters: Value, group: Value) -> None:
        """`scale` and `parameters` are the addresses of a layer's scales, and of its zero points or forms."""
        self.bits = format.bits
        self.scale = decode_scales((scale + group * 2).load(I16)).splat()

    def values(self, codes: Value) -> Value:
        raise NotImplementedError

    def eight(self, address: Value) -> Value:
        """The weights of the 8 codes at an address."""
        if self.bits == 8:
            return self.values(address.load(ir.VectorType(I8, LANES)).to(INTS))
        # The first four codes lie in the word that starts the bytes, the others in the word that ends them.
        size = 4 if self.bits >= 4 else 2
        late = self.bits - size
        first, last = ((address + at).load(ir.IntType(8 * size)).splat(32 // size) for at in (0, late))
        words = first.view(INTS).shuffle([0, 1, 2, 3, 12, 13, 14, 15], last.view(INTS))
        shifts = [lane * self.bits - (8 * late if lane >= 4 else 0) for lane in range(LANES)]
        return self.values(words >> shifts & 2**self.bits - 1)

    def block(self, address: Value) -> list[Value]:
        """The weights of the 32 codes at an address."""
        return [self.eight(address + part * self.bits) for part in range(BLOCK // LANES)]


class Uniform(Decoder):
    """scale · (code − zero). Both products are exact, so one fused operation gives the same weights."""

    def __init__(self, format: Format, scale: Value, parameters: Value, group: Value) -> None:
        super().__init__(format, scale, parameters, group)
        zero = Variable(group.constant(I32, 2 ** (self.bits - 1)))
        with if_given(parameters):
            zero.set((parameters + group).load(I8).to(I32))
        self.shift = (0 - zero.get()).splat().to(FLOATS) * self.scale

    def values(self, codes: Value) -> Value:
        return codes.to(FLOATS).fma(self.scale, self.shift)


class Curved(Decoder):
    """Evaluates the curve for each weight."""

    def __init__(self, format: Format, scale: Value, parameters: Value, group: Value) -> None:
        super().__init__(format, scale, parameters, group)
        self.function = format.function or "identity"
        form = parameters + group * 6
        self.offset, self.lo, hi = (_from_float16((form + at).load(I16)) for at in (0, 2, 4))
        self.span = hi - self.lo

    def values(self, codes: Value) -> Value:
        # Unfused and in the plain path's order: near 0 a root would magnify a last-place difference.
        position = self.lo + self.span * (codes.to(FLOATS) / (2.0**self.bits - 1))
        return self.scale * (self.offset + inverse(self.function, position))

    def eight_levels(self, first: Value) -> Value:
        lanes = first.constant(INTS, list(range(LANES)))
        return Curved.values(self, (first.splat() + lanes).minimum(2**self.bits - 1))


class Table(Curved):
    """Writes the levels to the stack, and loads one for each weight. Any processor can."""

    def __init__(self, format: Format, scale: Value, parameters: Value, group: Value) -> None:
        super().__init__(format, scale, parameters, group)
        count = max(LANES, 2**self.bits)
        self.table = group.reserve(FLOATS, count // LANES)
        with loop(0, group.constant(I32, count), LANES) as first:
            (self.table + first.to(I64) * 4).store(self.eight_levels(first))

    def eight(self, address: Value) -> Value:
        word = address.load(ir.IntType(8 * self.bits)).to(I64)
        codes = (word >> lane * self.bits & 2**self.bits - 1 for lane in range(LANES))
        return vector([(self.table + code * 4).load(F32) for code in codes])


class Permuted(Curved):
    """Up to 8 levels fit one AVX2 register, and one instruction looks 8 codes up in it."""

    def __init__(self, format: Format, scale: Value, parameters: Value, group: Value) -> None:
        super().__init__(format, scale, parameters, group)
        self.low = self.eight_levels(group.constant(I32, 0))

    def values(self, codes: Value) -> Value:
        return self.low.call("llvm.x86.avx2.permps", codes)


class Shuffled(Permuted):
    """16 levels as four tables of one byte of each. AVX2's byte shuffle looks 32 codes up at once."""

    def __init__(self, format: Format, scale: Value, parameters: Value, group: Value) -> None:
        super().__init__(format, scale, parameters, group)
        self.high = self.eight_levels(group.constant(I32, LANES))
        low, high = self.low.view(_BYTES), self.high.view(_BYTES)
        self.planes = [low.shuffle([*range(byte, 64, 4)] * 2, high) for byte in range(4)]

    def values(self, codes: Value) -> Value:
        return super().values(codes).where(codes < LANES, self.high.call("llvm.x86.avx2.permps", codes))

    def block(self, address: Value) -> list[Value]:
        # AVX2 works within each half of a register. The halves take every other four codes, so that the
        # weights come out in order. Each byte gets a 16-bit lane, and then each of its two codes a byte.
        packed = address.load(ir.VectorType(I8, 16)).shuffle([*range(16)] * 2)
        sources = [4 * part + 2 * half + byte for half in (0, 1) for part in range(4) for byte in (0, 1)]
        spread = packed.call("llvm.x86.avx2.pshuf.b", [at for source in sources for at in (source, 0x80)])
        spread = spread.view(_SHORTS)
        codes = ((spread | spread << 4) & 0x0F0F).view(_BYTES)
        a, b, c, d = (plane.call("llvm.x86.avx2.pshuf.b", codes) for plane in self.planes)
        halves = zip(_interleaved(a, b), _interleaved(c, d), strict=True)
        return [
            weights.view(FLOATS)
            for low, high in halves
            for weights in _interleaved(low.view(_SHORTS), high.view(_SHORTS))
        ]


def _interleaved(a: Value, b: Value) -> list[Value]:
    """The lanes of two vectors in turn, within each half of the register: the early ones, then the late."""
    count = a.type.count
    quarters = [range(start, start + count // 4) for start in range(0, count, count // 4)]
    return [
        a.shuffle([lane + side for lane in (*quarters[late], *quarters[2 + late]) for side in (0, count)], b)
        for late in (0, 1)
    ]


def decoder_class(format: Format) -> type[Decoder]:
    if format.function is None:
        return Uniform
    if format.avx2 and format.bits <= 4:
        return Shuffled if format.bits == 4 else Permuted
    return Table if format.tabulated else Curved
