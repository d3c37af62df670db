"""Write docs/cli-reference.md from the commands themselves: python scripts/cli_reference.py"""

from collections.abc import Iterator
from pathlib import Path

import click

from calib.cli import main

PAGE = Path(__file__).parents[1] / "docs/cli-reference.md"
HEAD = """\
# Command reference

`python scripts/cli_reference.py` writes this page from the code. [Command line](cli.md) shows the
commands in use, and has their exit statuses. `calib --version` prints the version, and every
command takes `--help`."""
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


def page() -> str:
    parts, image_rows = [HEAD], {}
    for path, command in commands(main, "calib"):
        options = [each for each in command.params if isinstance(each, click.Option)]
        arguments = [each.human_readable_name for each in command.params if each not in options]
        usage = " ".join([path, *arguments])
        parts += [f"## {path}", f"`{usage}`: {' '.join(command.help.split())}"]
        if own := [row(option) for option in options if not is_for_images(option)]:
            parts.append(table(own))
        if shared := [row(option) for option in options if is_for_images(option)]:
            parts.append("It also takes the [image options](#image-options).")
            image_rows |= dict.fromkeys(shared)
    return "\n\n".join([*parts, "## Image options", table(list(image_rows))]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
