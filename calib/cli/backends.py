"""`calib backends`."""

import click

import calib


@click.command()
def backends() -> None:
    """List the usable backends, and how to get the rest."""
    from calib.interface.lookup import BACKENDS
    from calib.text import printable

    width = max(map(len, BACKENDS))
    for name in BACKENDS:
        click.echo(printable(f"{name:{width}}  {_status(name)}"))


def _status(name: str) -> str:
    try:
        backend = calib.backend(name)
        backend.require()
        versions = ", ".join(map(" ".join, backend.versions().items()))
    except Exception as error:  # A plugin may raise anything, and the rest must still be listed.
        return f"unavailable  {error}"
    return f"usable       {versions or 'unknown version'}; {' or '.join(backend.schemes)}"
