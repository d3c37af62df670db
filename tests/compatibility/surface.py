"""Write the public surface to surface.txt: python -m tests.compatibility.surface

Annotations are left out: they change no call, and each Python prints them in its own way.
"""

import inspect
import re
from pathlib import Path

import click

import calib
from calib.cli import main

PIN = Path(__file__).with_name("surface.txt")
PROTOCOLS = ("__call__", "__enter__", "__getitem__", "__iter__", "__len__", "_repr_html_")


def surface():
    """One line for each thing that users' code may rely on."""
    return [*module_lines(calib), *command_lines("calib", main)]


def module_lines(module):
    for name in public_names(module):
        path, value = f"{module.__name__}.{name}", getattr(module, name)
        if inspect.ismodule(value):
            yield from module_lines(value)
        elif inspect.isclass(value):
            yield from class_lines(path, value)
        else:
            yield path + (parameters(value) if inspect.isfunction(value) else "")


def public_names(module):
    if module is calib:
        return dir(calib)
    if hasattr(module, "__all__"):
        return sorted(module.__all__)
    return [
        name
        for name, value in sorted(vars(module).items())
        if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__
    ]


def class_lines(path, cls):
    own = [each for each in cls.__mro__ if each.__module__.startswith("calib.")]
    constructed = any({"__init__", "__new__"} & vars(each).keys() for each in own)
    yield f"class {path}{parameters(cls) if constructed else ''}"
    for base in cls.__bases__:
        if issubclass(base, Exception) or base.__name__ in (*calib.__all__, *calib.refine.__all__):
            yield f"class {path} derives from {base.__name__}"
    for name in sorted({name for each in own for name in members(each)}):
        if not name.startswith("_") or name in PROTOCOLS:
            member = getattr(cls, name, None)
            callable_ = inspect.isfunction(member) or inspect.ismethod(member)
            yield f"{path}.{name}{parameters(member) if callable_ else ''}"


def members(cls):
    assigned = re.findall(r"\bself\.(\w+)(?=[^=\n(]* = )", inspect.getsource(cls))
    return [*vars(cls), *inspect.get_annotations(cls), *assigned]


def parameters(function):
    plain = [
        each.replace(annotation=each.empty, default=shown(each.default))
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(plain)).replace("Ellipsis", "...")


def shown(default):
    """Only plain values have the same text in every process."""
    is_plain = isinstance(default, str | float | int | tuple | None)
    return default if is_plain or default is inspect.Parameter.empty else ...


def command_lines(path, command):
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    yield " ".join(["$", path, *(each.human_readable_name for each in arguments)])
    options = [each for each in command.params if isinstance(each, click.Option)]
    yield from sorted(f"$ {path} {usage(option)}" for option in options)
    for name, subcommand in sorted(getattr(command, "commands", {}).items()):
        yield from command_lines(f"{path} {name}", subcommand)


def usage(option):
    words = [", ".join(sorted([*option.opts, *option.secondary_opts]))]
    if not option.is_flag:
        words.append("|".join(getattr(option.type, "choices", ["VALUE"])))
    words += [f"({trait})" for trait in ("multiple", "required") if getattr(option, trait)]
    return " ".join(words)


if __name__ == "__main__":
    PIN.write_text("\n".join(surface()) + "\n", encoding="utf-8")
