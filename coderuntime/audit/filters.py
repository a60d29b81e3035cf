"""Choose calls and sessions by time, label, action, resource and decision."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from coderuntime.audit.calls import CallView, walk
from coderuntime.audit.locating import start_of
from coderuntime.audit.sessions import SessionSummary, labels_of, summarise
from coderuntime.core.errors import ConfigError
from coderuntime.core.journal.reader import OnDamage
from coderuntime.core.journal.store import StoredLog
from coderuntime.core.policy import Need
from coderuntime.core.policy.globs import compile_glob
from coderuntime.core.policy.resources import Resources

DECISIONS = ("allow", "ask", "deny", "invalid")
STATUSES = ("ok", "error", "denied", "invalid", "unknown", "running", "pending", "approved", "abandoned")

_PARTICIPLES = {"allowed": "allow", "asked": "ask", "denied": "deny", "refused": "deny"}  # As tables say.
_AGE = re.compile(r"(\d{1,9}(?:\.\d+)?) ?(s|m|min|h|hours?|d|days?|w|weeks?|y|years?)")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800, "y": 31_557_600}
_DATE = re.compile(r"\d{4}-?\d\d-?\d\d")


class Filter:
    """Every kind of condition must hold. Of several calls, resources, decisions or statuses, any will do.

    The decision `deny` takes every refusal, whoever made it. `until` is exclusive.
    """

    def __init__(
        self,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
        labels: Mapping[str, str] | None = None,
        calls: Sequence[str] = (),
        resources: Sequence[str] = (),
        decisions: Sequence[str] = (),
        statuses: Sequence[str] = (),
    ) -> None:
        if since and until and since > until:
            raise ConfigError("--since is later than --until, so nothing could match.")
        decisions = [_PARTICIPLES.get(word, word) for word in decisions]
        for kind, given, known in (("decision", decisions, DECISIONS), ("status", statuses, STATUSES)):
            for unknown in sorted(set(given) - set(known)):
                raise ConfigError(f"There is no {kind} {unknown!r}. Use {', '.join(known)}.")
        self._since = stamp(since) if since else ""
        self._until = stamp(until) if until else None
        self._labels = labels or {}
        names = (name.removeprefix("caps.") for name in calls)
        self._calls = [compile_glob(name if "." in name or "*" in name else f"{name}.*") for name in names]
        self._resources = Resources(resources) if resources else None
        self._decisions = set(decisions)
        self._statuses = set(statuses)
        self.needs_values = bool(resources)
        self.picks_calls = bool(calls or resources or decisions or statuses)

    def select(self, logs: Iterable[StoredLog], on_damage: OnDamage | None = None) -> Iterator[CallView]:
        """The calls, refused and waiting ones included, in the order in which they started."""
        for log in filter(self.may_hold, logs):
            yield from (each for each in walk(log, on_damage) if type(each) is CallView and self.takes(each))

    def may_hold(self, log: StoredLog) -> bool:
        """False if the log's first record rules it out, which saves reading the rest."""
        start = start_of(log) if self._labels else None
        return start is None or has_labels(labels_of(start), self._labels)

    def sessions(self, logs: Iterable[StoredLog]) -> list[StoredLog]:
        narrows = self._since or self._until or self._labels
        return [log for log in logs if not narrows or self.takes_session(summarise(log))]

    def takes(self, call: CallView) -> bool:
        decisions = self._decisions
        return (
            (not self._statuses or call.status in self._statuses)
            and (not decisions or call.decision in decisions or ("deny" in decisions and call.refused))
            and self.spans(call.start.text("ts"))
            and (not self._labels or has_labels(call.labels, self._labels))
            and (not self._calls or self._names(call))
            and (self._resources is None or self._touches(self._resources, call))
        )

    def takes_session(self, summary: SessionSummary) -> bool:
        """A session matches a period that it overlaps."""
        overlaps = summary.ended >= self._since and (self._until is None or summary.started < self._until)
        return overlaps and has_labels(summary.labels, self._labels)

    def spans(self, ts: str) -> bool:
        return ts >= self._since and (self._until is None or ts < self._until)

    def _touches(self, patterns: Resources, call: CallView) -> bool:
        stated = [need for need in call.needs if need[2:]]
        return any(
            touches(patterns, need) for need in (*stated, *((call.name, each) for each in call.touched))
        )

    def _names(self, call: CallView) -> bool:
        """As in a rule, `fs.write` covers `fs.edit`, which performs it."""
        names = {call.name, *(need[0] for need in call.needs)}
        return any(matches(name) for matches in self._calls for name in names)


def touches(patterns: Resources, need: Need) -> bool:
    with suppress(ValueError):  # A malformed URL is still found by its exact text.
        if patterns.matches(need, True) or patterns.matches(("", need[1]), True):
            return True
    return need[1] in patterns.patterns


def has_labels(labels: Mapping[str, str], wanted: Mapping[str, str]) -> bool:
    return all(labels.get(key) == value for key, value in wanted.items())


def parse_time(text: str, *, end: bool = False) -> datetime:
    """An age such as `7d`, or an ISO 8601 time, in UTC unless it says otherwise.

    With `end`, a bare date means the end of that day.
    """
    text = text.strip()
    try:
        if age := _AGE.fullmatch(text):
            return datetime.now(UTC) - timedelta(seconds=float(age[1]) * _SECONDS[age[2][0]])
        moment = datetime.fromisoformat(text.upper())
        moment = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
        return moment + timedelta(days=1) if end and _DATE.fullmatch(text) else moment
    except (ValueError, OverflowError):
        raise ConfigError(
            f"{text!r} is not a time. Give an age (30m, 12h, 7d, 4w, 1y), a date (2026-03-01) "
            "or a time (2026-03-01T09:30+01:00)."
        ) from None


def stamp(moment: datetime) -> str:
    """A time as the log writes it. Such texts sort as their times do."""
    return moment.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
