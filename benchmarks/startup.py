"""How soon does the command answer? Wall time of a new process, beside that of a bare Python."""

import argparse
import statistics
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

TARGET_SECONDS = 0.5
CALIB = str(Path(sysconfig.get_path("scripts"), "calib"))
COMMANDS = {
    "python -c pass": [sys.executable, "-c", "pass"],
    "calib --help": [CALIB, "--help"],
    "calib compare --help": [CALIB, "compare", "--help"],
}


def seconds(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=15)
    runs = parser.parse_args().runs
    print("| Command | Median | Slowest |\n|---|---|---|")
    medians = []
    for name, command in COMMANDS.items():
        seconds(command)  # The first run may write bytecode.
        times = [seconds(command) for _ in range(runs)]
        medians.append(statistics.median(times))
        print(f"| `{name}` | {medians[-1]:.2f} s | {max(times):.2f} s |")
    if max(medians) > TARGET_SECONDS:
        sys.exit(f"A median is over the target of {TARGET_SECONDS} s.")


if __name__ == "__main__":
    main()
