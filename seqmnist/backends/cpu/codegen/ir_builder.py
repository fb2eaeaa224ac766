"""Python operators and control flow that emit LLVM IR into the current function.

    for index in loop(count):        # emits a loop
        with when(index < 3):        # emits a branch
            table[index] = index

A plain Python `for` or `if` runs during emission, so it unrolls or omits code.

Every emitted function takes one pointer, to an *argument buffer* of 64-bit words. A NamedTuple
with fields of type `IntField` and `PointerField` describes its layout.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Annotated, Any, NamedTuple, Self

from llvmlite import ir

from seqmnist.backends.cpu.target import Target

I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
POINTER = ir.PointerType()
VOID = ir.VoidType()

_builder: ContextVar[Any] = ContextVar("builder")
_target: ContextVar[Target] = ContextVar("target")
get_builder = _builder.get
get_target = _target.get


def emit_module(name: str, emit: Callable[..., None], options: tuple, target: Target) -> str:
    """Return the IR of a function `name` whose body is emitted by `emit(arguments, *options)`."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(VOID, [POINTER]), name)
    with _builder.set(ir.IRBuilder(function.append_basic_block())), _target.set(target):
        emit(Address(function.args[0]), *options)
        get_builder().ret_void()
    return str(module)


def widen_vectors(register_count: int) -> contextlib.AbstractContextManager[object]:
    """Within the context, each vector spans `register_count` registers."""
    return _target.set(dataclasses.replace(get_target(), registers_per_vector=register_count))


def call_intrinsic(name: str, result_type: Any, *arguments: Any) -> Any:
    module = get_builder().module
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    function = module.globals.get(name) or ir.Function(module, function_type, name)
    return get_builder().call(function, arguments)


class Register:
    """An SSA value, which is known only at run time."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def where(self, condition: Bool, otherwise: Any) -> Self:
        """Select this value where `condition` is true, and `otherwise` elsewhere."""
        other = otherwise.value if isinstance(otherwise, Register) else self.value.type(otherwise)
        return type(self)(get_builder().select(condition.value, self.value, other))


class Bool(Register):
    """A Boolean, or a vector of them."""

    def __and__(self, other: Bool) -> Bool:
        return Bool(get_builder().and_(self.value, other.value))

    def __or__(self, other: Bool) -> Bool:
        return Bool(get_builder().or_(self.value, other.value))

    def __invert__(self) -> Bool:
        return Bool(get_builder().not_(self.value))

    def __bool__(self) -> bool:
        raise TypeError("a Bool is known only at run time; use `when`")


def _make_arithmetic(instruction: str, reflected: bool = False) -> Callable[[Int, IntLike], Int]:
    def emit_operation(self: Int, other: IntLike) -> Int:
        left, right = (as_int(other), self) if reflected else (self, as_int(other))
        return Int(getattr(get_builder(), instruction)(left.value, right.value))

    return emit_operation


def _make_comparison(symbol: str) -> Callable[[Int, IntLike], Bool]:
    def emit_comparison(self: Int, other: IntLike) -> Bool:
        return Bool(get_builder().icmp_signed(symbol, self.value, as_int(other).value))

    return emit_comparison


class Int(Register):
    """A 64-bit integer. `//` and `%` require non-negative operands."""

    __add__ = __radd__ = _make_arithmetic("add")
    __mul__ = __rmul__ = _make_arithmetic("mul")
    __sub__ = _make_arithmetic("sub")
    __rsub__ = _make_arithmetic("sub", reflected=True)
    __floordiv__ = _make_arithmetic("udiv")
    __mod__ = _make_arithmetic("urem")
    __lt__ = _make_comparison("<")
    __gt__ = _make_comparison(">")
    equals = _make_comparison("==")

    def minimum(self, other: IntLike) -> Int:
        return self.where(self < other, as_int(other))

    def maximum(self, other: IntLike) -> Int:
        return self.where(self > other, as_int(other))

    def ceil_divide(self, divisor: IntLike) -> Int:
        return (self + divisor - 1) // divisor

    def as_address(self) -> Address:
        return Address(get_builder().inttoptr(self.value, POINTER))


IntLike = Int | int


def as_int(number: IntLike) -> Int:
    return number if isinstance(number, Int) else Int(I64(number))


class Address(Register):
    """A pointer. `+` adds bytes, and indexing accesses 64-bit words."""

    def __add__(self, offset: IntLike) -> Address:
        return Address(get_builder().gep(self.value, [as_int(offset).value], source_etype=I8))

    def __getitem__(self, index: IntLike) -> Int:
        return Int(get_builder().load((self + 8 * index).value, typ=I64))

    def __setitem__(self, index: IntLike, word: IntLike | Address) -> None:
        number = word.as_int() if isinstance(word, Address) else as_int(word)
        get_builder().store(number.value, (self + 8 * index).value)

    def as_int(self) -> Int:
        return Int(get_builder().ptrtoint(self.value, I64))

    def prefetch(self, for_write: bool = False) -> None:
        """Prefetch this cache line. Any address is safe."""
        intent, locality = (1, 3) if for_write else (0, 2)
        call_intrinsic("llvm.prefetch.p0", VOID, self.value, I32(intent), I32(locality), I32(1))

    def call(self, *arguments: Any, result_type: Any = VOID) -> Any:
        function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
        function = get_builder().inttoptr(self.as_int().value, function_type.as_pointer())
        return get_builder().call(function, arguments)


# The field types of an argument buffer: `int` in Python, and `Int` or `Address` during emission.
IntField = Any
PointerField = Annotated[Any, "pointer"]


def load_arguments[Fields: NamedTuple](layout: type[Fields], buffer: Address) -> Fields:
    """Load the argument `buffer` into the fields of the NamedTuple class `layout`."""
    return layout._make(
        buffer[index].as_address() if annotation == PointerField else buffer[index]
        for index, annotation in enumerate(layout.__annotations__.values())
    )


def allocate_on_stack(element_type: Any, count: int = 1) -> Address:
    builder = get_builder()
    with builder.goto_entry_block():
        builder.position_at_start(builder.block)
        allocation = builder.alloca(element_type, count)
    allocation.type = POINTER
    return Address(allocation)


def store_arguments(fields: Sequence[Any]) -> Address:
    """Return an argument buffer on the stack that holds `fields`."""
    buffer = allocate_on_stack(I64, len(fields))
    for index, field in enumerate(fields):
        buffer[index] = field
    return buffer


def call_job(fields: Sequence[Any]) -> None:
    """Call the function in the first of `fields`, with all of them as its argument buffer."""
    fields[0].call(store_arguments(fields).value)


class Variable[Held: Register]:
    """A mutable value, for loops and branches."""

    def __init__(self, initial: Held) -> None:
        self._class = type(initial)
        self._llvm_type = initial.value.type
        self.address = allocate_on_stack(self._llvm_type)
        self.set(initial)

    def get(self) -> Held:
        return self._class(get_builder().load(self.address.value, typ=self._llvm_type))

    def set(self, value: Held) -> None:
        get_builder().store(value.value, self.address.value)


def when(condition: Bool) -> contextlib.AbstractContextManager[Any]:
    """Emit an `if` around the block."""
    return get_builder().if_then(condition.value)


@contextlib.contextmanager
def while_loop(emit_condition: Callable[[], Bool]) -> Iterator[None]:
    """Emit a rotated `while` loop: the condition is emitted twice, for one jump per iteration."""
    builder = get_builder()
    body = builder.append_basic_block()
    end = builder.append_basic_block()
    builder.cbranch(emit_condition().value, body, end)
    builder.position_at_end(body)
    yield
    builder.cbranch(emit_condition().value, body, end)
    builder.position_at_end(end)


def loop(start: IntLike, stop: IntLike | None = None, step: int = 1) -> Iterator[Int]:
    """Emit a loop with the arguments of `range`. Yield its counter once, to emit the body."""
    start, stop = (0, start) if stop is None else (start, stop)
    counter = Variable(as_int(start))
    with while_loop(lambda: counter.get() < stop):
        yield counter.get()
        counter.set(counter.get() + step)


def switch(selector: Int, cases: range) -> Iterator[int]:
    """Emit a `switch`. Yield each of `cases`, to emit the code for `selector` having that value."""
    builder = get_builder()
    end = builder.append_basic_block()
    instruction = builder.switch(selector.value, end)
    for case in cases:
        builder.position_at_end(builder.append_basic_block())
        instruction.add_case(I64(case), builder.block)
        yield case
        builder.branch(end)
    builder.position_at_end(end)
