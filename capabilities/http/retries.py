"""When a request that was turned away is worth sending again. No I/O."""

import random
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

BUSY = (429, 503)
_FIRST_SECONDS = 0.25


def pause(headers: Mapping[str, str], retried: int) -> float:
    """The seconds to wait: what `Retry-After` says, or else twice as long as the last time."""
    asked = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", asked):
        return float(asked)
    if until := _date(asked):  # By the server's own clock, which may differ from ours.
        return max((until - (_date(headers.get("date", "")) or datetime.now(UTC))).total_seconds(), 0)
    # The calls of a `.map` that were turned away together should not come back together.
    return _FIRST_SECONDS * 2.0 ** min(retried, 10) * random.uniform(1, 1.5)


def _date(text: str) -> datetime | None:
    try:
        found = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return found if found.tzinfo else found.replace(tzinfo=UTC)
