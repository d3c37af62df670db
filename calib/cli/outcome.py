"""How a command ends: one plain line for each problem, and an exit status that names its kind."""

import io
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import click

from calib.errors import BackendError, CalibError, CalibWarning
from calib.files import separate_inputs
from calib.text import printable_lines

BAD_INPUT = 2
BACKEND_FAILED = 3
BUG = 70  # Python's own status for a crash is 1, which would read as a failed accuracy gate.
INTERRUPTED = 128 + signal.SIGINT


class PlainSpokenGroup(click.Group):
    """Turns what its commands raise or warn about into messages and exit statuses."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _plain_warnings(), _unwinding_on_signals(), separate_inputs():
                return super().invoke(ctx)
        except BackendError as error:
            _end(f"Error: {error}", BACKEND_FAILED)
        except CalibError as error:
            _end(f"Error: {error}", BAD_INPUT)
        except MemoryError:
            _end("Error: out of memory; the model or a batch is too large to fit", BAD_INPUT)
        except KeyboardInterrupt:
            _end("Interrupted.", INTERRUPTED)
        except click.ClickException as error:
            error.show(usage := io.StringIO())
            _end(usage.getvalue().rstrip(), error.exit_code)
        except (click.exceptions.Exit, BrokenPipeError):
            raise  # click has its own ending for these.
        except Exception:
            _end(f"{traceback.format_exc()}\ncalib did not expect this error.", BUG)


def _end(message: str, status: int) -> NoReturn:
    click.echo(printable_lines(message), err=True)
    raise click.exceptions.Exit(status)


@contextmanager
def _plain_warnings() -> Iterator[None]:
    def show(message: Warning | str, *origin: object) -> None:
        print(printable_lines(f"Warning: {message}"), file=sys.stderr)

    with warnings.catch_warnings():
        warnings.simplefilter("default", CalibWarning)
        warnings.showwarning = show  # type: ignore[assignment]
        yield


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Unwind on Ctrl-C and on SIGTERM, as a cancelled job gets, so that no scratch file stays."""
    received: list[BaseException] = []

    def stop(number: int, frame: object) -> NoReturn:
        is_ctrl_c = number == signal.SIGINT
        received.append(KeyboardInterrupt() if is_ctrl_c else SystemExit(128 + number))
        raise received[-1]

    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    for number, handler in previous.items():
        if handler is not signal.SIG_IGN:  # A shell's background jobs ignore Ctrl-C.
            signal.signal(number, stop)
    try:
        yield
    except Exception:
        if received:  # Native code, such as NumPy's, may raise an error of its own in its place.
            raise received[-1] from None
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
