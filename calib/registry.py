"""Classes by name: calib's own, and those that other packages declare as entry points."""

import pkgutil
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from importlib import metadata
from typing import Any, Generic, NamedTuple, TypeVar

from calib.errors import CalibError, CalibWarning, OptionError

_Kind = TypeVar("_Kind")


class _Plugin(NamedTuple):
    package: str
    entry: metadata.EntryPoint


class Registry(Generic[_Kind]):
    """The names of one kind of class. Listing them imports nothing.

    Args:
        group: The entry points' group.
        base: What each class must derive from.
        built_in: calib's own classes, or where to import them from.
        reserved: Other names that no plugin can take.
        fold: Gives the same text for all spellings of a name.
        error: What is raised for a plugin that cannot be used.
    """

    def __init__(
        self,
        group: str,
        base: Any,
        built_in: Mapping[str, type[_Kind] | str],
        *,
        reserved: Collection[str] = (),
        fold: Callable[[str], str] = str,
        error: type[CalibError] = OptionError,
    ) -> None:
        self._group, self._base, self._fold, self._error = group, base, fold, error
        self.built_in = tuple(built_in)
        self._own = {fold(name): kind for name, kind in built_in.items()}
        self._taken = {*self._own, *map(fold, reserved)}

    def __iter__(self) -> Iterator[str]:
        names = {self._fold(each.entry.name): each.entry.name for each in self._plugins()}
        yield from self.built_in
        yield from sorted(name for key, name in names.items() if key not in self._taken)

    def find(self, name: str) -> type[_Kind] | None:
        """The class of that name, imported now; `None` if there is none."""
        key = self._fold(name)
        plugins = [each for each in self._plugins() if self._fold(each.entry.name) == key]
        packages = " and ".join(sorted(each.package for each in plugins))
        if key in self._taken:
            if plugins:
                message = f"the plugin {name!r} of {packages} is ignored: the name is calib's own"
                warnings.warn(message, CalibWarning, stacklevel=2)
            own = self._own.get(key)
            return pkgutil.resolve_name(own) if isinstance(own, str) else own
        if len({each.entry.value for each in plugins}) > 1:
            raise self._error(f"{packages} each have a plugin {name!r}; keep only one installed")
        return self._load(plugins[0]) if plugins else None

    def _plugins(self) -> list[_Plugin]:
        return [each for each in _installed(tuple(sys.path)) if each.entry.group == self._group]

    def _load(self, plugin: _Plugin) -> type[_Kind]:
        entry = plugin.entry
        broken = f"the plugin {entry.name!r} of {plugin.package} is broken: {entry.value}"
        try:
            kind = entry.load()
        except (Exception, SystemExit) as error:
            raise self._error(f"{broken} raised {type(error).__name__}: {error}") from error
        if not (isinstance(kind, type) and issubclass(kind, self._base)):
            raise self._error(f"{broken} is not a subclass of {self._base.__name__}")
        if missing := getattr(kind, "__abstractmethods__", ()):
            raise self._error(f"{broken} lacks {', '.join(sorted(missing))}")
        return kind


@lru_cache(maxsize=1)
def _installed(path: tuple[str, ...]) -> list[_Plugin]:
    """The installed plugins, read package by package, as one bad package breaks `entry_points`."""
    packages: dict[str, list[metadata.EntryPoint]] = {}
    for package in metadata.distributions(path=list(path)):
        with suppress(Exception):
            if entries := [e for e in package.entry_points if e.group.startswith("calib.")]:
                packages.setdefault(str(package.name), entries)  # The first copy is imported.
    return [_Plugin(name, entry) for name, entries in packages.items() for entry in entries]
