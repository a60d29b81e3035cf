"""The start of a text file, as it is or as a table."""

import csv
import io
import re
from collections import Counter
from html import escape
from itertools import islice
from typing import NamedTuple

from coderuntime.service.previews.decoding import as_text
from coderuntime.service.task_files import FileContent
from coderuntime.text import visible

_MOST_BYTES, _MOST_ROWS, _MOST_COLUMNS = 1 << 20, 1000, 100
_SAMPLE_ROWS = 50
_NAMED_SEPARATOR = re.compile(r"sep=([,;|\t])\n", re.IGNORECASE)
_HEAD = (
    "<!doctype html><title>Preview</title><style>:root{color-scheme:light dark}"
    "body{margin:12px;font:14px/1.4 system-ui,sans-serif}p{opacity:.75}"
    "pre{margin:0;white-space:pre-wrap;overflow-wrap:anywhere}table{border-collapse:collapse}"
    "td,th{border:1px solid #8886;padding:3px 8px;text-align:left;vertical-align:top;white-space:pre}"
    "th{background:#8882}</style>"
)


class Excerpt(NamedTuple):
    text: str
    whole: bool
    notes: list[str]


def excerpt(content: FileContent) -> Excerpt:
    whole = content.size <= _MOST_BYTES
    text, guessed = as_text(content.head(_MOST_BYTES), whole=whole)
    notes = ["The file is not UTF-8, so it is shown as Windows-1252."] * guessed
    notes += ["The file is empty."] * (not text)
    return Excerpt(text.replace("\r\n", "\n").replace("\r", "\n"), whole, notes)


def text(file: Excerpt) -> str:
    cut = (
        [] if file.whole else [f"This is the first {_MOST_BYTES >> 20} MiB. Download the file for the rest."]
    )
    return _document(file.notes + cut, f"<pre>\n{_shown(file.text)}</pre>")


def table(file: Excerpt) -> str:
    named = _NAMED_SEPARATOR.match(file.text)
    body = file.text[named.end() :] if named else file.text
    separator = named[1] if named else max("\t;,|", key=lambda each: _fit(body, each))
    try:
        rows = _rows(body, separator, _MOST_ROWS + 2)
    except csv.Error as error:
        return text(file._replace(notes=[*file.notes, f"It can't be read as a table: {error}."]))
    notes = [*file.notes]
    if len(rows) > _MOST_ROWS + 1 or not file.whole:
        rows = rows[:-1] or rows
        notes.append(f"These are the first {len(rows) - 1:,} rows. Download the file for the rest.")
    if (width := max(map(len, rows), default=0)) > _MOST_COLUMNS:
        notes.append(f"These are the first {_MOST_COLUMNS} of {width:,} columns.")
    lines = (_row(row[:_MOST_COLUMNS], "td" if number else "th") for number, row in enumerate(rows))
    return _document(notes, f"<table>{''.join(lines)}</table>")


def _rows(text: str, separator: str, most: int) -> list[list[str]]:
    rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    return list(islice(filter(None, rows), most))


def _fit(text: str, separator: str) -> tuple[int, int]:
    """How many rows it splits alike, and into how many cells. A title or a decimal comma splits fewer."""
    try:
        widths = Counter(len(row) for row in _rows(text, separator, _SAMPLE_ROWS) if len(row) > 1)
    except csv.Error:
        return 0, 0
    return max(((count, width) for width, count in widths.items()), default=(0, 0))


def _row(cells: list[str], tag: str) -> str:
    return f"<tr>{''.join(f'<{tag}>{_shown(each)}</{tag}>' for each in cells)}</tr>\n"


def _shown(text: str) -> str:
    return escape(visible(text), quote=False)


def _document(notes: list[str], body: str) -> str:
    return _HEAD + "".join(f"<p>{_shown(each)}</p>" for each in notes) + body
