"""Pictures inside values: a call's result, or a field of the log.

An `Output` crosses as any dataclass does, as `{"mime": ..., "data": ...}`. An MCP server's image block is a
picture too.
"""

from base64 import b64encode
from collections.abc import Callable, Iterable
from typing import Any

from coderuntime.core.pictures import MOST, MOST_BYTES, MOST_BYTES_IN_ALL, Output, fit, picture
from coderuntime.core.wire.named import base_type, refilled

_BESIDE, _VALUE = "$pictures", "$value"


def data_of(value: Any) -> bytes | None:
    """The bytes, if the value says that it is a picture."""
    if type(value) is not dict or not isinstance(data := value.get("data"), bytes):
        return None
    if value.get("type") in ("image", "resource"):
        mime = value.get("mime_type")
    else:
        mime = value.get("mime") if len(value) == 2 else None
    return data if type(mime) is str and mime.startswith("image/") else None


def replaced(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy in which each part that `convert` does not answer with None has given way to that answer."""
    if type(value) in (str, int, float):
        return value
    if (other := convert(value)) is not None:
        return other
    if type(value) is dict:
        return {key: replaced(each, convert) for key, each in value.items()}
    if base_type(value) in (list, tuple):
        return refilled(value, (replaced(each, convert) for each in value))
    return value


def records_in(value: Any) -> list[dict[str, Any]]:
    """The parts of a value that say that they are pictures, in order."""
    if data_of(value) is not None:
        return [value]
    parts = value.values() if type(value) is dict else value if base_type(value) in (list, tuple) else ()
    return [found for each in parts if isinstance(each, (dict, list, tuple)) for found in records_in(each)]


def beside(value: Any, records: list[dict[str, Any]]) -> Any:
    """A result that shows pictures which are no part of it. A hook still sees a dict's keys in place."""
    return {**(value if type(value) is dict else {_VALUE: value}), _BESIDE: records} if records else value


def alone(value: Any) -> Any:
    """The result that was given to `beside`."""
    if type(value) is not dict or not records_in(value.get(_BESIDE)):
        return value
    rest = {key: each for key, each in value.items() if key != _BESIDE}
    return rest[_VALUE] if rest.keys() == {_VALUE} else rest


def label(data: bytes) -> str:
    found = picture(data)
    return f"<{found.mime if found else 'image'}, {len(data):,} bytes>"


def labelled(value: Any) -> Any:
    """The value with a short text in place of each picture's bytes."""
    return replaced(value, lambda part: None if (data := data_of(part)) is None else label(data))


def refusal(data: bytes, shown: list[Output]) -> str:
    """Why this can't be shown after those, or nothing if it can."""
    if (found := picture(data)) is None:
        return "it is not a PNG, JPEG, GIF or WebP file"
    if len(data) > MOST_BYTES:
        return f"it is over the limit of {MOST_BYTES:,} bytes. Make it smaller"
    if not fit([*shown, found]):
        return f"a run shows at most {MOST} images and {MOST_BYTES_IN_ALL:,} bytes. Show the rest in another"
    return ""


def shown_by(value: Any) -> tuple[list[Output], list[str]]:
    """The pictures in a value that one run may show, and a note on each reason for leaving others out."""
    outputs: list[Output] = []
    notes = {}
    for record in records_in(value):
        if why := refusal(record["data"], outputs):
            notes[why] = not_shown(why)
        else:
            outputs += filter(None, [picture(record["data"])])
    return outputs, list(notes.values())


def from_log(value: Any) -> list[Output]:
    """The pictures in a logged field, but for those that lost a secret's bytes and so are broken."""
    from coderuntime.core.journal.scrubber import REDACTED  # Workers have no use for its imports.

    return [each for each in shown_by(value)[0] if REDACTED.encode() not in each.data]


def not_shown(why: str) -> str:
    return f"[An image was not shown: {why}.]"


def summary(outputs: Iterable[Output]) -> str:
    count = len(list(outputs))
    return f"[Showed {count} image{'s' * (count != 1)}.]" if count else ""


def base64(output: Output) -> str:
    return b64encode(output.data).decode()


def data_url(output: Output) -> str:
    return f"data:{output.mime};base64,{base64(output)}"
