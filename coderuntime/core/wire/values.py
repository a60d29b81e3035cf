"""The one encoding of values, for frames and for the log: JSON, with `{"$type", "value"}` for the rest.

One encoding means that a result is encoded once, and that replay serves the very bytes that were sent.
"""

from typing import Any

from coderuntime.core.wire.bounds import MAX_BYTES, Malformed, TooLarge, Unsupported
from coderuntime.core.wire.decoding import decode, from_json, load_json
from coderuntime.core.wire.encoding import MAX_DEPTH, dump_json, encode

__all__ = [
    "MAX_BYTES", "MAX_DEPTH", "Malformed", "TooLarge", "Unsupported", "decode", "dump_json", "encode",
    "from_json", "load_json", "to_json",
]  # fmt: skip


def to_json(value: Any, *, rich: bool = False) -> Any:
    """The value as a tree of JSON types."""
    return decode(encode(value, rich=rich), untag=False)
