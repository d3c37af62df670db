import numpy as np

from calib.data import record
from calib.signature import TensorSpec


def spec(name, *shape, dtype="float32"):
    return TensorSpec(name, np.dtype(dtype), shape)


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def recorded(data, *specs, limit=None):
    with record(data, specs, limit=limit) as recording:
        return list(recording)


def joined(loader, position=0):
    return np.concatenate([inputs[position] for inputs in loader])


def all_labels(loader):
    return np.concatenate([labels for _, labels in loader.labelled()]).tolist()
