"""The `calib` command: arguments in, API calls out.

Nothing here imports NumPy or ONNX until a command runs, so that `--help` answers at once.
"""

import click

import calib
from calib.cli.backends import backends
from calib.cli.cache import cache
from calib.cli.calibrate import calibrate
from calib.cli.compare import compare
from calib.cli.generate import generate
from calib.cli.inspect import inspect
from calib.cli.outcome import PlainSpokenGroup
from calib.cli.plan import plan
from calib.cli.quantize import quantize
from calib.cli.scales import scales
from calib.cli.sweep import sweep
from calib.cli.tune import tune


@click.group(
    "calib",
    cls=PlainSpokenGroup,
    commands=[
        backends,
        cache,
        calibrate,
        compare,
        generate,
        inspect,
        plan,
        quantize,
        scales,
        sweep,
        tune,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit status: 0 done, 1 accuracy gate failed, 2 bad input, 3 a backend could not run.",
)
@click.version_option(calib.__version__, prog_name="calib")
def main() -> None:
    """Calibrate a model once, run it in INT8 on any backend, and compare side by side."""
