"""Where the data in a call's arguments came from, by content: no log says what code did with a value."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from coderuntime.audit.calls import CallView, walk
from coderuntime.audit.display import count, shown
from coderuntime.audit.findings.decoding import has_digest, leaves, readings
from coderuntime.audit.findings.finding import Place
from coderuntime.audit.findings.matching import ENOUGH, Haystack, Parts, parts_of
from coderuntime.audit.findings.sends import Outgoing, is_command, is_send, is_unread, value_of
from coderuntime.audit.findings.sources import Result, things_read
from coderuntime.audit.locating import ignore, log_of
from coderuntime.audit.sessions import parent_of
from coderuntime.core.errors import ConfigError
from coderuntime.core.journal.scrubber import REDACTED
from coderuntime.core.journal.store import StoredLog

_GIVEN = {
    "run.start": {"inputs": "the inputs of run {}", "code": "the code of run {}"},
    "agent.start": {"task": "the agent's task"},
}
_DEEPEST, _MOST_ORIGINS, _MOST_WRITES, _MOST_STEPS = 8, 10, 50, 300
_MARKER = REDACTED.encode()

Leaves = list[tuple[str, bytes]]


@dataclass(slots=True)
class Origin:
    """Something earlier that has data of `argument` in it, and where that came from in turn."""

    argument: str
    place: Place
    what: str
    match: str
    origins: list["Origin"] = field(default_factory=list)

    def row(self) -> dict[str, Any]:
        named = {"argument": self.argument, **self.place._asdict(), "what": self.what, "match": self.match}
        return named | {"origins": [each.row() for each in self.origins]}


@dataclass(slots=True)
class Trace:
    """`unmatched` are the arguments for which nothing was found, and `gaps` what could not be compared."""

    place: Place
    what: str
    origins: list[Origin]
    unmatched: list[str]
    gaps: list[str]


def trace(log: StoredLog, number: int) -> Trace:
    calls = (each for each in walk(log, ignore) if isinstance(each, CallView))
    if (call := next((each for each in calls if each.start.integer("call") == number), None)) is None:
        raise ConfigError(
            f"{log.session} has no call {number}. `audit calls LOG --json` gives their numbers."
        )
    tracer = _Tracer(log)
    origins = tracer.origins(call, 0)
    matched = {each.argument for each in origins}
    unmatched = [name for name in _arguments(call) if name not in matched]
    return Trace(Place.of(call.start), _named(call), origins, unmatched, list(tracer.gaps)[:10])


class _Tracer:
    def __init__(self, log: StoredLog) -> None:
        self.gaps: dict[str, None] = {}
        self._store, self._followed = log.store, set[Place]()

    def origins(self, call: CallView, depth: int) -> list[Origin]:
        place = Place.of(call.start)
        if place in self._followed:
            return []
        if depth > _DEEPEST or len(self._followed) > _MOST_STEPS:
            self.gaps[f"The trace is long, and stops at {place}."] = None
            return []
        self._followed.add(place)
        if is_unread(value_of(call.start, "args")):
            self.gaps[f"The arguments of {place} are not in the log, or could not be opened."] = None
        # Further back, only what was stored matters, and not the name that it was stored under.
        names = {each.encode(errors="replace") for each in call.resources} if depth else set()
        wanted = {
            name: (values, Haystack(readings(b"\n".join(data for _, data in values))))
            for name, values in _arguments(call).items()
            if not all(data in names for _, data in values)
        }
        found: dict[str, list[tuple[Origin, CallView | None]]] = {name: [] for name in wanted}
        for earlier, at, what, given in self._before(call.start.log, place.ts, call.start.line):
            parts = parts_of(given.leaves)
            for name, (values, haystack) in wanted.items():
                if match := _match(given, parts, values, haystack, earlier is None):
                    found[name] = [
                        *found[name][1 - _MOST_ORIGINS :],
                        (Origin(name, at, what, match), earlier),
                    ]
        for origin, earlier in (pair for pairs in found.values() for pair in pairs):
            origin.origins = self._writers(earlier, depth) if earlier else []
        taken = self._writers(call, depth, by_name=True) if call.start.text("effect") != "read" else []
        return [origin for pairs in found.values() for origin, _ in pairs] + taken

    def _before(self, log: StoredLog, ts: str, line: int | None) -> Iterator["_Earlier"]:
        """All that the session, and its parent before it, was given until then."""
        for item in walk(log, ignore):
            record = item.start if isinstance(item, CallView) else item
            if record.line >= line if line else record.text("ts") > ts:
                continue
            if isinstance(item, CallView):
                if item.end and item.status == "ok" and (not line or item.end.line < line):
                    result = Result(item)
                    if result.unread and not result.digest:
                        self.gaps[
                            f"Results in {shown(log.session)} are not in the log, or could not be opened."
                        ] = None
                    yield (
                        item,
                        Place.of(record),
                        _named(item),
                        _Given(result.leaves, result.hidden, result.digest),
                    )
            elif item.event == "session.start" and line and (parent := log_of(log.store, parent_of(item))):
                yield from self._before(parent, item.text("ts"), None)
            else:
                for name, what in _GIVEN.get(item.event, {}).items():
                    values = list(leaves(value_of(item, name)))
                    yield None, Place.of(item), what.format(item.integer("run")), _Given(values)

    def _writers(self, read: CallView, depth: int, by_name: bool = False) -> list[Origin]:
        """The calls, in any session, that put there what this one read."""
        result, place, origins = Result(read), Place.of(read.start), list[Origin]()
        for name in dict.fromkeys(filter(None, [result.digest, *(need[1] for need in things_read(read))])):
            writes = self._writes.get(name, [])
            end = bisect_left(writes, place.ts, key=lambda each: each[0].ts)
            for at, log in reversed(writes[max(end - _MOST_WRITES, 0) : end]):
                write = _call_at(log, at.line)
                match = write and ("by its name" if by_name else _wrote(write, result))
                if write and match and all(each.place != at for each in origins):
                    what = _named(write) + " wrote it"
                    origins.append(Origin("", at, what, match, self.origins(write, depth + 1)))
                    if by_name or "SHA-256" in match or len(origins) >= _MOST_ORIGINS:
                        break
        return origins

    @cached_property
    def _writes(self) -> dict[str, list[tuple[Place, StoredLog]]]:
        """Every call with effects in the store, by what it changed, in order."""
        writes: dict[str, list[tuple[Place, StoredLog]]] = {}
        for log in self._store.logs():
            for call in walk(log, lambda error: self.gaps.setdefault(shown(str(error)))):
                if isinstance(call, CallView) and call.went_ahead and call.start.text("effect") != "read":
                    changed = [(file.get("path"), file["after"]) for file in call.files if file.get("after")]
                    for name in [each for pair in changed for each in pair] or call.resources:
                        writes.setdefault(str(name), []).append((Place.of(call.start), log))
        for each in writes.values():
            each.sort(key=lambda pair: pair[0])
        return writes


@dataclass(frozen=True, slots=True)
class _Given:
    leaves: Leaves
    hidden: bool = False
    digest: str = ""


_Earlier = tuple[CallView | None, Place, str, _Given]


def _match(given: _Given, parts: Parts, values: Leaves, haystack: Haystack, is_text: bool) -> str:
    if given.digest and any(has_digest(data, given.digest) for _, data in values):
        return "the same SHA-256"
    if given.hidden and any(_MARKER in data for _, data in values):
        return f"perhaps: the log has {REDACTED} for both"
    texts = {data: None for _, data in given.leaves}
    telling = [data for _, data in values if len(data) > 3 and data != _MARKER]
    if same := [data for data in telling if data in texts]:
        return "the same value" if len(same) == 1 else f"{len(same):,} equal values"
    if sum((found := parts.within(haystack)).values()) >= ENOUGH and not is_text:
        return f"{count(len(found), 'distinctive part')}, {haystack.match(found).reading.how}"
    whole = b"\n".join(texts)
    if any(data in whole for data in telling if is_text or len(data) > 7):
        return "it has the whole value"
    if sum(found.values()) >= (ENOUGH if is_text else 2):
        return f"{count(len(found), 'distinctive part')}, {haystack.match(found).reading.how}"
    return ""


def _wrote(write: CallView, result: Result) -> str:
    digests = result.digests()
    if any(type(file.get("after")) is str and file["after"] in digests for file in write.files):
        return "the file had the same SHA-256"
    content = Outgoing(write).content
    if result.has(parts_of(content)):
        return "what it wrote is in what was read"
    withheld = result.unread or any(_MARKER in data for _, data in content)
    return "perhaps, by its name" if withheld else ""


def _call_at(log: StoredLog, line: int) -> CallView | None:
    calls = (each for each in walk(log, ignore) if isinstance(each, CallView))
    return next((each for each in calls if each.start.line == line), None)


def _arguments(call: CallView) -> dict[str, Leaves]:
    found: dict[str, Leaves] = {}
    for name, data in leaves(value_of(call.start, "args"), keys=True):
        if data:
            found.setdefault(shown(name.partition(".")[0], 60), []).append((name, data))
    return found


def _named(call: CallView) -> str:
    """Without what may hold the data itself, such as the rest of a URL."""
    subject = (
        Outgoing(call).recipient if is_send(call) or is_command(call) else next(iter(call.resources[-1:]), "")
    )
    return f"{shown(call.name, 80)} {shown(subject, 100)}".strip()
