"""Just enough arithmetic and control flow over LLVM's IR builder for a kernel to read as ordinary code.

Nothing here computes: each operation appends an instruction to the function that is being built.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(width) for width in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
LANES = 8
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)

Operand = Any  # a Value, a number, or a list with one number for each lane


def _operator(integer: str, floating: str | None = None) -> Any:
    def apply(self: "Value", other: Operand) -> "Value":
        instruction = getattr(self.builder, floating if self.floating and floating else integer)
        return self.new(instruction(self.raw, self.like(other).raw))

    return apply


class Value:
    """A scalar or a vector. Integers are unsigned, and double as addresses."""

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value) -> None:
        self.builder, self.raw, self.type = builder, raw, raw.type
        self.floating = getattr(raw.type, "element", raw.type) in (F32, F64)

    __add__ = __radd__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __truediv__ = __floordiv__ = _operator("udiv", "fdiv")
    __and__, __or__ = _operator("and_"), _operator("or_")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")

    def __rsub__(self, other: Operand) -> "Value":
        return self.like(other) - self

    def __rtruediv__(self, other: Operand) -> "Value":
        return self.like(other) / self

    def __lt__(self, other: Operand) -> "Value":
        compare = self.builder.fcmp_ordered if self.floating else self.builder.icmp_unsigned
        return self.new(compare("<", self.raw, self.like(other).raw))

    def __gt__(self, other: Operand) -> "Value":
        return self.like(other) < self

    def new(self, raw: ir.Value) -> "Value":
        return Value(self.builder, raw)

    def constant(self, type: ir.Type, number: Operand) -> "Value":
        if isinstance(type, ir.VectorType) and not isinstance(number, list):
            number = [number] * type.count
        return self.new(ir.Constant(type, number))

    def like(self, other: Operand) -> "Value":
        """Returns an operand as a value of this one's type."""
        return other if isinstance(other, Value) else self.constant(self.type, other)

    def where(self, condition: "Value", otherwise: Operand) -> "Value":
        return self.new(self.builder.select(condition.raw, self.raw, self.like(otherwise).raw))

    def minimum(self, other: Operand) -> "Value":
        return self.where(self < other, other)

    def view(self, type: ir.Type) -> "Value":
        """Reinterprets the same bits as another type."""
        return self.new(self.builder.bitcast(self.raw, self._by_lane(type)))

    def to(self, type: ir.Type) -> "Value":
        """Widens an integer, or converts between floats and signed integers."""
        to_float = getattr(type, "element", type) in (F32, F64)
        instruction = "fptosi" if self.floating else "sitofp" if to_float else "zext"
        return self.new(getattr(self.builder, instruction)(self.raw, self._by_lane(type)))

    def _by_lane(self, type: ir.Type) -> ir.Type:
        """If this value is a vector, turns a scalar type into a vector type with as many lanes."""
        by_lane = isinstance(self.type, ir.VectorType) and not isinstance(type, ir.VectorType)
        return ir.VectorType(type, self.type.count) if by_lane else type

    def shuffle(self, lanes: Iterable[int], other: "Value | None" = None) -> "Value":
        """Picks lanes. Those of `other` are numbered after this vector's."""
        picked = list(lanes)
        mask = ir.Constant(ir.VectorType(I32, len(picked)), picked)
        return self.new(self.builder.shuffle_vector(self.raw, (other or self).raw, mask))

    def splat(self, lanes: int = LANES) -> "Value":
        return vector([self]).shuffle([0] * lanes)

    def lane(self, index: int) -> "Value":
        return self.new(self.builder.extract_element(self.raw, I32(index)))

    def call(self, name: str, *others: Operand) -> "Value":
        """Calls an intrinsic whose first argument and result have this value's type."""
        arguments = [self.raw, *(self.like(other).raw for other in others)]
        signature = ir.FunctionType(self.type, [argument.type for argument in arguments])
        return self.new(self.builder.call(self._intrinsic(name, signature), arguments))

    def fma(self, factor: Operand, term: Operand) -> "Value":
        """Returns self · factor + term, as one fused operation if the processor has it."""
        return self.call(f"llvm.fmuladd.v{self.type.count}f32", factor, term)

    def sqrt(self) -> "Value":
        return self.call(f"llvm.sqrt.v{self.type.count}f32")

    def pointer(self, type: ir.Type) -> ir.Value:
        return self.builder.inttoptr(self.raw, type.as_pointer())

    def load(self, type: ir.Type) -> "Value":
        return self.new(self.builder.load(self.pointer(type), align=1))

    def store(self, value: "Value") -> None:
        self.builder.store(value.raw, self.pointer(value.type), align=1)

    def prefetch(self) -> None:
        """Asks for the cache line at this address, which need not be a valid one."""
        signature = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I32, I32, I32])
        self.builder.call(
            self._intrinsic("llvm.prefetch.p0", signature), [self.pointer(I8), I32(0), I32(3), I32(1)]
        )

    def _intrinsic(self, name: str, signature: ir.FunctionType) -> ir.Function:
        module = self.builder.module
        return module.globals.get(name) or ir.Function(module, signature, name)

    def reserve(self, type: ir.Type, count: int = 1) -> "Value":
        """Reserves room on the stack, and returns its address."""
        with self.builder.goto_entry_block():
            room = self.builder.alloca(type, count)
        return self.new(self.builder.ptrtoint(room, I64))


def vector(scalars: Sequence[Value]) -> Value:
    first = scalars[0]
    raw = ir.Constant(ir.VectorType(first.type, len(scalars)), ir.Undefined)
    for index, scalar in enumerate(scalars):
        raw = first.builder.insert_element(raw, scalar.raw, I32(index))
    return first.new(raw)


class Variable:
    """A value that changes from one pass of a loop to the next. LLVM keeps it in a register."""

    def __init__(self, initial: Value, once: bool = False) -> None:
        """With `once`, the initial value must be a constant, and is set when the function starts instead of here."""
        self.builder = initial.builder
        with self.builder.goto_entry_block():
            self.slot = self.builder.alloca(initial.type)
            if once:
                self.set(initial)
        if not once:
            self.set(initial)

    def get(self) -> Value:
        return Value(self.builder, self.builder.load(self.slot))

    def set(self, value: Value) -> None:
        self.builder.store(value.raw, self.slot)


@contextmanager
def loop(start: Operand, stop: Value, step: Operand = 1) -> Iterator[Value]:
    """Builds the loop `for index in range(start, stop, step)`."""
    builder = stop.builder
    counter = Variable(stop.like(start))
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    index = counter.get()
    builder.cbranch((index < stop).raw, body, after)
    builder.position_at_end(body)
    yield index
    counter.set(index + step)
    builder.branch(test)
    builder.position_at_end(after)


def if_given(address: Value) -> Any:
    """Opens a `with` block whose code runs unless the address is null."""
    return address.builder.if_then((address > 0).raw)
