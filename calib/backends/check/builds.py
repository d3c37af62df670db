"""Opening and saving a program, so that a build that computes something else is never handed on."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from calib.backends.axes import FreeAxes
from calib.backends.check.trial import Trial, find_fault
from calib.backends.per_shape import Machine, PerShapeRunner, ShapeError
from calib.errors import BackendError, BackendUnavailableError, ModelError
from calib.interface.base import Backend, Program, Runner


def open_checked(backend: Backend, program: Program, threads: int | None) -> Runner:
    if backend.interpreter():  # The child process that builds it does the check.
        return backend.open(program, threads)
    with ExitStack() as unless_right:
        mark = backend.check_mark(program) if program.probe is not None else None
        with _checking_once(backend, program, mark) as check:
            runner = unless_right.enter_context(backend.open(program, threads))
            check(runner)
        unless_right.pop_all()
    if isinstance(runner, PerShapeRunner):
        runner.checking = partial(_checking_once, backend)
    return runner


def save_checked(backend: Backend, program: Program, path: Path) -> None:
    """Save the program and, if this machine can run the file, check that very file."""
    try:
        backend.require()
    except BackendUnavailableError:
        backend.save(program, path)
        return
    with _checking(backend, program) as check:
        backend.save(program, path)
        if program.probe is not None:
            with suppress(BackendUnavailableError), backend.open_saved(program, path) as runner:
                check(runner)
                if backend.saves_free_axes:
                    _check_another_shape(backend, program, runner)


def _check_another_shape(backend: Backend, program: Program, build: Machine) -> None:
    """Check the build on the first non-opt shape that both it and the graph accept."""
    for shapes in FreeAxes.of(program).other_shapes():
        with suppress(ModelError, ShapeError):
            other = program.at(shapes)
            if fault := find_fault(other, Trial(other), build):
                raise BackendError(
                    f"what {backend.name} built differs from the graph that it was given, for the "
                    f"input shapes {list(map(list, shapes))}: {fault}. Use another backend, or "
                    "export the model with fixed shapes"
                )
            return


@contextmanager
def _checking_once(
    backend: Backend, program: Program, mark: Path | None
) -> Iterator[Callable[[Machine], None]]:
    """As `_checking`, unless the backend's cache holds this build and knows that it passed."""
    mark = mark if program.probe is not None else None
    if mark is not None and mark.exists():
        program = replace(program, probe=None)
    with _checking(backend, program) as check:
        yield check
    if mark is not None:
        with suppress(OSError):  # The cache may be read-only.
            mark.touch()


@contextmanager
def _checking(backend: Backend, program: Program) -> Iterator[Callable[[Machine], None]]:
    """Yield a function that checks a build. The reference runs meanwhile, in another thread."""
    if program.probe is None:
        yield lambda build: None
        return

    def check(build: Machine) -> None:
        if (started := reference.result()) is not None:
            probed, trial = started
            if fault := find_fault(probed, trial, build, backend.follows_graph(program)):
                raise BackendError(_explain(backend, probed, fault))

    if not backend.builds_for_any_shape:
        # The reference and the compiler both need this package. If their threads imported it at
        # once, one could get it half loaded.
        import calib.graph  # noqa: F401
    with ThreadPoolExecutor(1, "calib-check") as background:
        reference = background.submit(_first_trial, backend, program)
        yield check


def _first_trial(backend: Backend, program: Program) -> tuple[Program, Trial] | None:
    """Run the reference on a synthetic input, or return `None` if the graph accepts none."""
    for probed in [_one_sample(program), program] if backend.builds_for_any_shape else [program]:
        with suppress(ModelError):
            trial = Trial(probed)
            if not backend.builds_for_any_shape:  # Compiling is slow, so there is time for this.
                trial.shake()
            return probed, trial
    return None


def _one_sample(program: Program) -> Program:
    def shrunk(declared: tuple[int | str, ...] | None, usual: tuple[int, ...]) -> tuple[int, ...]:
        return (1, *usual[1:]) if declared and isinstance(declared[0], str) else usual

    return program.at([shrunk(s.shape, program.shapes[s.name].opt) for s in program.inputs])


def _explain(backend: Backend, program: Program, fault: str) -> str:
    from calib.backends.check.locate import first_wrong_node  # It needs the graph libraries.

    node = first_wrong_node(backend, program) if backend.follows_graph(program) else None
    where = f"first at {node}" if node else "in its outputs"
    return (
        f"what {backend.name} built differs from the graph that it was given, {where}: {fault}. "
        "Use another backend or target, or export the model with that operator spelt another way"
    )
