"""Writing a kernel's loops and vectors directly as TIR."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tvm import tir

Expr = Any  # A TIR expression, or a Python number.
Buffer = Any  # A `tir.Buffer`.

_MOST_THREADS = 64


class Program(tir.ir_builder.IRBuilder):
    """The body of a kernel, to which each method appends."""

    def loop(self, count: Expr, name: str) -> Any:
        return self.for_range(0, count, name=name, dtype="int32")

    @contextmanager
    def threads(self, tasks: int) -> Iterator[Any]:
        """Run the block on every thread. It gives a loop over the tasks that the thread takes."""
        taken, starts = self.scratch("uint8", tasks), min(tasks, _MOST_THREADS)
        with self.loop(tasks, "task") as task:
            self.store(taken, task, zeros("uint8", 1))
        # TVM gives each thread a run of the starts. After its first, no task is left as a rule.
        with self.for_range(0, starts, name="start", kind="parallel") as start:
            first = start * tasks // starts
            with self.if_scope(load(taken, first) == 0):
                yield self._share(first, tasks, taken)

    @contextmanager
    def _share(self, first: Expr, tasks: int, taken: Buffer) -> Iterator[Expr]:
        """Go forwards up to another thread's tasks, then help the thread before from behind.

        Two threads may take the same task at once. That is harmless, as they write the same values.
        """
        ahead, direction = self.variable(first), self.variable(tir.const(1))
        with self.while_loop(load(taken, current(ahead)) == 0):
            task = self.named(current(ahead))
            self.store(taken, task, tir.const(1, "uint8"))
            yield task
            self.store(ahead, 0, (task + current(direction)) % tasks)
            with self.if_scope(tir.all(current(direction) > 0, load(taken, current(ahead)) != 0)):
                self.store(ahead, 0, (first - 1) % tasks)
                self.store(direction, 0, tir.const(-1))

    def scratch(self, dtype: str, size: int) -> Buffer:
        """Memory that lasts until the end of the block. Inside `threads`, each has its own."""
        return self.allocate(dtype, (size,), name="scratch", scope="global").asobject()

    def variable(self, value: Expr) -> Buffer:
        """Memory that LLVM will keep in a register. `current` reads it."""
        buffer = self.scratch(_element_type(value), lanes_of(value))
        self.store(buffer, 0, value)
        return buffer

    def named(self, value: Expr) -> Expr:
        """The value, computed here and only once."""
        if not isinstance(value, tir.BufferLoad):
            # TVM copies any other value to where it is used, and cancels `(x + y) - y` in floats.
            value = current(self.variable(value))
        return self.let("value", value)

    def store(self, buffer: Buffer, start: Expr, value: Expr) -> None:
        self.emit(tir.BufferStore(buffer, value, _indices(buffer, start, lanes_of(value))))

    def prefetch(self, buffer: Buffer, start: Expr) -> None:
        """Ask for a line in the second-level cache. It may lie past the end of the buffer."""
        address = tir.call_intrin("handle", "tir.address_of", load(buffer, start))
        self.emit(tir.call_intrin("int32", "tir.prefetch", address, 0, 2, 1))

    @contextmanager
    def on_change(self, latest: Buffer, value: Expr) -> Iterator[None]:
        """Run the block unless this thread last ran it for the same value."""
        with self.if_scope(current(latest) != value):
            self.store(latest, 0, value)
            yield


def load(buffer: Buffer, start: Expr, lanes: int = 1) -> Expr:
    """Neighbouring values of a buffer, which is read as if it were flat."""
    return tir.BufferLoad(buffer, _indices(buffer, start, lanes))


def current(variable: Buffer) -> Expr:
    return load(variable, 0, int(variable.shape[0]))


def _indices(buffer: Buffer, start: Expr, lanes: int) -> list[Expr]:
    return [*[0] * (len(buffer.shape) - 1), tir.Ramp(start, 1, lanes) if lanes > 1 else start]


def lanes_of(value: Expr) -> int:
    return int(str(value.dtype).partition("x")[2] or 1)


def _element_type(value: Expr) -> str:
    return str(value.dtype).partition("x")[0]


def vector_type(dtype: str, lanes: int) -> str:
    return f"{dtype}x{lanes}" if lanes > 1 else dtype


def splat(value: Expr, lanes: int) -> Expr:
    return tir.Broadcast(value, lanes) if lanes > 1 else value


def zeros(dtype: str, lanes: int) -> Expr:
    return splat(tir.const(0, dtype), lanes)


def like(vector: Expr, number: float) -> Expr:
    """The number, with the type and the lanes of the vector."""
    return splat(tir.const(number, _element_type(vector)), lanes_of(vector))


def times(vector: Expr, number: int) -> Expr:
    """Multiply without widening, which a plain Python number would do."""
    return vector * like(vector, number)


def cast(dtype: str, value: Expr) -> Expr:
    wanted = vector_type(dtype, lanes_of(value))
    return value if value.dtype == wanted else tir.Cast(wanted, value)


def reinterpret(dtype: str, value: Expr) -> Expr:
    """The same bits, as a `dtype` that gives the lanes too."""
    return tir.call_intrin(dtype, "tir.reinterpret", value)


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def block_start(block: Expr, step: int, size: int) -> Expr:
    """Where a block begins. The last overlaps the one before, so that none is short."""
    return tir.min(block * step, max(size - step, 0)) if size % step else block * step
