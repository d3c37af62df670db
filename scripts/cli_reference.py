"""Write the reference in docs/cli.md from the commands: python scripts/cli_reference.py"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click

from calib.cli import main

PAGE = Path(__file__).parents[1] / "docs/cli.md"
MARK = "<!-- `python scripts/cli_reference.py` writes the rest of this page. -->"
# Most commands take the options whose help starts so. They are listed once.
FOR_IMAGES = "Images: "


def commands(group: click.Group, path: str) -> Iterator[tuple[str, click.Command]]:
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from commands(command, f"{path} {name}")
        else:
            yield f"{path} {name}", command


def spelling(option: click.Option) -> str:
    names = ", ".join(option.opts + option.secondary_opts)
    if option.is_flag:
        return names
    if isinstance(option.type, click.Choice):
        return f"{names} " + r"\|".join(option.type.choices)
    return f"{names} {option.metavar or option.type.name.split()[0].upper()}"


def row(option: click.Option) -> str:
    meaning, _, default = (option.help or "").removeprefix(FOR_IMAGES).partition("[default: ")
    if option.required:
        default = "required"
    elif option.show_default:
        default = str(option.default)
    meaning = meaning[:1].upper() + meaning[1:] if is_for_images(option) else meaning
    return f"| `{spelling(option)}` | {default.removesuffix(']')} | {meaning.strip()} |"


def table(rows: list[str]) -> str:
    return "\n".join(["| Option | Default | Meaning |", "|---|---|---|", *rows])


def is_for_images(option: click.Option) -> bool:
    return (option.help or "").startswith(FOR_IMAGES)


def options(command: click.Command) -> list[click.Option]:
    return [each for each in command.params if isinstance(each, click.Option)]


def shared_rows(every: list[click.Option]) -> list[str]:
    """Options that several commands have. Of those with one name, only the commonest."""
    names = {row(option): option.opts[-1] for option in every if not is_for_images(option)}
    shared: dict[str, str] = {}
    for text, count in Counter(map(row, every)).most_common():
        if count > 1 and text in names:
            shared.setdefault(names[text], text)
    return [shared[name] for name in sorted(shared)]


def entry(path: str, command: click.Command, shared: list[str]) -> Iterator[str]:
    taken = options(command)
    arguments = [each.human_readable_name for each in command.params if each not in taken]
    yield f"### `{' '.join([path, *arguments])}`"
    yield " ".join((command.help or "").split())
    if own := [row(each) for each in taken if row(each) not in shared and not is_for_images(each)]:
        yield table(own)
    others = [f"`{each.opts[-1]}`" for each in taken if row(each) in shared]
    if any(map(is_for_images, taken)):
        others.append("[image options](#image-options)")
    if others:
        yield f"[Shared](#shared-options): {', '.join(others)}."


def page() -> str:
    found = dict(commands(main, "calib"))
    every = [option for command in found.values() for option in options(command)]
    shared = shared_rows(every)
    for_images = list(dict.fromkeys(row(option) for option in every if is_for_images(option)))
    parts = [PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK, "## Commands"]
    parts += [part for path, command in found.items() for part in entry(path, command, shared)]
    parts += ["## Shared options", table(shared), "## Image options", table(for_images)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
