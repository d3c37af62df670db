"""Write a TIR function statement by statement, with explicit vectors and flat indices."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from tvm import tirx
from tvm.ir import StringImm

from calib.backends.tvm.kernels.layer import Kernel
from calib.backends.tvm.sizes import Free, Size, expression, substituted

Expr = Any  # A TIR expression, or a Python number or a size that stands for one.
Buffer = Any  # A flat TIR buffer.

# TVM puts smaller buffers on the stack, where LLVM would treat unwritten values as undefined.
_STACK_LIMIT = 1024
_MOST_THREADS = 256
_SHARE_STRIDE = 32  # Threads' counters lie two cache lines apart, as lines are fetched in pairs.


def ceil_div(a: Expr, b: Expr) -> Expr:
    return (a + b - 1) // b


def as_expr(value: Expr) -> Expr:
    """A size as an int32, which unlike the size itself can be compared at run time."""
    return value.asobject() if isinstance(value, Free) else tirx.convert(value)


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def lanes_of(value: Expr) -> int:
    return int(value.ty.dtype.lanes)


def cast(dtype: str, value: Expr) -> Expr:
    """Convert every lane."""
    wanted = vector_type(dtype, lanes_of(value))
    return value if str(value.ty.dtype) == wanted else tirx.Cast(wanted, value)


def splat(value: Expr, lanes: int) -> Expr:
    return value if lanes == 1 else tirx.Broadcast(value, lanes)


def join(vectors: Sequence[Expr], lanes: int) -> Expr:
    """The first lanes of the vectors laid end to end."""
    return tirx.Shuffle(list(vectors), list(range(lanes)))


def pick(vectors: Sequence[Expr], lanes: Sequence[int]) -> Expr:
    """These lanes of the vectors laid end to end. A lane may be picked more than once."""
    missing = len(lanes) - sum(map(lanes_of, vectors))  # TVM needs as many lanes in as out.
    filler = [vectors[-1]] * -(-missing // lanes_of(vectors[-1]))
    return tirx.Shuffle([*vectors, *filler], list(lanes))


def zeros(dtype: str, lanes: int) -> Expr:
    return splat(tirx.const(0, dtype), lanes)


def times(value: Expr, factor: int) -> Expr:
    """Multiply without widening the lanes."""
    dtype = str(value.ty.dtype).partition("x")[0]
    return value * splat(tirx.const(factor, dtype), lanes_of(value))


def load(buffer: Buffer, start: Expr, lanes: int = 1) -> Expr:
    return tirx.BufferLoad(buffer, [_span(start, lanes)])


def _span(start: Expr, lanes: int) -> Expr:
    start = as_expr(start)
    return start if lanes == 1 else tirx.Ramp(start, tirx.const(1, start.ty.dtype), lanes)


class Program:
    """A kernel under construction. Its parameters stand in the order they were declared.

    A symbolic (`Free`) size can stand wherever a number can. Variables that cannot be read from a
    tensor's shape become the first parameters.
    """

    def __init__(self) -> None:
        self._parameters: list[Buffer] = []
        self._constants: list[np.ndarray] = []
        self._statements: list[Any] = []
        self._declarations = self._statements  # The block in which variables are declared.

    def parameter(self, name: str, shape: Sequence[Size], dtype: str) -> Buffer:
        """Declare a tensor that the caller passes, and return a flat view of it."""
        tensor = tirx.decl_buffer(list(map(expression, shape)), dtype, name)
        flat = tirx.decl_buffer([as_expr(math.prod(shape))], dtype, f"{name}_flat")
        self._parameters.append(tensor)
        self._statements.append(tirx.DeclBuffer(flat, data=tirx.buffer_data(tensor)))
        return flat

    def constant(self, name: str, values: np.ndarray) -> Buffer:
        """Declare a parameter whose values are known, without making them part of the code."""
        self._constants.append(np.ascontiguousarray(values).ravel())
        return self.parameter(name, [values.size], values.dtype.name)

    def scratch(self, name: str, size: Expr, dtype: str) -> Buffer:
        """Working memory from TVM's pool. What has not been written holds arbitrary values."""
        buffer = tirx.decl_buffer([tirx.max(as_expr(size), _STACK_LIMIT)], dtype, name)
        self._statements.append(tirx.AllocBuffer(buffer))
        return buffer

    def variable(self, name: str, initial: Expr) -> Buffer:
        """One value that can change, at index 0. LLVM keeps it in a register."""
        # Declared outside the loop over tasks, all variables are alive at once. Otherwise TVM's
        # StorageRewrite pass gives vectors of different lengths one place, and then fails on it.
        variable = tirx.decl_buffer([1], initial.ty.dtype, name)
        self._declarations.append(tirx.AllocBuffer(variable))
        self.assign(variable, initial)
        return variable

    def assign(self, variable: Buffer, value: Expr) -> None:
        self._statements.append(tirx.BufferStore(variable, value, [0]))

    def store(self, buffer: Buffer, start: Expr, value: Expr) -> None:
        self._statements.append(tirx.BufferStore(buffer, value, [_span(start, lanes_of(value))]))

    def let(self, value: Expr) -> Expr:
        """Compute a value here, once."""
        value = as_expr(value)
        if isinstance(value, tirx.Select) and lanes_of(value) == 1:
            # TVM would reason about both cases in every index, which can take seconds.
            return self._opaque("choice", value)
        name = tirx.Var("v", value.ty)
        self._statements.append(tirx.Bind(name, value))
        return name

    def prefetch(self, buffer: Buffer, index: Expr) -> None:
        """Prefetch a cache line. The index may lie outside the buffer."""
        read, second_level, data = 0, 2, 1
        address = tirx.address_of(load(buffer, index))
        call = tirx.call_llvm_intrin("void", "llvm.prefetch", address, read, second_level, data)
        self._statements.append(tirx.Evaluate(call))

    @contextmanager
    def loop(self, name: str, extent: Expr, kind: Any = tirx.ForKind.SERIAL) -> Iterator[Expr]:
        extent = as_expr(extent)
        index = tirx.Var(name, extent.ty)
        with self._block() as body:
            yield index
        self._statements.append(
            tirx.For(index, tirx.const(0, index.ty.dtype), extent, kind, _sequence(body))
        )

    @contextmanager
    def threads(self, tasks: Expr) -> Iterator[AbstractContextManager[Expr]]:
        """Every thread runs this block, with its own scratch memory and variables.

        It is given a loop over its share of the tasks. It must do no harm to run a task twice.
        """
        if isinstance(tasks, int) and tasks == 1:
            # TVM would drop a loop of one turn, and then merge variables of different lengths.
            yield self.loop("task", self._opaque("tasks", as_expr(1)))
            return
        tasks = as_expr(tasks) if isinstance(tasks, int) else self._opaque("tasks", as_expr(tasks))
        threads = self.let(
            tirx.min(self.let(tirx.call_packed("runtime.NumThreads")), _MOST_THREADS)
        )
        # Each thread's first task that is not begun, and the end of those that are not stolen.
        shares = tirx.decl_buffer([_MOST_THREADS * _SHARE_STRIDE], "int32", "shares")
        self._statements.append(tirx.AllocBuffer(shares, annotations={"tirx.volatile": True}))
        with self.loop("thread", threads) as thread:
            for end in (0, 1):  # The first thread starts first, so shares are rounded up.
                before = cast("int64", thread + end) * tasks + threads - 1
                bound = cast("int32", tirx.truncdiv(before, threads))
                self.store(shares, thread * _SHARE_STRIDE + end, bound)
        # One turn of a parallel loop for each thread. TVM's StorageRewrite pass moves memory that
        # is allocated in any other kind of parallel region out of it, where all threads share it.
        with self.loop("thread", threads, tirx.ForKind.PARALLEL) as thread:
            outer, self._declarations = self._declarations, self._statements
            previous = self.let(tirx.Select(thread > 0, thread, threads) - 1)
            yield self._share(tasks, shares, thread, previous)
            self._declarations = outer

    @contextmanager
    def _share(self, tasks: Expr, shares: Buffer, own: Expr, previous: Expr) -> Iterator[Expr]:
        """Take tasks from the start of one's own share, then from the end of the previous one.

        Cores are seldom equally fast. There is no lock: at worst, two threads run the same task.
        """
        stage = self.variable("stage", tirx.const(0, "int32"))  # Own tasks, stealing, or done.
        with self._block() as body:
            steals = self.let(load(stage, 0))
            at = self.let(tirx.Select(steals == 0, own, previous)) * _SHARE_STRIDE
            first, end = (self.let(load(shares, at + i)) for i in (0, 1))
            with self.when(first < end):
                task = self.let(tirx.Select(steals == 0, first, end - 1))
                self.store(shares, at + steals, task + 1 - steals)
                # The bounds change nothing, but TVM needs them to divide the index.
                yield self.let(tirx.max(tirx.min(task, tasks - 1), 0))
            with self.otherwise():
                self.assign(stage, steals + 1)
        self._statements.append(tirx.While(load(stage, 0) < 2, _sequence(body)))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self._block() as body:
            yield
        self._statements.append(tirx.IfThenElse(condition, _sequence(body), None))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The `else` branch. It must directly follow a `when` block."""
        branch = self._statements.pop()
        with self._block() as body:
            yield
        self._statements.append(
            tirx.IfThenElse(branch.condition, branch.then_case, _sequence(body))
        )

    def require(self, condition: Expr, message: str) -> None:
        """Make the call raise a `ValueError` unless the condition holds."""
        kind, text = StringImm("ValueError"), StringImm(message)
        # The Python class names its first two parameters in the other order, but passes them on.
        self._statements.append(tirx.AssertStmt(condition, kind, [text]))

    def finish(self, result: Expr = None) -> Kernel:
        """The finished function. One that is not a kernel may return a number, `result`."""
        ending = [] if result is None else [tirx.Return(result)]
        body = _sequence([*self._statements, *ending])
        shapes = [tirx.Evaluate(size) for each in self._parameters for size in each.shape]
        used = tirx.analysis.undefined_vars(tirx.SeqStmt([*shapes, body]), self._parameters)
        sizes = [x for x in used if not any(x.same_as(each.value) for each in shapes)]
        function = tirx.PrimFunc([*sizes, *self._parameters], body, getattr(result, "ty", None))
        if used:  # No two functions may share a variable.
            function = substituted(function, {x: tirx.Var(x.name, x.ty) for x in used})
        attributes = {"tirx.noalias": True, "tirx.is_scheduled": True}
        return Kernel(function.with_attr(attributes), self._constants, tuple(sizes))

    def _opaque(self, name: str, value: Expr) -> Expr:
        """The value, without its formula, which TVM would simplify anew in every index."""
        return self.let(load(self.variable(name, value), 0))

    @contextmanager
    def _block(self) -> Iterator[list[Any]]:
        outer, self._statements = self._statements, []
        yield self._statements
        self._statements = outer


def _sequence(statements: list[Any]) -> Any:
    return statements[0] if len(statements) == 1 else tirx.SeqStmt(statements)
