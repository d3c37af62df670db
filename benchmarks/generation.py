"""A prompt and its decoding steps on a saved file, with no more than its runtime.

All run the one graph that takes its past and returns it longer, and none copies the cache between
steps. Each contestant lives in a process of its own, which calls `open_file` and then `take_turn`.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from calib.backends.process.idle import wait_until_idle

Shapes = Mapping[str, Sequence[Any]]
# From the tokens, mask, positions and cache, in the graph's order, to the logits and the cache.
Step = Callable[[list[Any]], list[Any]]

_PAST = "past_key_values"
_opened: list[Step] = []


class Turn(NamedTuple):
    prompt_seconds: float
    step_seconds: list[float]
    choices: np.ndarray  # The likeliest next token at each position, to check the outputs by.


def prompt_feed(shapes: Shapes, tokens: np.ndarray) -> dict[str, np.ndarray]:
    return {**_token_feed(tokens, 0), **_empty_cache(shapes)}


def input_shapes(model: Any) -> Shapes:
    """Of an OpenVINO model."""
    return {x.any_name: [size.min_length for size in x.partial_shape] for x in model.inputs}


def opened(path: Path, threads: int) -> Step:
    return {".so": _tvm, ".onnx": _onnxruntime, ".xml": _openvino}[path.suffix](path, threads)


def open_file(path: Path, threads: int) -> None:
    _opened.append(opened(path, threads))


def take_turn(shapes: Shapes, tokens: np.ndarray, prompt: int, clock: str) -> Turn:
    """The tokens after the prompt are fed one by one, so all contestants see the same ones."""
    (step,), now = _opened, getattr(time, clock)
    cache, seconds, choices = list(_empty_cache(shapes).values()), [], []
    for start, end in [(0, prompt), *((at, at + 1) for at in range(prompt, tokens.shape[1]))]:
        given = _token_feed(tokens[:, start:end], start)
        began = now()
        logits, *cache = step([*(given[name] for name in shapes if name in given), *cache])
        seconds.append(now() - began)
        choices += logits[0].argmax(axis=-1).tolist()
    wait_until_idle()
    return Turn(seconds[0], seconds[1:], np.array(choices))


def _token_feed(tokens: np.ndarray, past: int) -> dict[str, np.ndarray]:
    total = past + tokens.shape[1]
    mask, positions = np.ones((1, total), np.int64), np.arange(past, total)[None]
    return {
        "input_ids": np.ascontiguousarray(tokens),
        "attention_mask": mask,
        "position_ids": positions,
    }


def _empty_cache(shapes: Shapes) -> dict[str, np.ndarray]:
    cache = {name: shape for name, shape in shapes.items() if name.startswith(_PAST)}
    return {name: np.zeros((1, shape[1], 0, shape[3]), np.float32) for name, shape in cache.items()}


def _tvm(path: Path, threads: int) -> Step:
    import tvm
    from tvm.runtime.vm import VirtualMachine

    from calib.backends.tvm_threads import use_threads

    use_threads(threads)
    main = VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cpu())["main"]

    def step(inputs: list[Any]) -> list[Any]:
        logits, *cache = main(
            *(tvm.runtime.tensor(x) if isinstance(x, np.ndarray) else x for x in inputs)
        )
        return [np.from_dlpack(logits), *cache]

    return step


def _onnxruntime(path: Path, threads: int) -> Step:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def _openvino(path: Path, threads: int) -> Step:
    from calib.backends.openvino import import_openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    model = import_openvino().Core().compile_model(path, "CPU", settings)
    # Each request reads the cache in the other's memory.
    requests = cycle([model.create_infer_request() for _ in range(2)])
    return lambda x: list(next(requests).infer(x, share_inputs=True, share_outputs=True).to_tuple())
