"""A snippet's values on their way to the host: a call's arguments, and the last expression."""

from collections.abc import Iterable
from datetime import time, timedelta
from fractions import Fraction
from pathlib import PurePath
from typing import Any

from coderuntime.core.wire import frames
from coderuntime.core.wire.bounds import TooLarge, Unsupported, cannot_cross
from coderuntime.core.wire.encoding import Encoding, encode, is_tabular
from coderuntime.worker import levels


def request(args: Iterable[Any], kwargs: dict[str, Any], most: int, depth: int) -> bytes:
    """A call's arguments, or the refusal that stands for them. Raises TooLarge."""
    now = levels.has("everyday values")
    using = None if now else _Earlier
    listed: list[bytes] = []
    which: int | None = 0
    try:
        for which, each in enumerate(args):  # noqa: B007 (the refusal names it)
            listed.append(encode(each, most, depth, rich=now, consume=now, using=using))
        which = None
        named = encode(kwargs, most, depth + 1, rich=now, consume=now, using=using) if kwargs else b"{}"
    except Unsupported as error:
        return frames.REFUSED + encode([which, error.steps, str(error)] if now else str(error))
    whole = b"[[%b],%b]" % (b",".join(listed), named)
    if len(whole) > most:
        raise TooLarge(f"the arguments are over the limit value_bytes ({most:,} bytes). Pass them in parts")
    return whole


def last_value(value: Any, most: int, depth: int, answered_by: str) -> bytes:
    """Raises Unsupported if it must stay here, or TooLarge.

    The snippet may only have meant to look at it, so nothing is converted or used up. A final answer is meant
    to arrive, so there a refusal is the snippet's error, in the name of the function it was `answered_by`.
    """
    if not levels.has("everyday values"):
        return encode(value, most, depth, using=_Earlier)
    if not answered_by:
        return encode(value, most, depth)
    try:
        return encode(value, most, depth, rich=True, consume=True)
    except Unsupported as error:
        raise TypeError(f"{answered_by} takes plain data. {error.at('answer')}.") from None


class _Earlier(Encoding):
    """Levels 1 and 2. A refusal's words are in its call's logged checksum, so they can never change."""

    def names_of(self, item: tuple[Any, ...]) -> bytes:
        return b""

    def write_other(self, item: Any, depth: int) -> None:
        what = f"a value of type {type(item).__name__}"
        if is_tabular(item):
            is_number = any(
                base.__name__ in ("timedelta64", "complexfloating") for base in type(item).__mro__
            )
            if is_number or isinstance(item, (time, timedelta, complex, Fraction)):
                raise cannot_cross(what, "Convert it first, with astype(), tolist() or str()")
        elif isinstance(item, PurePath):
            raise cannot_cross(f"a {type(item).__name__}", "Pass str(path)")
        elif not isinstance(item, (str, int, float)):
            types = "None, bool, int, float, str, bytes, list, tuple, dict, set, date, datetime or Decimal"
            raise cannot_cross(what, f"Use {types}")
        super().write_other(item, depth)
