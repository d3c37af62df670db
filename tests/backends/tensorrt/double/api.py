"""The `tensorrt` module of one version: only the names that it has, and its builder."""

import enum
from types import ModuleType, SimpleNamespace

import numpy as np
import onnx

from tests.backends.tensorrt.double import calibration, layers
from tests.backends.tensorrt.double.engine import Runtime, tensors

NARROW_TYPES = (onnx.TensorProto.FLOAT8E4M3FN, onnx.TensorProto.INT4)
WEAK_FLAGS = ("FP16", "INT8", "OBEY_PRECISION_CONSTRAINTS")


class Base:
    """A class of the bindings, which crashes unless its `__init__` ran."""

    def __init__(self, *arguments):
        self.initialised = True


def tensorrt_module(version, seen):
    trt, major = ModuleType("tensorrt"), int(version.split(".")[0])
    seen.major, trt.__version__ = major, version

    def create(kind):
        def factory(logger):
            if not seen.gpu.count:
                logger.log(trt.ILogger.ERROR, "CUDA initialization failure with error: 35")
                raise TypeError("pybind11::init(): factory function returned nullptr")
            return kind(seen, logger)

        return factory

    types = {"FLOAT": "f4", "HALF": "f2", "INT32": "i4", "BOOL": "?", "UINT8": "u1"}
    trt.DataType = enum.Enum("DataType", types | ({"INT64": "i8"} if major >= 10 else {}))
    trt.nptype = lambda dtype: np.dtype(dtype.value).type
    trt.BuilderFlag = enum.Enum("BuilderFlag", ["TF32", *(WEAK_FLAGS if major < 11 else ())])
    trt.float32 = trt.DataType.FLOAT
    creation = {8: "EXPLICIT_BATCH", 10: "EXPLICIT_BATCH STRONGLY_TYPED", 11: "STRONGLY_TYPED"}
    trt.NetworkDefinitionCreationFlag = enum.IntEnum("Flag", creation[major], start=0)
    trt.ILogger = type("ILogger", (Base,), {"INTERNAL_ERROR": 0, "ERROR": 1, "WARNING": 2})
    trt.Logger = type("Logger", (trt.ILogger,), {"log": lambda *message: None})
    trt.IOutputAllocator = type("IOutputAllocator", (Base,), {})
    trt.Builder, trt.Runtime = create(Builder), create(Runtime)
    trt.OnnxParser = lambda network, logger: Parser(seen, network)
    if major >= 10:
        trt.IProgressMonitor = type("IProgressMonitor", (Base,), {})
    if major < 11:
        trt.IInt8Calibrator = type("IInt8Calibrator", (Base,), {})
        for name, header in calibration.HEADERS.items():
            setattr(trt, name, type(name, (trt.IInt8Calibrator,), {"_header": header}))
    return trt


class Network:
    def __init__(self, flags):
        self.flags, self.model, self.inputs, self.layers = flags, None, [], []

    @property
    def num_layers(self):
        return len(self.layers)

    def get_layer(self, index):
        return self.layers[index]

    @property
    def num_inputs(self):
        return len(self.inputs)

    def get_input(self, index):
        return self.inputs[index]


class Parser:
    def __init__(self, seen, network):
        self._seen, self._network, self._errors = seen, network, []

    @property
    def num_errors(self):
        return len(self._errors)

    def get_error(self, index):
        return self._errors[index]

    def parse_from_file(self, path):
        self._seen.gpu.demand(type(path) is str, "the path must be a str")
        model = onnx.load(path)
        self._errors = list(self._faults(model))
        self._network.model = model = layers.as_8_reads(model) if self._seen.major < 10 else model
        self._network.layers = layers.parse_layers(self._seen.trt, model)
        self._network.inputs = tensors(self._seen, model.graph.input)
        return not self._errors

    def _faults(self, model):
        old = self._seen.major < 10
        if "parse_from_file" in self._seen.failing:
            yield "UNSUPPORTED_NODE"
        if old and not self._network.flags & 1:
            yield "the ONNX parser needs an explicit batch"
        constants = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
        for node in model.graph.node:
            if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
                continue
            scale, *zeros = (constants[name] for name in node.input[1:])
            for zero in zeros:
                is_known = zero.dtype == np.int8 or (zero.dtype.name == "float8_e4m3fn" and not old)
                if not is_known or zero.any() or zero.size != scale.size:
                    yield "zero-points must be int8 or FP8 zeros, one for each scale"
            if not (scale > 0).all() or (old and scale.dtype != np.float32):
                yield "scales must be positive, and float32 before TensorRT 10"
            if scale.size > 1 and not any(each.name == "axis" for each in node.attribute):
                yield "with no axis, TensorRT and ONNX disagree"


class Profile(dict):
    def set_shape(self, name, low, usual, high):
        if not all(0 <= a <= b <= c for a, b, c in zip(low, usual, high, strict=True)):
            raise ValueError("Shape provided for min, opt or max is inconsistent")
        self[name] = (tuple(low), tuple(usual), tuple(high))


class Config:
    def __init__(self, seen):
        fields = {"seen": seen, "flags": {"TF32"}, "profiles": [], "calibration_profiles": []}
        if seen.major >= 10:
            fields["progress_monitor"] = None
        if seen.major < 11:
            fields |= {"int8_calibrator": None, "set_calibration_profile": self._calibrate_at}
        vars(self).update(fields)

    def __setattr__(self, name, value):
        getattr(self, name)
        base = {"int8_calibrator": "IInt8Calibrator", "progress_monitor": "IProgressMonitor"}[name]
        if not isinstance(value, getattr(self.seen.trt, base)):
            raise TypeError("incompatible function arguments")
        self.seen.gpu.demand(hasattr(value, "initialised"), "the base class was not initialised")
        vars(self)[name] = value

    def set_flag(self, flag):
        self.flags.add(flag.name)

    def clear_flag(self, flag):
        self.flags.discard(flag.name)

    def add_optimization_profile(self, profile):
        self.profiles.append(profile)
        return -1 if "add_optimization_profile" in self.seen.failing else len(self.profiles) - 1

    def _calibrate_at(self, profile):
        self.calibration_profiles.append(profile)
        return "set_calibration_profile" not in self.seen.failing


class Builder:
    def __init__(self, seen, logger):
        self._seen, self._logger = seen, logger

    def create_network(self, flags):
        known = sum(1 << flag for flag in self._seen.trt.NetworkDefinitionCreationFlag)
        self._seen.gpu.demand(not flags & ~known, "a flag of another version")
        return Network(flags)

    def create_builder_config(self):
        return Config(self._seen)

    def create_optimization_profile(self):
        return Profile()

    def build_serialized_network(self, network, config):
        seen = self._seen
        profile = config.profiles[0] if config.profiles else {}
        build = SimpleNamespace(
            flags=config.flags, model=network.model, profile=profile, scales=None, batches=[]
        )
        seen.builds.append(build)
        explicit = any(node.op_type == "QuantizeLinear" for node in network.model.graph.node)
        weak = seen.major < 11 and not network.flags & 2
        if "build_serialized_network" in seen.failing:
            return self._fail("Could not find any implementation")
        if any(-1 in tensor.shape and tensor.name not in profile for tensor in network.inputs):
            return self._fail("Network has dynamic inputs, but no optimization profile")
        if not weak and config.flags != config.flags & {"TF32"}:
            return self._fail("A strongly typed network takes no precision flags")
        if weak and any(x.data_type in NARROW_TYPES for x in network.model.graph.initializer):
            return self._fail("FP8 and INT4 need a strongly typed network")
        if explicit and weak and "INT8" not in config.flags:
            return self._fail("Int8 precision has been set, but int8 is not configured")
        if "INT8" in config.flags and not explicit:
            if config.int8_calibrator is not None:
                build.scales = calibration.scales_from(seen, network, config, build.batches)
            if not build.scales:
                return self._fail("Calibration failure occurred with no scaling factors detected")
            build.model = calibration.rounded(network.model, build.scales)
        if "FP16" in config.flags:
            obeys = "OBEY_PRECISION_CONSTRAINTS" in config.flags
            build.model = layers.in_half(build.model, network.layers, obeys)
        if (monitor := getattr(config, "progress_monitor", None)) and not self._report(monitor):
            return self._fail("The build was cancelled")
        return memoryview(f"engine {len(seen.builds) - 1}".encode())

    def _report(self, monitor):
        calibration.swallow(self._seen, monitor.phase_start, "Building", None, 2)
        goes_on = calibration.swallow(self._seen, monitor.step_complete, "Building", 0)
        calibration.swallow(self._seen, monitor.phase_finish, "Building")
        return goes_on

    def _fail(self, message):
        self._logger.log(self._seen.trt.ILogger.ERROR, message)
