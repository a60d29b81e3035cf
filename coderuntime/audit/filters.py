"""Choose calls and sessions by time, label, action, resource and decision."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from coderuntime.audit.calls import Call, read_calls
from coderuntime.audit.reader import OnDamage, read
from coderuntime.audit.sessions import Summary, labels_of
from coderuntime.core.errors import ConfigError
from coderuntime.core.policy.globs import compile_glob
from coderuntime.core.policy.resources import Resources

__all__ = ["Filter", "parse_time"]

DECISIONS = ("allow", "ask", "deny", "invalid")
STATUSES = ("ok", "error", "denied", "invalid", "unknown", "running", "pending", "approved")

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

    def select(self, logs: Iterable[Path], on_damage: OnDamage | None = None) -> Iterator[Call]:
        for log in logs:
            if self.may_hold(log):
                yield from filter(self.takes, read_calls(log, on_damage))

    def may_hold(self, log: Path) -> bool:
        """False if the log's first record rules it out, which saves reading the rest."""
        if self._labels:
            start = next(read(log, lambda error: None), None)
            if start is not None and start.event == "session.start":
                return has_labels(labels_of(start), self._labels)
        return True

    def takes(self, call: Call) -> bool:
        decisions = self._decisions
        return (
            self.spans(call.start.text("ts"))
            and (not self._statuses or call.status in self._statuses)
            and (not decisions or call.decision in decisions or ("deny" in decisions and call.refused))
            and has_labels(call.labels, self._labels)
            and (not self._calls or self._names(call))
            and (self._resources is None or self._touches(self._resources, call))
        )

    def takes_session(self, summary: Summary) -> bool:
        """A session matches a period that it overlaps."""
        overlaps = summary.ended >= self._since and (self._until is None or summary.started < self._until)
        return overlaps and has_labels(summary.labels, self._labels)

    def spans(self, ts: str) -> bool:
        return ts >= self._since and (self._until is None or ts < self._until)

    def _touches(self, patterns: Resources, call: Call) -> bool:
        return any(touches(patterns, call.name, resource) for resource in call.touched)

    def _names(self, call: Call) -> bool:
        """As in a rule, `fs.write` covers `fs.edit`, which performs it."""
        names = {call.name, *(operation for operation, _ in call.needs)}
        return any(matches(name) for matches in self._calls for name in names)


def touches(patterns: Resources, operation: str, resource: str) -> bool:
    with suppress(ValueError):  # A malformed URL is still found by its exact text.
        if patterns.matches((operation, resource), True) or patterns.matches(("", resource), True):
            return True
    return resource in patterns.patterns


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
