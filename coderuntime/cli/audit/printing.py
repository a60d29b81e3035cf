"""How the audit commands print.

Tables stream: widths come from the first rows, so a million rows take no more memory than ten.
Cells are plain text, never markup. In a pipe each row is one line, for grep. On a terminal rows are made
to fit, and nothing is cut to make them so.
"""

import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from typing import Any

import typer
from rich.cells import cell_len, chop_cells

from coderuntime.audit.display import dump, shown
from coderuntime.core.errors import AuditError

_SAMPLE = 500
_GAP = "  "
_COLOURS = {"ok": "32", "warn": "33", "bad": "31", "dim": "2", "bold": "1", "code": "36"}
_TONES = {
    **dict.fromkeys(("ok", "intact", "allow", "agent finished"), "ok"),
    **dict.fromkeys(("error", "invalid", "pending", "paused", "unfinished", "torn", "pruned", "ask"), "warn"),
    **dict.fromkeys(
        ("denied", "deny", "unknown", "damaged", "tampered", "missing", "unreadable", "failed"), "bad"
    ),
}


@dataclass(frozen=True, slots=True)
class Column:
    """A column with `least` wraps down to that width. One that `folds` may move under its row instead."""

    title: str
    least: int | None = None
    folds: bool = False
    right: bool = False
    toned: bool = False


class Damage:
    """Reports each damaged log on stderr and goes on, so that one can't hide the others."""

    def __init__(self) -> None:
        self.found = False

    def __call__(self, error: AuditError) -> None:
        self.found = True
        tell(f"coderuntime: {error}")

    def exit(self, failed: bool = False) -> None:
        if self.found or failed:
            raise typer.Exit(1)


def label_text(labels: dict[str, str]) -> str:
    return " ".join(shown(f"{name}={value}", 200) for name, value in labels.items())


def print_array(items: Iterable[Any], end: str = "\n") -> None:
    """One JSON array, an item to a line, written as the items come."""
    separator = "[\n"
    for item in items:
        sys.stdout.write(separator + dump(item))
        separator = ",\n"
    sys.stdout.write(("[]" if separator == "[\n" else "\n]") + end)


def print_wrapped(text: str) -> None:
    print(*wrap(text, screen_width()), sep="\n")


def tell(text: str) -> None:
    sys.stdout.flush()
    print(shown(text), file=sys.stderr)


def screen_width() -> int | None:
    """None when the output is a pipe or a file, unless COLUMNS asks for a width."""
    if sys.stdout.isatty() or os.environ.get("COLUMNS"):
        return max(shutil.get_terminal_size().columns, 40)
    return None


def paint(text: str, tone: str | None) -> str:
    if tone not in _COLOURS or not text or os.environ.get("NO_COLOR") or not sys.stdout.isatty():
        return text
    return f"\x1b[{_COLOURS[tone]}m{text}\x1b[0m"


def wrap(text: str, width: int | None) -> list[str]:
    """Break a line after a space or a slash where there is one in reach."""
    if width is None or _width(text) <= width:
        return [text]
    lines, at = [], 0
    while at < len(text):
        piece = text[at : at + width]
        piece = piece if piece.isascii() else chop_cells(piece, width)[0] or piece[0]
        if at + len(piece) < len(text) and text[at + len(piece)] != " ":
            space, slash = piece.rfind(" "), piece.rfind("/")
            cut = space if space > width // 3 else slash if slash > width // 3 else len(piece)
            piece = piece[: cut + 1]
        lines.append(piece.rstrip(" "))
        at += len(piece)
        at += text[at : at + 1] == " "
    return lines


def print_table(columns: Sequence[Column], rows: Iterable[Sequence[str] | str]) -> int:
    """Print the rows and count them. A row that is a string is a heading over those that follow."""
    rows = iter(rows)
    sample = list(islice(rows, _SAMPLE))
    if not sample:
        return 0
    screen = screen_width()
    widths = _fit(columns, [row for row in sample if not isinstance(row, str)], screen)
    titles = (_pad(columns[at].title, width, columns[at].right) for at, width in widths.items())
    print(paint(_GAP.join(titles).rstrip(), "dim"))
    count = 0
    for row in chain(sample, rows):
        if isinstance(row, str):
            print(*(paint(line, "bold") for line in wrap(row, screen)), sep="\n")
        else:
            sys.stdout.writelines(_lines(columns, widths, row, screen))
            count += 1
    return count


def _fit(columns: Sequence[Column], rows: list[Sequence[str]], screen: int | None) -> dict[int, int]:
    """The width of each column that stays in the table, by its index."""
    widths = {
        at: max([len(column.title), *(_width(row[at]) for row in rows)]) for at, column in enumerate(columns)
    }
    if screen is None:
        return {at: min(width, 48) for at, width in widths.items()}

    def spare(wanted: dict[int, int]) -> int:
        return screen - sum(wanted.values()) - len(_GAP) * (len(wanted) - 1)

    least = {at: min(width, columns[at].least or width) for at, width in widths.items()}
    for at in reversed(range(len(columns))):
        if columns[at].folds and spare(least) < 0:
            del least[at]
    while spare(least) < 0 and max(least.values()) > 4:
        least[max(least, key=least.__getitem__)] -= 1
    while spare(least) > 0 and (short := [at for at in least if least[at] < widths[at]]):
        least[min(short, key=lambda at: widths[at] - least[at])] += 1
    least[max(least)] += 0 if columns[max(least)].right else max(spare(least), 0)  # For longer rows to come.
    return least


def _lines(
    columns: Sequence[Column], widths: dict[int, int], row: Sequence[str], screen: int | None
) -> Iterator[str]:
    cells = [wrap(row[at], screen and width) for at, width in widths.items()]
    for pieces in zip_longest(*cells, fillvalue=""):
        padded = [
            _pad(piece, width, columns[at].right)
            for piece, (at, width) in zip(pieces, widths.items(), strict=True)
        ]
        if screen:
            tones = (_TONES.get(row[at].partition(":")[0]) if columns[at].toned else None for at in widths)
            padded = [paint(text, tone) for text, tone in zip(padded, tones, strict=True)]
        yield _GAP.join(padded).rstrip() + "\n"
    if screen and (
        folded := [_folded(columns[at], cell) for at, cell in enumerate(row) if cell and at not in widths]
    ):
        for line in wrap(" · ".join(folded), screen - 4):
            yield f"    {paint(line, 'dim')}\n"


def _folded(column: Column, cell: str) -> str:
    """A number that has left its column takes the title along."""
    return f"{column.title.lower()} {cell}" if column.right else cell


def _pad(text: str, width: int, right: bool) -> str:
    room = " " * (width - _width(text))
    return room + text if right else text + room


def _width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)
