"""Text for people to read. Names from models and files may hold anything, and are made safe."""

import unicodedata
from collections.abc import Collection, Sequence

_BIDI_CONTROLS = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")
_NOT_CHARACTERS = frozenset("\ufffe\uffff")  # XML cannot hold them.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def printable(text: str) -> str:
    """One line, with escapes in place of whatever a terminal would act on."""
    return "".join(ascii(each)[1:-1] if _is_control(each) else each for each in text)


def printable_lines(text: str) -> str:
    """Like `printable`, for a message, which keeps its line breaks."""
    return "\n".join(map(printable, text.split("\n")))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def as_call(method: object) -> str:
    """An object as the call that makes it, such as `Percentile(percentile=99.9)`."""
    settings = ", ".join(f"{name}={value!r}" for name, value in vars(method).items())
    return f"{type(method).__name__}({settings})"


def spreadsheet_text(text: str) -> str:
    """A CSV cell that a spreadsheet will not run as a formula."""
    return f"'{text}" if text.lstrip(" ").startswith(_FORMULA_STARTS) else text


def aligned(rows: Sequence[Sequence[str]], left: Collection[int], rule_after: int = 0) -> list[str]:
    """The lines of a table. Columns are flush right, but for those numbered in `left`."""
    from rich.cells import cell_len

    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    if rule_after:
        cells.insert(rule_after, ["-" * width for width in widths])

    def padded(column: int, cell: str) -> str:
        space = " " * (widths[column] - cell_len(cell))
        return cell + space if column in left else space + cell

    return ["  ".join(padded(*each) for each in enumerate(row)).rstrip() for row in cells]


def _is_control(character: str) -> bool:
    kind = unicodedata.category(character)
    return (
        kind in ("Cc", "Cs", "Zl", "Zp")
        or character in _BIDI_CONTROLS
        or character in _NOT_CHARACTERS
    )
