"""Telling whether a torch module or program is still as it was, without exporting it again."""

import hashlib
import io
import pickle
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

from calib.graph import torch_export

_SETTINGS = (bool, int, float, str, tuple, list, dict, FunctionType)


def state_of(source: Any) -> object:
    """A digest that stays equal only while nothing that an export reads has changed."""
    if torch_export.is_module(source):
        with torch_export.evaluating(source):
            return digest_of(source)
    code = source.graph.python_code("self").src
    return digest_of((code, str(source.range_constraints), source.state_dict, source.constants))


def digest_of(parts: Any) -> object:
    file = io.BytesIO()
    try:
        _Describer(file).dump(parts)
    except Exception:  # A module may hold anything. What cannot be described is never the same.
        return object()
    return hashlib.sha256(file.getvalue()).digest()


class _Describer(pickle.Pickler):
    """A pickler for digests: it adds the code that objects run, and hashes tensors' contents."""

    def __init__(self, file: io.BytesIO) -> None:
        import torch

        super().__init__(file)
        self._torch = torch
        self._described: set[int] = set()

    def persistent_id(self, part: Any) -> object:
        if isinstance(part, self._torch.Tensor):
            # An export shares the tensor's memory, so its address counts as well as its values.
            stored = part.detach().cpu().contiguous().reshape(-1).view(self._torch.uint8)
            digest = hashlib.sha256(stored.numpy()).digest()
            return part.data_ptr(), str(part.dtype), tuple(part.shape), digest
        if not isinstance(part, type | FunctionType | GeneratorType | ModuleType):
            return None
        if id(part) in self._described or isinstance(part, GeneratorType | ModuleType):
            return id(part)
        self._described.add(id(part))
        if isinstance(part, FunctionType):
            return id(part), id(part.__code__), part.__defaults__, _read_by(part)
        kinds = part.__mro__ if issubclass(part, self._torch.nn.Module) else ()
        return id(part), [_settings(vars(kind)) for kind in kinds if _is_the_users(kind)]


def _is_the_users(code: Any) -> bool:
    return str(code.__module__).partition(".")[0] not in ("torch", "builtins")


def _read_by(function: FunctionType) -> list[Any]:
    """What a function takes from its surroundings, such as a global constant or tensor."""
    if not _is_the_users(function):
        return []
    known = function.__globals__
    named = [known[name] for name in function.__code__.co_names if name in known]
    plain = [each for each in named if isinstance(each, _SETTINGS) or hasattr(each, "shape")]
    return [*plain, *(cell.cell_contents for cell in function.__closure__ or ())]


def _settings(members: Any) -> list[Any]:
    return [
        (name, value)
        for name, value in members.items()
        if isinstance(value, _SETTINGS) and not name.startswith("__")
    ]
