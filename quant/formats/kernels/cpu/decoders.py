"""Decodes the codes of one group into vectors of weights. A decoder is set up once for each group."""

from typing import NamedTuple

from llvmlite import ir

from quant.formats.kernels.cpu.inverses import inverse
from quant.formats.kernels.cpu.vector import (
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
_LEVELS_AT_ONCE = 64
_BYTES, _SHORTS = ir.VectorType(I8, 32), ir.VectorType(I16, 16)


class Format(NamedTuple):
    """What a kernel is compiled for. Shapes, zero points and column scales are left to run time."""

    bits: int
    function: str | None
    tabulated: bool
    """Whether a group is wide enough that working out all of its levels first saves work."""
    avx2: bool


class Place(NamedTuple):
    """Where to find a group's scale and other parameters."""

    scale: Value
    parameters: Value
    """The addresses of the layer's scales, and of its zero points or forms."""
    group: Value
    """The group's index among the groups of all rows."""
    last_group: Value


def decode_scales(stored: Value) -> Value:
    """Decodes stored scales as `quant.packing.decode_scale` does."""
    return (stored.to(I32) << 14).view(F32) * 2.0**63


def _from_float16(stored: Value) -> Value:
    """Widens float16 bits to float32. Without F16C, LLVM's own conversion calls a library that may be missing."""
    bits = stored.to(I32)
    magnitude = bits & 0x7FFF
    normal = ((magnitude << 13) + (112 << 23)).view(F32)
    value = normal.where(magnitude > 0x3FF, magnitude.to(F32) * 2.0**-24)
    return (value.view(I32) | (bits & 0x8000) << 16).view(F32)


class _Curves:
    """The curves of one or more groups, each of which takes the same number of lanes."""

    def __init__(self, format: Format, place: Place, groups: list[Value], lanes: int) -> None:
        self.top, self.function = 2**format.bits - 1, format.function or "identity"
        spread = [index for index in range(len(groups)) for _ in range(lanes)]

        def loaded(address: Value, size: int) -> Value:
            return vector([(address + group * size).load(I16) for group in groups])

        self.scale = decode_scales(loaded(place.scale, 2)).shuffle(spread)
        offset, lo, hi = (_from_float16(loaded(place.parameters + at, 6)) for at in (0, 2, 4))
        self.offset, self.lo, self.span = (number.shuffle(spread) for number in (offset, lo, hi - lo))

    def values(self, codes: Value) -> Value:
        # This is unfused and in the plain path's order, since near 0 a root magnifies a last-place difference.
        position = self.lo + self.span * (codes.to(F32) / float(self.top))
        return self.scale * (self.offset + inverse(self.function, position))


class Decoder:
    """Turns codes into weights. Eight codes fill exactly `bits` bytes, and nothing past those is read."""

    def __init__(self, format: Format, place: Place) -> None:
        self.bits = format.bits

    def values(self, codes: Value) -> Value:
        raise NotImplementedError

    def eight(self, address: Value) -> Value:
        """Returns the weights of the 8 codes at an address."""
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
        """Returns the weights of the 32 codes at an address."""
        return [self.eight(address + part * self.bits) for part in range(BLOCK // LANES)]


class Uniform(Decoder):
    """Computes scale · (code − zero). Both products are exact, so one fused operation gives the same weights."""

    def __init__(self, format: Format, place: Place) -> None:
        super().__init__(format, place)
        self.scale = decode_scales((place.scale + place.group * 2).load(I16)).splat()
        zero = Variable(place.group.constant(I32, 2 ** (self.bits - 1)))
        with if_given(place.parameters):
            zero.set((place.parameters + place.group).load(I8).to(I32))
        self.shift = (0 - zero.get()).splat().to(F32) * self.scale

    def values(self, codes: Value) -> Value:
        return codes.to(F32).fma(self.scale, self.shift)


class Curved(Decoder):
    """Evaluates the curve for each weight."""

    def __init__(self, format: Format, place: Place) -> None:
        super().__init__(format, place)
        self.curve = _Curves(format, place, [place.group], LANES)

    def values(self, codes: Value) -> Value:
        return self.curve.values(codes)


class Fit(Decoder):
    """Writes the levels to the stack, and loads one for each weight. This works on any processor.

    A curve is a long chain of dependent instructions. So that several chains are always in flight, the few
    levels of narrow codes are worked out for several groups at a time.
    """

    def __init__(self, format: Format, place: Place) -> None:
        super().__init__(format, place)
        count, group = max(LANES, 2**self.bits), place.group
        lanes = min(count, _LEVELS_AT_ONCE)
        ahead = _LEVELS_AT_ONCE // lanes
        tables = group.reserve(FLOATS, ahead * count // LANES)
        first = Variable(group.like(-ahead), once=True)  # the group whose table comes first
        with group.builder.if_then((group - first.get() > ahead - 1).raw):
            first.set(group)
            curves = _Curves(
                format, place, [place.last_group.minimum(group + n) for n in range(ahead)], lanes
            )
            codes = [lane % 2**self.bits for lane in range(lanes)] * ahead
            with loop(0, group.constant(I32, count), lanes) as start:
                (tables + start.to(I64) * 4).store(curves.values(start.splat(_LEVELS_AT_ONCE) + codes))
        self.table = tables + (group - first.get()) * (4 * count)

    def eight(self, address: Value) -> Value:
        word = address.load(ir.IntType(8 * self.bits)).to(I64)
        codes = (word >> lane * self.bits & 2**self.bits - 1 for lane in range(LANES))
        return vector([(self.table + code * 4).load(F32) for code in codes])


class Permuted(Fit):
    """Holds up to 8 levels in one AVX2 register, where one instruction looks up 8 codes."""

    def __init__(self, format: Format, place: Place) -> None:
        super().__init__(format, place)
        self.low = self.table.load(FLOATS)

    def eight(self, address: Value) -> Value:
        return Decoder.eight(self, address)

    def values(self, codes: Value) -> Value:
        return self.low.call("llvm.x86.avx2.permps", codes)


class Shuffled(Permuted):
    """Holds 16 levels as four tables, one for each byte of a float, so that AVX2 shuffles look up 32 codes at once."""

    def __init__(self, format: Format, place: Place) -> None:
        super().__init__(format, place)
        self.high = (self.table + 4 * LANES).load(FLOATS)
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
    """Interleaves two vectors within each half of the register. Returns the early lanes, and then the late ones."""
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
    return Fit if format.tabulated else Curved
