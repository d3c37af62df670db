"""TVM beside ONNX Runtime and OpenVINO, and beside its own roofline.

calib runs its default calibration and plan, and the peers their own quantizers' models. With
CALIB_RELAY_PYTHON set, Relay runs the ResNets too.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.race import Race
from benchmarks.reference import Reference, argument_parser, speed_references
from benchmarks.targets import SETTINGS, Figures, Verdict, are_met, table
from calib.cpus import describe_cpu


def measure(reference: Reference, options: argparse.Namespace) -> Figures:
    """Print each setting's speeds as they come. What fails is noted, and the rest goes on."""
    figures = Figures()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            race = Race(reference, options, Path(scratch), figures)
        except Exception as error:
            return Figures(failures=[f"preparing: {error!r}"])
        for setting in options.settings:
            try:
                race.run(setting)
            except Exception as error:
                figures.failures.append(f"{setting}: {error!r}")
            ratio = Verdict(figures.ratio(setting), least=SETTINGS[setting].least_ratio)
            speeds = "; ".join(f"{row} {x:.1f}" for row, x in figures.fps.get(setting, {}).items())
            print(f"{setting}: {ratio} x the best peer. fps: {speeds}", flush=True)
    if figures.sqnr_db:
        print("SQNR, dB: " + "; ".join(f"{row} {x:.1f}" for row, x in figures.sqnr_db.items()))
    return figures


def main() -> int:
    parser = argument_parser(__doc__, list(speed_references(Path())))
    add = parser.add_argument
    add("--settings", nargs="*", choices=SETTINGS, default=SETTINGS, help="none: only prepare")
    add("--samples", type=int, default=32, help="to calibrate on")
    add("--seconds", type=float, default=1.2, help="to time each contestant for, at least")
    add("--kernels", type=int, default=5, help="how many to show, furthest from roofline first")
    add("--earlier", type=Path, help="a checkout of calib, whose time to compile is to be halved")
    add("--int8-only", action="store_true", help="no float rows, and no SQNR")
    options = parser.parse_args()
    references, models = speed_references(options.data), {}
    print(describe_cpu())
    for name in options.models:
        print(f"\n{name}", flush=True)
        start = time.perf_counter()
        models[name] = measure(references[name], options)
        print(*models[name].failures, f"{time.perf_counter() - start:.0f} s", sep="\n", flush=True)
    print(f"\n{table(models)}")
    return 0 if are_met(models) else 1


if __name__ == "__main__":
    sys.exit(main())
