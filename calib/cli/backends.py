"""`calib backends`."""

import click

import calib
from calib.errors import BackendUnavailableError


@click.command()
def backends() -> None:
    """List the usable backends, and how to get the rest."""
    from calib.backends import BACKEND_NAMES

    width = max(map(len, BACKEND_NAMES))
    for name in BACKEND_NAMES:
        click.echo(f"{name:{width}}  {_status(name)}")


def _status(name: str) -> str:
    backend = calib.backend(name)
    try:
        backend.require()
    except BackendUnavailableError as error:
        return f"unavailable  {error}"
    versions = ", ".join(f"{package} {version}" for package, version in backend.versions().items())
    return f"usable       {versions or 'unknown version'}; {' or '.join(backend.schemes)}"
