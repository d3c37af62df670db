"""Quantize a Relay module with `relay.quantize`, at AverageMax thresholds. Needs TVM 0.14-0.19."""

import numpy as np
import tvm
from tvm import relay

import calib

BATCH = (4, 3, 32, 32)


class Images(calib.BatchedDataLoader):
    """Stands for your own data: seeded noise, in batches of the module's size."""

    batch_size = BATCH[0]

    def __init__(self, seed, batches):
        self.seed, self.num_batches = seed, batches

    def __iter__(self):
        random = np.random.default_rng(self.seed)
        for _ in range(self.num_batches):
            yield [random.normal(size=BATCH).astype(np.float32)]


def small_network():
    x = relay.var("image", shape=BATCH)
    for index in range(2):
        weight = relay.var(f"conv{index}_weight")
        x = relay.nn.relu(relay.nn.conv2d(x, weight, channels=16, kernel_size=3, strides=2))
    scores = relay.nn.dense(relay.nn.batch_flatten(x), relay.var("fc_weight"), units=10)
    mod = relay.transform.InferType()(tvm.IRModule.from_expr(scores))
    random = np.random.default_rng(0)
    params = {
        weight.name_hint: random.normal(0, 0.1, weight.checked_type.concrete_shape).astype("f4")
        for weight in mod["main"].params[1:]
    }
    return mod, params


def main():
    mod, params = small_network()
    images = Images(seed=1, batches=8)

    module, thresholds = calib.relay.quantize(mod, params, images, calibrator=calib.AverageMax())
    for name, threshold in thresholds.items():
        print(f"{name:<20} threshold {threshold:.3f}")
    print(module)  # Ready for relay.build.

    # A Relay module is never refined. For that, start from ONNX: see docs/relay.md.
    calibration = calib.calibrate((mod, params), images, calibrator=calib.AverageMax())
    unseen = Images(seed=2, batches=4)
    # Random weights have no classes to agree on, so the gate is on the signal-to-noise ratio.
    report = calib.compare(
        (mod, params), calibration, unseen, backends=["relay"], max_drop=1, min_sqnr_db=25
    )
    print(report)


if __name__ == "__main__":
    main()
