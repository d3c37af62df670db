"""A digest of the user's own code, which tells two trials apart where names do not.

`joblib.hash` and `dask.base.tokenize` cannot serve: they pickle an importable function by its name,
so an edited metric would keep its digest, and a resumed sweep would give the old one's results.
"""

import hashlib
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from inspect import getmodule
from numbers import Number
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType

import numpy as np

from calib.calibrators import Calibrator
from calib.comparison.tasks import Task
from calib.refine import Refinement

_PLAIN = (str, bytes, Number, np.generic, os.PathLike, type(None))


def behaviour(*things: object) -> str:
    """A digest of the code and the settings of calibrators, passes, metrics and tasks."""
    return hashlib.sha256(repr(list(_parts(things, {}))).encode()).hexdigest()


def _parts(thing: object, seen: dict[int, object]) -> Iterator[object]:
    if isinstance(thing, _PLAIN):
        yield thing
    elif isinstance(thing, set | frozenset):
        yield sorted(map(repr, thing))
    elif isinstance(thing, np.ndarray) and not thing.dtype.hasobject:
        yield thing.shape, thing.dtype.str, hashlib.sha256(thing.tobytes()).hexdigest()
    elif id(thing) not in seen:
        seen[id(thing)] = thing  # Kept alive, so that no other object gets its id.
        yield getattr(thing, "__qualname__", type(thing).__qualname__)
        for part in _contents(thing):
            yield from _parts(part, seen)


def _contents(thing: object) -> Iterator[object]:
    match thing:
        case list() | tuple():
            yield from thing
        case Mapping():
            yield from thing.items()
        case partial():
            yield from (thing.func, thing.args, thing.keywords)
        case MethodType():
            yield from (thing.__func__, thing.__self__)
        case CodeType():
            yield from (thing.co_code, thing.co_consts, thing.co_names)
        case FunctionType():
            yield from (thing.__code__, thing.__defaults__, thing.__kwdefaults__)
            for cell in thing.__closure__ or ():
                with suppress(ValueError):  # It is not set yet.
                    yield cell.cell_contents
            yield from _globals_read(thing, thing.__code__)
        case type():
            own = (each for each in thing.__mro__ if each.__module__.split(".")[0] != "calib")
            members = (item for each in own for item in vars(each).items())
            yield from (
                getattr(member, "__func__", member)
                for name, member in members
                if not name.startswith("__") or isinstance(member, FunctionType)
            )
        case _ if callable(thing) or isinstance(thing, Calibrator | Refinement | Task):
            yield from (type(thing), getattr(thing, "__dict__", None))


def _globals_read(function: FunctionType, code: CodeType) -> Iterator[object]:
    """The globals that a function reads: constants and the user's own code, but not libraries."""
    namespaces = [function.__globals__]
    for namespace in namespaces:  # It grows, since `helpers.f` is a name in another module.
        for value in map(namespace.get, code.co_names):
            if isinstance(value, ModuleType):
                if _is_users(value) and not any(vars(value) is each for each in namespaces):
                    namespaces.append(vars(value))
            elif isinstance(value, FunctionType | type):
                if getattr(value, "__globals__", None) is namespace or _is_users(getmodule(value)):
                    yield value
            elif isinstance(value, (*_PLAIN, tuple, list, dict, np.ndarray)):
                yield value
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _globals_read(function, inner)


def _is_users(module: ModuleType | None) -> bool:
    """Whether it is the user's own, rather than Python's, calib's or an installed library's."""
    if module is None or module.__name__.split(".")[0] in {"calib", *sys.stdlib_module_names}:
        return False
    folders = Path(vars(module).get("__file__") or "").parts
    return "site-packages" not in folders and "dist-packages" not in folders
