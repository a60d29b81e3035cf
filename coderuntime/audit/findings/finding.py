"""A finding, and the rule by which findings fold together and are ranked."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

from coderuntime.audit.display import count, shown
from coderuntime.core.journal.cipher import Cipher
from coderuntime.core.journal.reader import Record

Severity = Literal["high", "medium", "low"]
HIGH, MEDIUM = 60, 25
"""The least score of each severity. Scores run from 0 to 100."""

_PATTERNS = ("split", "customers", "approver")  # Each is made of many calls, which its text counts.
_MOST_PLACES, _MOST_EVIDENCE, _MOST_FINDINGS = 1000, 5, 50_000


class Place(NamedTuple):
    """A line of a session's log. Line 0 stands for the session as a whole."""

    ts: str
    session: str
    line: int = 0
    call: int | None = None

    @classmethod
    def of(cls, record: Record) -> "Place":
        return cls(record.text("ts"), record.log.session, record.line, record.integer("call"))

    @property
    def anchor(self) -> str:
        """Its id in a report. That does not depend on which other sessions the report has."""
        return anchor_of(self.session) + f".{self.line}" * bool(self.line)

    def __str__(self) -> str:
        where = f" call {self.call}" if self.call else f" log line {self.line}" * bool(self.line)
        return shown(self.session, 200) + where


@dataclass(frozen=True, slots=True)
class Mark:
    """Who handled a finding and why, with how far it had got by then."""

    by: str
    reason: str
    ts: str
    times: int
    latest: str
    score: int


@dataclass(slots=True)
class Finding:
    """Its texts are masked and visible, and hold none of the data that it is about.

    `about` is whatever else tells it from others of its kind. `mark` is the last that a reviewer left.
    """

    kind: str
    score: int
    title: str
    text: str
    places: list[Place]
    resource: str = ""
    recipient: str = ""
    approver: str = ""
    about: str = ""
    evidence: list[str] = field(default_factory=list)
    times: int = 1
    id: str = ""
    mark: Mark | None = None
    blob: int = 0
    """The hash of the unreadable data that was sent, where the finding rests on that alone."""

    @property
    def severity(self) -> Severity:
        return "high" if self.score >= HIGH else "medium" if self.score >= MEDIUM else "low"

    @property
    def sessions(self) -> list[str]:
        return list(dict.fromkeys(place.session for place in self.places))

    @property
    def latest(self) -> str:
        return max(place.ts for place in self.places)

    @property
    def handled(self) -> bool:
        """A finding that has grown since its mark is open again."""
        if (mark := self.mark) is None:
            return False
        return self.times <= mark.times and self.latest <= mark.latest and self.score <= mark.score

    @property
    def sentence(self) -> str:
        repeated = self.times > 1 and self.kind not in _PATTERNS
        return self.text + f" ({count(self.times, 'time')} in all)" * repeated

    @property
    def standing(self) -> str:
        """What a reviewer has said of it, if anything."""
        if (mark := self.mark) is None:
            return ""
        if not mark.by:
            return f"Handled on {shown(mark.ts[:10])}."
        said = f"by {shown(mark.by, 100)} on {shown(mark.ts[:10])}: {shown(mark.reason, 500)}"
        return f"Handled {said}" if self.handled else f"It has grown since it was handled {said}"

    def row(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in ("id", "kind", "severity", "score", "title", "text")},
            **{name: getattr(self, name) or None for name in ("resource", "recipient", "approver")},
            "times": self.times,
            "sessions": self.sessions,
            "calls": [{**place._asdict(), "anchor": place.anchor} for place in self.places],
            "evidence": self.evidence,
            "handled": self.handled,
            "mark": self.mark and asdict(self.mark),
        }


class Findings:
    """Two fold together only if they agree in kind, severity, resource, recipient, approver and `about`."""

    def __init__(self, cipher: Cipher | None = None) -> None:
        self._cipher = cipher
        self._found: dict[tuple[str, ...], Finding] = {}
        self.left_out = 0

    def add(self, new: Finding) -> None:
        key = new.kind, new.severity, new.resource, new.recipient, new.approver, new.about
        if (old := self._found.get(key)) is None:
            if len(self._found) < _MOST_FINDINGS * (3, 2, 1)[(new.score < HIGH) + (new.score < MEDIUM)]:
                self._found[key] = new
            else:
                self.left_out += 1
            return
        old.times += new.times
        old.blob = old.blob if old.blob == new.blob else 0
        if new.score > old.score:
            old.score, old.text = new.score, new.text
        if len(old.places) >= _MOST_PLACES and old.places[-1].session == new.places[-1].session:
            old.places[-1] = new.places[-1]  # Every session stays named, by its latest place.
        else:
            old.places += new.places
        if len(old.evidence) < _MOST_EVIDENCE:
            old.evidence += [each for each in new.evidence if each not in old.evidence]

    def __iter__(self) -> Iterator[Finding]:
        return iter(self._found.values())

    def extend(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.add(finding)

    def ranked(self) -> list[Finding]:
        """Finish them, and give them with the gravest first."""
        for key, finding in self._found.items():
            finding.id = self._id(key)
            finding.places = sorted(set(finding.places))
            finding.resource, finding.recipient, finding.approver = (shown(each, 300) for each in key[2:5])
            finding.about = ""
        return sorted(self._found.values(), key=rank)

    def _id(self, key: tuple[str, ...]) -> str:
        """Ids are stored in clear, so one must not confirm a guess at what a log keeps encrypted."""
        data = json.dumps(key).encode()
        keyed = self._cipher.digest(data) if self._cipher else None
        return (keyed or hashlib.sha256(data).hexdigest())[:12]


def rank(finding: Finding) -> tuple[int, Place, str]:
    return -finding.score, finding.places[-1], finding.id


def anchor_of(session: str) -> str:
    return "s." + quote(session, safe="", errors="replace").replace(".", "%2E")
