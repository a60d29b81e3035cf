"""Logged values as text for a person: masked, bounded, and with nothing in them that hides or steers."""

import base64
import json
from collections.abc import Iterator
from typing import Any

from coderuntime import pictures
from coderuntime.audit.masking import mask, mask_json
from coderuntime.core.errors import AuditError
from coderuntime.core.journal.cipher import WrongSecret
from coderuntime.core.journal.reader import Erased, Record
from coderuntime.core.journal.store import INLINE_BYTES
from coderuntime.core.pictures import MOST_BYTES_IN_ALL, Output
from coderuntime.core.wire import values
from coderuntime.text import visible

# A view shows the start of a value. It does not load a file larger than this to do so.
LARGEST_FILE = 4 << 20
# Text is masked before it is cut, with this much beyond the cut, so that a cut key is still recognised.
_OVERHANG = 4096
_UNREADABLE = {WrongSecret: "encrypted", Erased: "erased or missing"}
_DAMAGED = "its value file is missing or altered"


def shown(text: str, limit: int = 2000, *, one_line: bool = True) -> str:
    """Any text from a log, fit for a terminal or a page."""
    size = len(text)
    text = mask(text[: limit + _OVERHANG])
    if len(text) > limit or size > limit + _OVERHANG:
        text = f"{text[:limit]}… [{size:,} characters in all]"
    return visible(text, one_line=one_line)


def literal(tree: Any, limit: int = 2000) -> str:
    """Tagged JSON on one line, written much as Python would."""
    parts: list[str] = []
    size = 0
    for part in _parts(mask_json(_trimmed(tree, [limit + _OVERHANG], 0))):
        parts.append(part)
        size += len(part)
        if size > limit:
            return visible("".join(parts)[:limit], one_line=True) + "… [cut]"
    return visible("".join(parts), one_line=True)


def prose(tree: Any, limit: int = 2000) -> str:
    """A string as its own lines, and any other value as a literal."""
    text = as_text(tree)
    return literal(tree, limit) if text is None else shown(text.replace("\r\n", "\n"), limit, one_line=False)


def field(record: Record, name: str, most: int = LARGEST_FILE) -> Any:
    """A field for a view, which goes on without a value file that is damaged, encrypted or very large."""
    try:
        return record.json(name, most)
    except AuditError as error:
        return {"$type": "unreadable", "value": _UNREADABLE.get(type(error), _DAMAGED)}


def small_field(record: Record, name: str) -> Any:
    """A field as a log without encryption has it in the record, where a large one is a reference."""
    return field(record, name, INLINE_BYTES) if record.is_encrypted(name) else record.fields.get(name)


def pictures_of(record: Record) -> list[Output]:
    """Those that a run showed and the log still holds, typed by their bytes and not by what it claims."""
    try:
        with record.blamed():
            return pictures.from_log(values.decode(record.encoded("outputs", 2 * MOST_BYTES_IN_ALL)))
    except AuditError:
        return []


def as_text(tree: Any) -> str | None:
    """The string that `tree` encodes, if it encodes one."""
    if type(tree) is dict and tree.get("$type") == "str":
        try:
            return base64.b64decode(tree["value"]).decode("utf-8", "surrogatepass")
        except (KeyError, TypeError, ValueError):
            return None
    return tree if type(tree) is str else None


def as_dict(tree: Any) -> dict[str, Any]:
    return tree if type(tree) is dict else {}


def as_dicts(tree: Any) -> list[dict[str, Any]]:
    return [each for each in tree if type(each) is dict] if type(tree) is list else []


def as_strings(tree: Any) -> list[str]:
    if type(tree) is not list:
        return []
    return [each if type(each) is str else as_text(each) or literal(each) for each in tree]


def logged_rules(record: Record, *names: str) -> list[dict[str, Any]]:
    """The rules of the policies in these fields: by default the runtime's and the session's own."""
    return [rule for name in names or ("policy", "narrowing") for rule in rules_in(field(record, name))]


def rules_in(policy: Any) -> list[dict[str, Any]]:
    layers = as_dict(policy).get("layers")
    return [rule for each in layers for rule in as_dicts(each)] if type(layers) is list else []


def dump(tree: Any) -> str:
    """Masked JSON in plain ASCII, so that it is safe to print."""
    return json.dumps(mask_json(tree))


def duration(ms: float | None) -> str:
    if ms is None:
        return ""
    if ms >= 1000:
        return f"{ms / 1000:,.1f} s"
    return f"{ms:.0f} ms" if ms >= 10 else f"{ms:.2g} ms" if ms >= 0.01 else "0 ms"


def file_size(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB" if 2**20 <= size < 2**64 else f"{size:,} bytes"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def moment(ts: str) -> str:
    return shown(ts[:19].replace("T", " "))


def _trimmed(tree: Any, room: list[int], depth: int) -> Any:
    """As much of the tree as a view could show, so that masking costs no more than showing."""
    room[0] -= 1
    if (text := as_text(tree)) is not None:
        text = text[: max(room[0], _OVERHANG)]
        room[0] -= len(text)
        return text
    if type(tree) not in (list, dict):
        return tree
    if depth > 40:
        return "…"
    kept = {}
    for key, each in tree.items() if type(tree) is dict else enumerate(tree):
        if room[0] < 0:
            break
        kept[key] = _trimmed(each, room, depth + 1)
    if type(tree) is list:
        return list(kept.values())
    if kept.get("$type") == "bytes" and type(encoded := kept.get("value")) is str:
        try:  # As text, so that a key read as bytes is masked too.
            kept["value"] = base64.b64decode(encoded[: len(encoded) // 4 * 4]).decode("latin-1")
        except ValueError:
            kept["value"] = ""
    return kept


def _parts(tree: Any) -> Iterator[str]:
    if type(tree) is list:
        yield from _joined("[", ([each] for each in tree), "]")
    elif type(tree) is not dict:
        yield repr(tree)
    elif "$sha256" in tree:
        yield f"<large value, in the file {tree['$sha256']}>"
    elif "$type" not in tree:
        yield from _joined("{", (list(pair) for pair in tree.items()), "}")
    else:
        kind, value = tree["$type"], tree.get("value")
        if kind == "digest":
            yield f"<not stored: SHA-256 {value}>"
        elif kind == "unreadable":
            yield f"<{value}>"
        elif kind == "bytes":
            yield f"b{value!a}"
        elif kind in ("int", "float"):
            yield str(value)
        elif kind == "dict" and type(value) is list:
            yield from _joined("{", (pair for pair in value if type(pair) is list), "}")
        elif kind in ("tuple", "set") and type(value) is list and value:
            opening, closing = "()" if kind == "tuple" else "{}"
            yield from _joined(opening, ([each] for each in value), closing)
        else:
            yield from _joined(f"{kind}(", iter([[value]] if value != [] else []), ")")


def _joined(opening: str, items: Iterator[list[Any]], closing: str) -> Iterator[str]:
    yield opening
    for index, item in enumerate(items):
        for place, part in enumerate(item):
            yield ": " if place else ", " if index else ""
            yield from _parts(part)
    yield closing
