"""Write the public surface to surface.txt: python -m tests.compatibility.surface

It is what the manual shows: the names in the API reference, with the members that their entries
there or a table headed "Of `calib.Class`" list, and the commands.
Annotations are left out: they change no call, and each Python prints them in its own way.
"""

import inspect
import re
from pathlib import Path

import click

import calib
from calib.cli import main

PIN = Path(__file__).with_name("surface.txt")
DOCS = Path(__file__).parents[2] / "docs"
# The manual shows these by using them.
PROTOCOLS = ("__call__", "__enter__", "__getitem__", "__iter__", "__len__", "_repr_html_")


def surface():
    """One line for each thing that users' code may rely on."""
    reference = (DOCS / "api.md").read_text(encoding="utf-8")
    entries = dict(re.findall(r"^### `(.+?)`\n(.*?)(?=^##|\Z)", reference, re.M | re.S))
    rows = {path: row for row, path in re.findall(r"^- (`(calib\.[\w.]+).*)", reference, re.M)}
    lines = [line for entry in sorted((entries | rows).items()) for line in entry_lines(*entry)]
    return [*lines, *command_lines("calib", main)]


def entry_lines(path, entry):
    value = calib
    for name in path.split(".")[1:]:
        value = getattr(value, name, None)
    if inspect.isclass(value):
        yield from class_lines(path, value, entry)
    elif value is not None:  # What is gone has no line, and the test names it.
        yield path + parameters(value)


def class_lines(path, cls, entry):
    listed, keywords = names_in(entry + table("Of", path)), names_in(table("Keyword of", path))
    if keywords:
        yield f"class {path}{parameters(cls, only=keywords)}"
    else:
        is_constructed = f"`{path}(" in entry or "__init__" in listed
        yield f"class {path}{parameters(cls) if is_constructed else ''}"
    for base in cls.__bases__ if issubclass(cls, Exception) else cls.__mro__[1:]:
        if issubclass(cls, Exception) or (inspect.isabstract(base) and is_public(base)):
            yield f"class {path} derives from {base.__name__}"
    own = [each for each in cls.__mro__ if each.__module__.startswith("calib.")]
    present = {name for each in own for name in members(each)}
    for name in sorted(present & {*listed, *PROTOCOLS} - {"__init__"}):
        member = getattr(cls, name, None)
        is_method = inspect.isfunction(member) or inspect.ismethod(member)
        yield f"{path}.{name}{parameters(member) if is_method else ''}"


def is_public(cls):
    return cls.__name__ in (*calib.__all__, *calib.refine.__all__)


def table(heading, path):
    """The rows of the manual's tables whose first column is headed so."""
    manual = "\n".join(page.read_text(encoding="utf-8") for page in DOCS.glob("*.md"))
    return "".join(re.findall(rf"^\| {heading} `{path}` .*\n((?:\|.*\n)+)", manual, re.M))


def names_in(text):
    """The members in a line of fields, or at the start of a list's item or a table's row."""
    lists = re.findall(r"^(?:Fields: .*|- `[^`]*`|\| [^|]*)", text, re.M)
    return set(re.findall(r"`(?:\w+\.)?(\w+)[`(]", " ".join(lists)))


def members(cls):
    assigned = re.findall(r"\bself\.(\w+)(?=[^=\n(]* = )", inspect.getsource(cls))
    return [*vars(cls), *inspect.get_annotations(cls), *assigned]


def parameters(function, only=None):
    plain = [
        each.replace(annotation=each.empty, default=shown(each.default))
        for each in inspect.signature(function).parameters.values()
        if only is None or each.name in only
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
