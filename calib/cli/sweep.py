"""`calib sweep`."""

from pathlib import Path

import click

import calib
from calib.cli import options, values
from calib.cli.outputs import check_outputs, page_options, show


@click.command()
@click.argument("path", metavar="FILE.toml", type=options.PATH)
@click.option(
    "--formats",
    "--format",
    "formats",
    multiple=True,
    type=values.joined_formats,
    metavar="FORMATS",
    help="Formats to try in place of the file's, as in w8 or '*=w8,stem*=float'. Repeat it for "
    "each to try.",
)
@options.floor
@click.option("--task", metavar="NAME", help="The task to judge by, in place of the file's.")
@click.option(
    "--store",
    type=options.PATH,
    help="The folder of finished trials, from which a sweep resumes.  [default: FILE.trials]",
)
@click.option("--csv", "csv_path", type=options.PATH, help="Also write the results here.")
@click.option("--json", "json_path", type=options.PATH, help="Also write the results here.")
@page_options
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
@click.option(
    "--jobs",
    type=options.COUNT,
    help="How many jobs to keep under way on it.  [default: one for each of its threads]",
)
@options.quiet
def sweep(
    path: Path,
    formats: tuple[str | dict[str, str], ...],
    floor_db: float | None,
    task: str | None,
    store: Path | None,
    csv_path: Path | None,
    json_path: Path | None,
    html_path: Path | None,
    markdown_path: Path | None,
    scheduler: str | None,
    jobs: int | None,
) -> None:
    """Try every combination of the settings in a file."""
    from calib.cli.sweep_file import read_sweep

    arguments = read_sweep(path) | options.given(formats=formats, min_sqnr_db=floor_db, task=task)
    check_outputs(csv=csv_path, json=json_path, html=html_path, markdown=markdown_path)
    store = store or path.with_suffix(".trials")
    results = calib.sweep(**arguments, store=store, scheduler=scheduler, jobs=jobs)
    show(
        results,
        (csv_path, results.to_csv),
        (json_path, results.to_json),
        (html_path, results.to_html),
        (markdown_path, results.to_markdown),
    )
    click.get_current_context().exit(results.exit_status)
