"""Times, spans and fractions as text, and back."""

import re
from datetime import date, datetime, time, timedelta, tzinfo
from fractions import Fraction

import msgspec

from coderuntime.core.wire.bounds import cannot_cross

LONG = 10**4299  # The decoder reads numbers of up to 4,300 characters, their sign included.
_FRACTION = r"(-?[0-9]{1,4299})/([0-9]{1,4299})"  # Reducing a longer one takes quadratic time.
_FOLD = "[fold]"

_known_zones: set[str] = set()


def write_datetime(item: datetime) -> str:
    return datetime.isoformat(item) + _zone_suffix(item)


def read_datetime(text: str) -> datetime:
    text, _, key = text.partition("[")
    moment = datetime.fromisoformat(text)
    if not key or (zone := _zone(key)) is None:
        return moment
    zoned = moment.replace(tzinfo=zone)
    return zoned if zoned.utcoffset() == (moment.utcoffset() or timedelta()) else zoned.replace(fold=1)


def write_time(item: time) -> str:
    zone = _zone_suffix(item)
    if item.tzinfo is not None and not zone and item.utcoffset() is None:
        raise cannot_cross(f"a time in a zone of type {type(item.tzinfo).__name__}", "Use a ZoneInfo")
    return time.isoformat(item) + zone + _FOLD * item.fold


def read_time(text: str) -> time:
    clock, _, key = text.removesuffix(_FOLD).partition("[")
    read = time.fromisoformat(clock).replace(fold=int(text.endswith(_FOLD)))
    if key and (zone := _zone(key)) is not None:
        return read.replace(tzinfo=zone)
    if key and read.tzinfo is None:
        raise ValueError("an unknown time zone, and no offset")
    return read


def write_timedelta(item: timedelta) -> str:
    """ISO 8601, as in `P1DT30S`."""
    try:
        return str(msgspec.to_builtins(timedelta(item.days, item.seconds, item.microseconds)))
    except OverflowError:  # pandas' own kind reaches further.
        raise cannot_cross("a span of over 999,999,999 days", "Pass it as a number") from None


def read_timedelta(text: str) -> timedelta:
    return msgspec.convert(text, timedelta)


def write_fraction(item: Fraction) -> str:
    if abs(item.numerator) >= LONG or item.denominator >= LONG:
        raise cannot_cross("a Fraction of over 4,299 digits", "Shorten it with limit_denominator()")
    return f"{item.numerator:d}/{item.denominator:d}"


def read_fraction(text: str) -> Fraction:
    if (found := re.fullmatch(_FRACTION, text)) is None:
        raise ValueError("not a fraction")
    return Fraction(int(found[1]), int(found[2]))


def iso_text(item: date | time | timedelta) -> str | None:
    """ISO 8601, or None for a time whose zone or fold that would lose."""
    if isinstance(item, timedelta):
        return write_timedelta(item)
    if isinstance(item, time) and (item.fold or (item.tzinfo is not None and item.utcoffset() is None)):
        return None
    return item.isoformat()


def _zone_suffix(item: datetime | time) -> str:
    key = getattr(item.tzinfo, "key", None)
    return f"[{key}]" if isinstance(key, str) else ""


def _zone(key: str) -> tzinfo | None:
    from zoneinfo import ZoneInfo, available_timezones

    key = key.removesuffix("]")
    if _known_zones and key not in _known_zones:
        return None
    try:
        return ZoneInfo(key)
    except (KeyError, ValueError, OSError):  # A search that fails is slow, so there is only ever one.
        _known_zones.update({"UTC"}, available_timezones())
        return None
