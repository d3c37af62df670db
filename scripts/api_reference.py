"""Write docs/api.md from signatures and docstrings: python scripts/api_reference.py"""

import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import calib

PAGE = Path(__file__).parents[1] / "docs/api.md"
HEAD = """\
# API reference

`python scripts/api_reference.py` writes this page from the code. It has every public name; anything
that the manual does not describe may change. The [glossary](glossary.md) explains the terms."""
# Members of public classes that only calib itself should use.
INTERNAL = {
    "Calibration": "adjustments exported_inputs extremes findings float_only following goal graph "
    "in_8_bits model_for node_outputs onnx_model stamp tuned_to with_float_only",
    "Model": "card convention exported_inputs feeds fixed_inputs module onnx original source "
    "with_inputs",
    "Pretrained": "card graph",
    "Plan": "calibration_id choices decisions is_float matching optimistic outline signature "
    "sizes with_choices work",
    "Encoding": "covering in_steps of_weights",
    "PlannedTable": "weights",
    "PlannedLayer": "kernel",
    "Kernel": "takes weight_format",
    "Format": "is_integer levels middle signed under unsigned",
    "Preprocess": "changed grey normalise plan sample",
}
# Classes of which a plugin may rely only on the members that a section of extending.md lists.
FOR_PLUGINS = {
    "TensorStatistics": "a-calibrator",
    "Workspace": "a-refinement-pass",
    **dict.fromkeys(("Backend", "Placement", "Program", "Runner"), "a-backend"),
}
# Users construct these and their subclasses. Other classes come as results.
CONSTRUCTED = (
    calib.Calibrator,
    calib.Format,
    calib.Kernel,
    calib.LayerFormat,
    calib.QParams,
    calib.Preprocess,
    calib.refine.Refinement,
)
TITLES = {"interface": "backends"}
SECTION = re.compile(r"^(Args|Attributes):\n((?:    .*\n?)+)", re.MULTILINE)
ENTRY = re.compile(r"^    (\S.*?): (.*(?:\n        .*)*)", re.MULTILINE)


def public_names() -> dict[str, list[str]]:
    """The dotted names by topic, in the order the data flows."""
    topics: dict[str, list[str]] = {}
    for module, names in calib._PUBLIC.items():
        package = module.split(".")[1]
        title = TITLES.get(package, package)
        topics.setdefault(title, []).extend(f"calib.{name}" for name in names.split())
    for module in calib._SUBMODULES:
        names = getattr(getattr(calib, module), "__all__", ["shown"])
        topics[f"calib.{module}"] = [f"calib.{module}.{name}" for name in names]
    return topics


def find(dotted: str) -> Any:
    found = calib
    for name in dotted.split(".")[1:]:
        found = getattr(found, name)
    return found


def call(name: str, function: Any) -> str:
    """How it is called. Annotations are left out, since each Python prints them differently."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"`{name}{inspect.Signature(parameters)}`".replace("'", '"')


def listing(rows: list[tuple[str, str]]) -> str:
    return "\n".join(f"- {name}: {' '.join(text.split())}" for name, text in rows)


def description(thing: Any) -> str:
    def as_list(section: re.Match[str]) -> str:
        return listing([(f"`{name}`", text) for name, text in ENTRY.findall(section[2])]) + "\n"

    return SECTION.sub(as_list, inspect.getdoc(thing) or "").strip()


def members(cls: type) -> Iterator[tuple[str, Any]]:
    """Its methods and properties, less those that a public base class describes."""
    bases = [base for base in cls.__mro__[1:] if base.__module__.startswith("calib.")]
    described = [base for base in bases if base.__name__ in (*calib.__all__, *calib.refine.__all__)]
    for name in dict.fromkeys(name for each in (cls, *bases) for name in vars(each)):
        if not is_public(cls, name) or any(hasattr(base, name) for base in described):
            continue
        member = inspect.getattr_static(cls, name)
        if isinstance(member, property | cached_property):
            yield f"`{name}`", member
        elif isinstance(member, classmethod | staticmethod):
            yield call(f"{cls.__name__}.{name}", getattr(cls, name)), getattr(cls, name)
        elif inspect.isfunction(member):
            yield call(name, member), member


def is_public(cls: type, name: str) -> bool:
    return not name.startswith("_") and name not in INTERNAL.get(cls.__name__, "").split()


def class_entry(dotted: str, cls: type) -> Iterator[str]:
    if issubclass(cls, CONSTRUCTED) and not inspect.isabstract(cls):
        yield call(dotted, cls)
    text = description(cls)
    yield text
    public = [name for name in inspect.get_annotations(cls) if is_public(cls, name)]
    fields = [f"`{name}`" for name in public if f"- `{name}`:" not in text]
    if fields and not issubclass(cls, CONSTRUCTED):
        yield f"Fields: {', '.join(fields)}."
    if rows := [(name, inspect.getdoc(member) or "") for name, member in members(cls)]:
        yield listing(rows)


def class_row(dotted: str, cls: type) -> tuple[str, str] | None:
    """One line, for a class that has no members to list here."""
    summary = description(cls).partition("\n\n")[0]
    if issubclass(cls, Exception):
        return f"`{dotted}` (`{cls.__bases__[0].__name__}`)", summary
    if section := FOR_PLUGINS.get(cls.__name__):
        return f"`{dotted}`", f"{summary} [Members](extending.md#{section})."
    is_plain = not any(members(cls)) and not SECTION.search(inspect.getdoc(cls) or "")
    if is_plain and issubclass(cls, CONSTRUCTED):
        return call(dotted, cls), summary
    return None


def topic(names: list[str]) -> Iterator[str]:
    things = {name: find(name) for name in names}
    rows = {name: class_row(name, each) for name, each in things.items() if inspect.isclass(each)}
    if short := [row for row in rows.values() if row]:
        yield listing(short)
    for name, thing in sorted(things.items(), key=lambda item: inspect.isclass(item[1])):
        if rows.get(name):
            continue
        yield f"### `{name}`"
        if inspect.isclass(thing):
            yield from class_entry(name, thing)
        else:
            yield from (call(name, thing), description(thing))


def page() -> str:
    parts = [HEAD]
    for title, names in public_names().items():
        parts += [f"## {title if '.' in title else title.capitalize()}", *topic(names)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
