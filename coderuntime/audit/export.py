"""Calls or records as CSV and JSON Lines, masked, and safe to open in a spreadsheet or print."""

import csv
import json
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from coderuntime.audit.display import dump, small_field
from coderuntime.audit.filters import Filter
from coderuntime.audit.masking import mask_json
from coderuntime.core.journal.reader import OnDamage, Record, read
from coderuntime.core.journal.store import StoredLog
from coderuntime.text import visible

COLUMNS = (
    *("ts", "session", "labels", "run", "call", "line", "name", "resources", "effect", "decision", "rule"),
    *("approved", "by", "status", "reason", "error", "duration_ms", "args", "files", "native", "streamed"),
)
# What starts a formula, with the full-width forms that spreadsheets in East Asian locales accept.
_FORMULA = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def write_csv(rows: Iterable[dict[str, Any]], out: TextIO) -> None:
    """Write `CallView.row()`s under a header. Every cell is quoted, and stays on one line."""
    writer = csv.writer(out, quoting=csv.QUOTE_ALL)
    writer.writerow(COLUMNS)
    for row in map(mask_json, rows):
        row["args"] = row.get("args_cut", row["args"])
        if "resources_cut" in row:
            row["resources"] = {"start": row["resources"], "count": row["resources_cut"]}
        elif len(row["resources"]) == 1:
            row["resources"] = row["resources"][0]
        writer.writerow([_cell(row[column]) for column in COLUMNS])


def write_jsonl(rows: Iterable[dict[str, Any]], out: TextIO) -> None:
    out.writelines(f"{dump(row)}\n" for row in rows)


def select_records(
    logs: Iterable[StoredLog], chosen: Filter, on_damage: OnDamage
) -> Iterator[dict[str, Any]]:
    """Whole records, by the filter's labels and period. Value files stay references."""
    for log in filter(chosen.may_hold, logs):
        for record in read(log, on_damage):
            if chosen.spans(record.text("ts")):
                yield record_row(record)


def record_row(record: Record) -> dict[str, Any]:
    return {name: small_field(record, name) for name in record.fields}


def _cell(value: Any) -> str:
    if value is None or value in ([], {}):
        return ""
    if type(value) in (int, float):
        return str(value)
    text = visible(value if type(value) is str else json.dumps(value, ensure_ascii=False), one_line=True)
    # A spreadsheet that expects semicolons splits inside our quotes, so what follows one starts a cell too.
    return ";".join(f"'{part}" if _is_formula(part) else part for part in text.split(";"))


def _is_formula(text: str) -> bool:
    return text.lstrip().lstrip('"').lstrip().startswith(_FORMULA)
