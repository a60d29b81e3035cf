"""The one encoding of values, for frames and for the log: JSON, with `{"$type", "value"}` for the rest.

One encoding means that a result is encoded once, and that replay serves the very bytes that were sent.
"""

from typing import Any

from coderuntime.core.wire.bounds import MAX_BYTES, Malformed, SingleUse, TooLarge, Unsupported
from coderuntime.core.wire.decoding import decode, from_json, load_json
from coderuntime.core.wire.encoding import MAX_DEPTH, Consume, dump_json, encode

__all__ = [
    "MAX_BYTES", "MAX_DEPTH", "Malformed", "TooLarge", "Unsupported", "as_data", "decode", "dump_json",
    "encode", "from_json", "holds_iterator", "load_json", "to_json",
]  # fmt: skip


def as_data(
    value: Any, max_bytes: int = MAX_BYTES, max_depth: int = MAX_DEPTH, *, consume: Consume = True
) -> Any:
    """The value as it would arrive. Without `consume`, an iterator in it is refused and left as it was."""
    return decode(encode(value, max_bytes, max_depth, rich=True, consume=consume))


def holds_iterator(value: Any, max_bytes: int, max_depth: int) -> bool:
    try:
        encode(value, max_bytes, max_depth, rich=True)
    except (Unsupported, TooLarge) as error:  # A hook may yet mend any other fault.
        return isinstance(error, SingleUse)
    return False


def to_json(value: Any, *, rich: bool = False) -> Any:
    """The value as a tree of JSON types."""
    return decode(encode(value, rich=rich), untag=False)
