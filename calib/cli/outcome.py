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
            with _plain_warnings(), _cleanup_on_termination(), separate_inputs():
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
def _cleanup_on_termination() -> Iterator[None]:
    """Unwind on SIGTERM, as a cancelled job gets, so that no scratch file stays behind."""
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
