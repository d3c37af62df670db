"""Which calibrator loses least? Output SQNR on calibration samples that were held out."""

import numpy as np

import calib
from benchmarks.reference import CLASSIFIERS, REFERENCES, argument_parser
from calib.graph.session import Session

METHODS = (
    "min-max",
    "average-max",
    "moving-average",
    "percentile:99.99",
    "percentile:99.999",
    "entropy",
    "mse",
)


def main() -> None:
    options = argument_parser(__doc__, CLASSIFIERS).parse_args()
    print("| Model |", " | ".join(METHODS), "|")
    print("|---" * (len(METHODS) + 1) + "|")
    for name in options.models:
        reference = REFERENCES[name]
        model = calib.load_model(reference.onnx(options.cache))
        batches = list(reference.loader(options.data, "calibration"))
        held_out = batches[1::3]
        used = [batch for index, batch in enumerate(batches) if index % 3 != 1]
        calibration = calib.calibrate(model, used, refine="none")
        with Session(model.onnx, reference.outputs[:1]) as session:
            wanted = np.concatenate([session(batch)[0] for batch in held_out])

        cells = []
        for method in METHODS:
            with calib.quantize(model, calibration.with_calibrator(method)).open() as run:
                got = np.concatenate([run(batch)[0] for batch in held_out])
            cells.append(10 * np.log10(np.sum(wanted**2) / np.sum((wanted - got) ** 2)))
        print(f"| {name} |", " | ".join(f"{cell:.1f}" for cell in cells), "|", flush=True)


if __name__ == "__main__":
    main()
