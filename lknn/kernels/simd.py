"""This module lets Numba kernels have vector code that reads as arithmetic, not as LLVM calls.

A function under `@vectorized` runs once, at compile time: its operations emit instructions. LLVM
lowers them to AVX-512, AVX2 or NEON.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from lknn.kernels.target import CPU_FEATURES

_FEATURES = set(CPU_FEATURES.split(","))
HAS_AVX512 = "+avx512f" in _FEATURES
HAS_VNNI = "+avx512vnni" in _FEATURES
HAS_AVX2 = "+avx2" in _FEATURES
_WIDENS_HALVES = bool({"+f16c", "+fp-armv8"} & _FEATURES)

# A tile holds DEPTH vectors of LANES 32-bit sums in registers: 16 of 32, or 8 of 16.
LANES = 32 if HAS_AVX512 else 16
DEPTH = 8 if HAS_AVX512 else 4

_LINE_BYTES = 64
I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()


def _bits(element: ir.Type) -> int:
    return {F16: 16, F32: 32, F64: 64}.get(element) or element.width


class Value:
    """A value is an LLVM scalar (`lanes` is 0) or vector, whose operators emit instructions.

    Python numbers and scalars on the right of an operator broadcast against a vector on the left.
    """

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value) -> None:
        self.builder, self.raw = builder, raw
        self.lanes: int = getattr(raw.type, "count", 0)
        self.element: ir.Type = raw.type.element if self.lanes else raw.type
        self.is_float = self.element in (F32, F64)

    def _wrap(self, raw: ir.Value) -> "Value":
        return Value(self.builder, raw)

    def _shaped(self, element: ir.Type) -> ir.Type:
        return ir.VectorType(element, self.lanes) if self.lanes else element

    def like(self, other: "Value | float") -> "Value":
        """Broadcast `other` to this value's lanes. A Python number also takes its element type."""
        if not isinstance(other, Value):
            other = self._wrap(self.element(other))
        return other.splat(self.lanes) if self.lanes and not other.lanes else other

    def _apply(self, on_floats: str, on_integers: str, other: "Value | float") -> "Value":
        emit = getattr(self.builder, on_floats if self.is_float else on_integers)
        return self._wrap(emit(self.raw, self.like(other).raw))

    def __add__(self, other: "Value | float") -> "Value":
        return self._apply("fadd", "add", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self._apply("fsub", "sub", other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self._apply("fmul", "mul", other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self._apply("fdiv", "sdiv", other)

    def __and__(self, other: "Value | int") -> "Value":
        return self._apply("", "and_", other)

    def __or__(self, other: "Value | int") -> "Value":
        return self._apply("", "or_", other)

    def __xor__(self, other: "Value | int") -> "Value":
        return self._apply("", "xor", other)

    def __lshift__(self, bits: int) -> "Value":
        return self._apply("", "shl", bits)

    def __rshift__(self, bits: int) -> "Value":
        return self._apply("", "ashr", bits)

    def __abs__(self) -> "Value":
        return self.call("llvm.fabs")

    def __neg__(self) -> "Value":
        return self._wrap(self.builder.fneg(self.raw))

    def compare(self, operator: str, other: "Value | float") -> "Value":
        emit = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self._wrap(emit(operator, self.raw, self.like(other).raw))

    def where(self, condition: "Value", otherwise: "Value | float") -> "Value":
        """Select this value in the lanes where `condition` holds, and `otherwise` in the rest."""
        return self._wrap(self.builder.select(condition.raw, self.raw, self.like(otherwise).raw))

    def maximum(self, other: "Value | float") -> "Value":
        return self.where(self.compare(">", other), other)

    def minimum(self, other: "Value | float") -> "Value":
        return self.where(self.compare("<", other), other)

    def times_plus(self, factor: "Value | float", addend: "Value | float") -> "Value":
        """Compute self * factor + addend, fused where the CPU can, so the last bit may vary."""
        return self.call("llvm.fmuladd", factor, addend)

    def call(self, name: str, *others: "Value | float") -> "Value":
        """Call an LLVM intrinsic whose arguments and result all have this value's type."""
        suffix = f"{'f' if self.is_float else 'i'}{_bits(self.element)}"
        name = f"{name}.v{self.lanes}{suffix}" if self.lanes else f"{name}.{suffix}"
        return instruction(name, self.raw.type, self, *map(self.like, others))

    def to(self, element: ir.Type) -> "Value":
        """Convert each lane. Floats are truncated to integers; only bytes are unsigned."""
        if element == self.element:
            return self
        if self.element == F16:
            return self._widened().to(element)
        wider = _bits(element) > _bits(self.element)
        if self.is_float:
            name = ("fpext" if wider else "fptrunc") if element in (F32, F64) else "fptosi"
        elif element in (F32, F64):
            name = "uitofp" if self.element == I8 else "sitofp"
        else:
            name = ("zext" if self.element == I1 else "sext") if wider else "trunc"
        return self._wrap(getattr(self.builder, name)(self.raw, self._shaped(element)))

    def _widened(self) -> "Value":
        """Convert finite float16 values to float32, which is all that kernels do with them."""
        if _WIDENS_HALVES:
            return self._wrap(self.builder.fpext(self.raw, self._shaped(F32)))
        # Left to itself, LLVM would call a library function that may not be there.
        return ((self.view(I16).to(I32) << 13) & ~(7 << 28)).view(F32) * 2.0**112

    def view(self, element: ir.Type) -> "Value":
        """Reinterpret the same bits as another element type."""
        lanes = max(self.lanes, 1) * _bits(self.element) // _bits(element)
        kind = ir.VectorType(element, lanes) if lanes > 1 else element
        return self._wrap(self.builder.bitcast(self.raw, kind))

    def mask(self) -> "Value":
        """Pack a vector of comparisons into the low bits of a 32-bit word."""
        word = self.view(ir.IntType(self.lanes))
        return word if self.lanes == 32 else self._wrap(self.builder.zext(word.raw, I32))

    def compress(self, mask: "Value") -> "Value":
        """Move the lanes whose bits are set in a word to the front."""
        chosen = mask.to(ir.IntType(self.lanes)).view(I1)
        name = f"llvm.experimental.vector.compress.v{self.lanes}i{_bits(self.element)}"
        return instruction(name, self.raw.type, self, chosen, self.like(0))

    def splat(self, lanes: int) -> "Value":
        """Repeat a scalar in every lane of a vector."""
        one = self.builder.insert_element(ir.VectorType(self.element, 1)(None), self.raw, I32(0))
        return self._wrap(one).pick([0] * lanes)

    def pick(self, lanes: Sequence[int], then: "Value | None" = None) -> "Value":
        """Shuffle out the given lanes. Those past this vector's end come from `then`."""
        order = ir.VectorType(I32, len(lanes))(list(lanes))
        return self._wrap(self.builder.shuffle_vector(self.raw, (then or self).raw, order))

    def halves(self) -> tuple["Value", "Value"]:
        half = self.lanes // 2
        return self.pick(range(half)), self.pick(range(half, self.lanes))

    def joined(self, other: "Value") -> "Value":
        return self.pick(range(2 * self.lanes), other)

    def fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Combine the lanes pairwise, in an order that is the same on every CPU."""
        if self.lanes == 1:
            return self._wrap(self.builder.extract_element(self.raw, I32(0)))
        return combine(*self.halves()).fold(combine)

    def total(self) -> "Value":
        return self.fold(Value.__add__)


def instruction(name: str, result: ir.Type, *arguments: Value) -> Value:
    """Call the LLVM intrinsic with this full name and result type."""
    builder = arguments[0].builder
    signature = ir.FunctionType(result, [argument.raw.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return Value(builder, builder.call(function, [argument.raw for argument in arguments]))


class Array:
    """This wraps a C-ordered array. Indexing gives a scalar, and `load` a vector from there on."""

    def __init__(self, builder: ir.IRBuilder, data: ir.Value, shape: ir.Value) -> None:
        self.builder, self.data = builder, data
        self.element: ir.Type = data.type.pointee
        self.shape = [
            Value(builder, builder.extract_value(shape, n)) for n in range(len(shape.type))
        ]

    def address(self, index: Any, kind: ir.Type) -> ir.Value:
        offset = Value(self.builder, I64(0))
        for size, at in zip(self.shape, index if type(index) is tuple else (index,), strict=True):
            offset = offset * size + offset.like(at).to(I64)
        return self.builder.bitcast(self.builder.gep(self.data, [offset.raw]), kind.as_pointer())

    def load(self, index: Any, lanes: int) -> Value:
        kind = ir.VectorType(self.element, lanes) if lanes else self.element
        return Value(self.builder, self.builder.load(self.address(index, kind), align=1))

    def prefetch(self, index: Any, count: int = 1) -> None:
        """Start loading `count` elements into the cache."""
        hints = [Value(self.builder, I32(hint)) for hint in (0, 3, 1)]  # to read, to keep, as data
        for offset in range(0, count * _bits(self.element) // 8, _LINE_BYTES):
            line = Value(self.builder, self.builder.gep(self.address(index, I8), [I64(offset)]))
            instruction("llvm.prefetch.p0", ir.VoidType(), line, *hints)

    def __getitem__(self, index: Any) -> Value:
        return self.load(index, 0)

    def __setitem__(self, index: Any, value: Value) -> None:
        self.builder.store(value.raw, self.address(index, value.raw.type), align=1)


class Variable:
    """A variable holds a value that changes inside a loop. LLVM keeps it in a register."""

    def __init__(self, start: Value) -> None:
        self._builder = start.builder
        with start.builder.goto_entry_block():  # Only there does a slot become a register.
            self._slot = start.builder.alloca(start.raw.type)
        self.value = start

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(new.raw, self._slot)


class Code:
    """This emits the constants and the control flow of a `@vectorized` function."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def constant(self, value: float, element: ir.Type, lanes: int = 0) -> Value:
        scalar = Value(self.builder, element(value))
        return scalar.splat(lanes) if lanes else scalar

    def vector(self, values: Sequence[float], element: ir.Type) -> Value:
        return Value(self.builder, ir.VectorType(element, len(values))(list(values)))

    @contextmanager
    def loop(self, start: Value | int, stop: Value, step: int = 1) -> Iterator[Value]:
        from numba.core import cgutils  # This runs only while Numba compiles.

        first = stop.like(start).raw
        with cgutils.for_range_slice(self.builder, first, stop.raw, I64(step)) as (index, _):
            yield Value(self.builder, index)

    def reload(self) -> None:
        """Stop LLVM hoisting later loads out of the loop, only to spill them as whole vectors."""
        self.builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def rarely(self, condition: Value) -> Any:
        """Open an `if` block that is marked as unlikely to run."""
        return self.builder.if_then(condition.raw, likely=False)


@dataclass(frozen=True)
class Vectorized:
    """This is a function that emits vector code, with the type of each number that it returns."""

    function: Callable[..., Any]
    returns: tuple[ir.Type, ...]


def vectorized(*returns: ir.Type) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(code, *arguments)` callable from kernels as `emit(*arguments)`."""
    return lambda emit: Vectorized(emit, returns)


@vectorized(I64)
def lowest_bit(code: Code, word: Value) -> Value:
    """Return the position of the lowest set bit. The word must not be zero."""
    bits = word.to(I64)
    return instruction("llvm.cttz.i64", I64, bits, code.constant(1, I1))


@vectorized()
def prefetch(code: Code, array: Array, row: Value) -> None:
    """Start loading the beginning of a row."""
    array.prefetch((row, *[0] * (len(array.shape) - 1)))


@vectorized()
def prefetch_at(code: Code, array: Array, row: Value, column: Value) -> None:
    array.prefetch((row, column))


@vectorized()
def prefetch_row(code: Code, array: Array, row: Value) -> None:
    """Start loading a row, or as much of one as the CPU can have on the way."""
    line = 8 * _LINE_BYTES // _bits(array.element)
    with code.loop(0, (array.shape[1] + line - 1).minimum(16 * line), line) as column:
        array.prefetch((row, column))
