"""The body of a kernel: its arguments, memory, loops and branches."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from bittrue.kernels.llvm.target import Target
from bittrue.kernels.llvm.values import BOOL, F32, F64, I8, I32, I64, Type, Value, typed, width

Index = Value | int
ENTRY = "kernel"
HEADER = 3  # words before the arguments
_SIGNATURE = ir.FunctionType(ir.VoidType(), [I64.as_pointer()])
_DEFAULT_MXCSR, _INEXACT = 0x1F80, 0x20
_TOWARD_ZERO_MXCSR, _TOWARD_ZERO_FPCR = _DEFAULT_MXCSR | 3 << 13, 3 << 22


class Memory:
    """An address, indexed in elements."""

    def __init__(self, pointer: Value, element: Type) -> None:
        self.pointer, self.element, self.builder = pointer, element, pointer.builder

    def __add__(self, index: Index) -> "Memory":
        offset = index.ir if isinstance(index, Value) else I64(index)
        return Memory(self.pointer.new(self.builder.gep(self.typed_pointer(0), [offset])), self.element)

    def __getitem__(self, index: Index) -> Value:
        return self.load(index, 0)

    def __setitem__(self, index: Index, value: Value) -> None:
        """Store a scalar, or a vector that starts there."""
        self.builder.store(value.ir, (self + index).typed_pointer(value.lanes), align=1)

    def load(self, index: Index, lanes: int) -> Value:
        return self.pointer.new(self.builder.load((self + index).typed_pointer(lanes), align=1))

    def count(self) -> Value:
        """The integer here, to which 1 is added before any other thread can read it."""
        return self.pointer.new(self.builder.atomic_rmw("add", self.typed_pointer(0), self.element(1), "monotonic"))

    @property
    def address(self) -> Value:
        return self.pointer.new(self.builder.ptrtoint(self.pointer.ir, I64))

    def view(self, element: Type) -> "Memory":
        return Memory(self.pointer, element)

    def typed_pointer(self, lanes: int) -> Any:
        return self.builder.bitcast(self.pointer.ir, typed(self.element, lanes).as_pointer())


class Variable:
    """A value that loops and branches may change. LLVM keeps it in registers."""

    def __init__(self, slot: Any, initial: Value) -> None:
        self.slot, self.initial = slot, initial
        self.value = initial

    @property
    def value(self) -> Value:
        return self.initial.new(self.initial.builder.load(self.slot))

    @value.setter
    def value(self, new: Value) -> None:
        self.initial.builder.store(new.ir, self.slot)


class Code:
    """Builds `void kernel(int64 *words)`. The words are a task counter, the number of tasks, a thread counter, and
    then the arguments. Every thread runs the whole kernel, and takes tasks from the counter until none is left.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.module = ir.Module()
        self.module.triple = target.triple
        function = ir.Function(self.module, _SIGNATURE, ENTRY)
        function.attributes.add("nounwind")
        self._prologue = ir.IRBuilder(function.append_basic_block())
        self._body = function.append_basic_block()
        self.builder = ir.IRBuilder(self._body)
        self._words = function.args[0]
        self.arguments: list[str] = []
        self._saved_mode = self._swap_float_mode(None)

    def finish(self) -> str:
        self._swap_float_mode(self._saved_mode)
        self.builder.ret_void()
        self._prologue.branch(self._body)
        return str(self.module)

    def _swap_float_mode(self, mode: Value | None) -> Value:
        """Set the thread's mode, by default to IEEE 754's, so that flush-to-zero in the caller changes no bit."""
        zero, void = self.constant(0), ir.VoidType()
        if self.target.x86:
            word = self.array(I32, 1)
            zero.intrinsic("llvm.x86.sse.stmxcsr", void, [word.pointer])
            before = word[0]
            word[0] = self.constant(_DEFAULT_MXCSR, I32) if mode is None else mode
            zero.intrinsic("llvm.x86.sse.ldmxcsr", void, [word.pointer])
            return before
        if self.target.arm:
            before = zero.intrinsic("llvm.aarch64.get.fpcr", I64, [])
            zero.intrinsic("llvm.aarch64.set.fpcr", void, [zero if mode is None else mode])
            return before
        return zero

    @contextmanager
    def toward_zero(self) -> Iterator[None]:
        """Floats round that way within, on x86 and Arm.

        LLVM moves arithmetic freely, but not loads and stores. So what is meant to happen within must start from a load
        and end in a store, both within. The same holds for `exactness`.
        """
        x86 = self.target.x86
        self._swap_float_mode(self.constant(_TOWARD_ZERO_MXCSR, I32) if x86 else self.constant(_TOWARD_ZERO_FPCR))
        yield
        self._swap_float_mode(None)

    @contextmanager
    def exactness(self) -> Iterator[Variable]:
        """Gives a variable that says afterwards whether x86 found nothing to round within. Elsewhere it is false."""
        exact = self.variable(self.constant(0, BOOL))
        self._swap_float_mode(None)
        yield exact
        if self.target.x86:
            exact.value = (self._swap_float_mode(None) & _INEXACT).eq(0)

    def constant(self, number: float, element: Type = I64, lanes: int = 0) -> Value:
        return Value(self.builder, element(0)).like(number).spread(lanes)

    def vector(self, numbers: list[int], element: Type) -> Value:
        return Value(self.builder, typed(element, len(numbers))(numbers))

    def integer(self, name: str) -> Value:
        """The argument of this name."""
        if name not in self.arguments:
            self.arguments.append(name)
        word = self._prologue.gep(self._words, [I64(HEADER + self.arguments.index(name))])
        return Value(self.builder, self._prologue.load(word))

    def real(self, name: str) -> Value:
        """The float32 argument of this name."""
        return self.integer(name).view(F64).to(F32)

    def memory(self, name: str, element: Type = I8) -> Memory:
        """The array argument of this name."""
        return Memory(Value(self.builder, self._prologue.inttoptr(self.integer(name).ir, I8.as_pointer())), element)

    def array(self, element: Type, count: int) -> Memory:
        """Room on the stack."""
        slot = self._prologue.alloca(I8, count * width(element) // 8)
        slot.align = 64
        return Memory(Value(self.builder, slot), element)

    def variable(self, initial: Value) -> Variable:
        return Variable(self._prologue.alloca(initial.ir.type), initial)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.ir):
            yield

    @contextmanager
    def either(self, condition: Value) -> Iterator[tuple[Any, Any]]:
        """Gives two blocks to enter in turn: for when the condition holds, and for when it does not."""
        with self.builder.if_else(condition.ir) as blocks:
            yield blocks

    @contextmanager
    def _repeat(self) -> Iterator[Any]:
        """Loop for ever. Gives a function that goes on only while a condition holds."""
        head, body, end = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(head)
        self.builder.position_at_end(head)

        def only_while(condition: Value) -> None:
            self.builder.cbranch(condition.ir, body, end)
            self.builder.position_at_end(body)

        yield only_while
        self.builder.branch(head)
        self.builder.position_at_end(end)

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        counter = self.variable(self.constant(0).like(start))
        with self._repeat() as only_while:
            index = counter.value
            only_while(index < stop)
            yield index
            counter.value = index + step

    @contextmanager
    def tasks(self) -> Iterator[Value]:
        words = Memory(Value(self.builder, self._words), I64)
        count = words[1]
        with self._repeat() as only_while:
            task = words.count()
            only_while(task < count)
            yield task

    def give_up(self, condition: Value) -> None:
        """Set the argument `status`, which tells the caller to throw the result away and take a general path."""
        with self.when(condition):
            self.memory("status", I64)[0] = self.constant(1)

    def arrival(self) -> Value:
        """How many threads came here before this one."""
        return (Memory(Value(self.builder, self._words), I64) + 2).count()

    def call_on_threads(self, parallel: Value, kernel: Value, words: Memory, threads: Value) -> None:
        """As `call`, through the `GOMP_parallel` at that address."""
        arguments = [kernel.ir, words.address.ir, threads.to(I32).ir, I32(0)]
        signature = ir.FunctionType(ir.VoidType(), [each.type for each in arguments])
        self.builder.call(self.builder.inttoptr(parallel.ir, signature.as_pointer()), arguments)

    def call(self, kernel: Value, words: Memory) -> None:
        """Run the kernel at this address."""
        self.builder.call(self.builder.inttoptr(kernel.ir, _SIGNATURE.as_pointer()), [words.typed_pointer(0)])

    def prefetch(self, place: Memory, far: bool = False) -> None:
        """A hint, so the address need not be valid. What is `far` ahead goes only to the second-level cache."""
        how = [self.constant(setting, I32) for setting in (0, 2 if far else 3, 1)]  # to read, keep, as data
        place.pointer.intrinsic(
            "llvm.prefetch.p0", ir.VoidType(), [place.pointer.new(place.view(I8).typed_pointer(0)), *how]
        )

    def load_some(self, source: Memory, count: Value, lanes: int) -> Value:
        """A vector of the first `count` elements, then zeros. Reads nothing beyond them."""
        result = self.variable(self.constant(0, source.element, lanes))
        with self.either(count >= lanes) as (whole, part):
            with whole:
                result.value = source.load(0, lanes)
            with part:
                result.value = self._load_part(source, count, result.value)
        return result.value

    def _load_part(self, source: Memory, count: Value, zeros: Value) -> Value:
        if self.target.lanes == 16 and 4 <= zeros.lanes <= 64:  # AVX-512 can mask elements of any size
            inside = self.vector(list(range(zeros.lanes)), I8) < count.max(0).to(I8)
            how = [source.pointer.new(source.typed_pointer(zeros.lanes)), self.constant(1, I32), inside, zeros]
            return zeros.intrinsic(f"llvm.masked.load.{zeros.suffix}.p0", zeros.ir.type, how)
        spare = self.array(source.element, zeros.lanes)
        spare[0] = zeros
        with self.loop(0, count) as i:
            spare[i] = source[i]
        return spare.load(0, zeros.lanes)

    def store_some(self, destination: Memory, count: Value, vector: Value) -> None:
        """Store the first `count` lanes."""
        with self.either(count >= vector.lanes) as (whole, part):
            with whole:
                destination[0] = vector
            with part:
                spare = self.array(vector.element, vector.lanes)
                spare[0] = vector
                with self.loop(0, count) as i:
                    destination[i] = spare[i]
