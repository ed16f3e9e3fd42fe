"""LLVM scalars and vectors that compute like Python numbers.

An operator emits one instruction. Scalars and Python constants spread over the lanes of the other operand. Integers
are signed, and floats follow IEEE 754 to the letter: nothing is fused or reordered unless the code says so.
"""

from collections.abc import Callable, Sequence
from typing import Any, Union

from llvmlite import ir

Type = Any  # an LLVM scalar type
BOOL, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()  # F16 is only ever converted

Number = Union["Value", int, float]


def integer(bits: int) -> Type:
    return ir.IntType(bits)


def width(element: Type) -> int:
    return 16 if element == F16 else 32 if element == F32 else 64 if element == F64 else int(element.width)


def typed(element: Type, lanes: int) -> Any:
    """A vector type, or with no lanes the scalar type."""
    return ir.VectorType(element, lanes) if lanes else element


def _operator(on_integers: str, on_floats: str = "", swap: bool = False) -> Callable[["Value", Number], "Value"]:
    def emit(self: "Value", other: Number) -> "Value":
        x, y = self.matched(other)[:: -1 if swap else 1]
        return self.new(getattr(self.builder, on_floats if self.is_float else on_integers)(x.ir, y.ir))

    return emit


def _comparison(symbol: str) -> Callable[["Value", Number], "Value"]:
    def emit(self: "Value", other: Number) -> "Value":
        x, y = self.matched(other)
        on_floats = self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered
        return self.new((on_floats if self.is_float else self.builder.icmp_signed)(symbol, x.ir, y.ir))

    return emit


class Value:
    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.ir = builder, value
        self.lanes: int = value.type.count if isinstance(value.type, ir.VectorType) else 0
        self.element: Type = value.type.element if self.lanes else value.type
        self.is_float: bool = self.element in (F16, F32, F64)

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swap=True)
    __truediv__ = _operator("", "fdiv")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")  # of sizes and indices, never negative
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__, lshr = _operator("shl"), _operator("ashr"), _operator("lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    eq, ne = _comparison("=="), _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("A Value is known only when the kernel runs; use Code.when or Value.where.")

    def __invert__(self) -> "Value":
        return self ^ -1

    def __neg__(self) -> "Value":
        return self.new(self.builder.fneg(self.ir)) if self.is_float else 0 - self

    def __abs__(self) -> "Value":
        return self.call("fabs") if self.is_float else self.max(-self)

    def __getitem__(self, lane: int) -> "Value":
        return self.new(self.builder.extract_element(self.ir, I32(lane)))

    def inserted(self, lane: int, scalar: "Value") -> "Value":
        return self.new(self.builder.insert_element(self.ir, scalar.ir, I32(lane)))

    def new(self, value: Any) -> "Value":
        return Value(self.builder, value)

    def like(self, number: Number) -> "Value":
        """A constant of this type. A Value passes through."""
        if isinstance(number, Value):
            return number
        return self.new(self.element(float(number) if self.is_float else number)).spread(self.lanes)

    def matched(self, other: Number) -> tuple["Value", "Value"]:
        other = self.like(other)
        return self.spread(other.lanes), other.spread(self.lanes)

    def spread(self, lanes: int) -> "Value":
        if self.lanes or not lanes:
            return self
        if isinstance(self.ir, ir.Constant):
            return self.new(typed(self.element, lanes)([self.ir] * lanes))
        return self.view(self.element, 1).shuffle([0] * lanes)

    def shuffle(self, order: Sequence[int], second: Union["Value", None] = None) -> "Value":
        mask = typed(I32, len(order))(list(order))
        return self.new(self.builder.shuffle_vector(self.ir, (self if second is None else second).ir, mask))

    def view(self, element: Type, lanes: int | None = None) -> "Value":
        """The same bits as another type."""
        if lanes is None:
            lanes = self.lanes * width(self.element) // width(element)
        return self.new(self.builder.bitcast(self.ir, typed(element, lanes)))

    def to(self, element: Type, *, unsigned: bool = False) -> "Value":
        """The same number as another type. Floats become integers by truncation."""
        if element == self.element:
            return self
        wider, unsigned = width(element) > width(self.element), unsigned or self.element == BOOL
        if self.is_float:
            how = ("fpext" if wider else "fptrunc") if element in (F16, F32, F64) else "fptosi"
        elif element in (F32, F64):
            how = "uitofp" if unsigned else "sitofp"
        else:
            how = ("zext" if unsigned else "sext") if wider else "trunc"
        return self.new(getattr(self.builder, how)(self.ir, typed(element, self.lanes)))

    @property
    def bits(self) -> "Value":
        return self.view(integer(width(self.element)))

    def as_pointer(self) -> "Value":
        return self.new(self.builder.inttoptr(self.ir, I8.as_pointer()))

    def where(self, condition: "Value", instead: Number) -> "Value":
        """This value, but `instead` where the condition holds."""
        x, y = self.spread(condition.lanes).matched(instead)
        return self.new(self.builder.select(condition.ir, y.ir, x.ir))

    def max(self, other: Number) -> "Value":
        return self.where(self < other, other) if self.is_float else self.call("smax", other)

    def min(self, other: Number) -> "Value":
        return self.where(self > other, other) if self.is_float else self.call("smin", other)

    def any(self) -> "Value":
        return self.view(integer(self.lanes), 0).ne(0)

    def reduce(self, how: str) -> "Value":
        return self.intrinsic(f"llvm.vector.reduce.{how}.{self.suffix}", self.element, [self])

    def call(self, name: str, *others: Number) -> "Value":
        """One of LLVM's elementwise intrinsics, such as fma or trunc."""
        first = self.spread(max((other.lanes for other in others if isinstance(other, Value)), default=0))
        arguments = [first, *(first.matched(other)[1] for other in others)]
        return self.intrinsic(f"llvm.{name}.{first.suffix}", first.ir.type, arguments)

    def intrinsic(self, name: str, result: Any, arguments: Sequence["Value"]) -> "Value":
        module, raw = self.builder.module, [argument.ir for argument in arguments]
        function = module.globals.get(name) or ir.Function(module, ir.FunctionType(result, [x.type for x in raw]), name)
        return self.new(self.builder.call(function, raw))

    @property
    def suffix(self) -> str:
        return f"{f'v{self.lanes}' if self.lanes else ''}{'f' if self.is_float else 'i'}{width(self.element)}"


def joined(parts: Sequence[Value]) -> Value:
    """One vector from a power of two of them, end to end."""
    while len(parts) > 1:
        parts = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]
