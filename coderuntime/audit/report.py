"""One self-contained HTML page for a session and its children, or for a folder of sessions."""

import base64
import hashlib
import math
import os
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import jinja2
from markupsafe import Markup

from coderuntime.audit import display, highlight
from coderuntime.audit.calls import CallView, walk
from coderuntime.audit.findings import Finding, Place, review
from coderuntime.audit.findings.finding import anchor_of
from coderuntime.audit.findings.survey import OwnFindings
from coderuntime.audit.locating import ignore, log_of
from coderuntime.audit.sessions import SessionSummary, summarise
from coderuntime.audit.steps import LogStep
from coderuntime.audit.timeline import ECHOED, step_of
from coderuntime.audit.verify import Verdict
from coderuntime.core.journal.cipher import GivenSecret, Secret
from coderuntime.core.journal.reader import Record
from coderuntime.core.journal.store import StoredLog
from coderuntime.pictures import data_url
from coderuntime.stores.opening import log_at

Named = str | os.PathLike[str] | StoredLog

_ASSETS = Path(__file__).with_name("assets")
# Past these a browser crawls. The page says what it left out, and keeps what a finding points at.
_MOST_STEPS = 25_000
_MOST_FINDINGS, _MOST_LINKS, _MOST_ROWS = 200, 6, 300
# The page for more than a few sessions stays small enough to send. Each has a whole report of its own.
_FEW_SESSIONS, _MOST_BYTES, _STEPS_EACH, _LINK_BYTES = 50, 1_800_000, 150, 700
_MOST_PICTURES, _MOST_PICTURE_CHARS = 500, 40_000_000


@dataclass(slots=True)
class _Row:
    step: LogStep
    tags: str
    images: list[str]
    """Data URLs. An empty one stands for a picture that the page had no room for."""


@dataclass(slots=True)
class _PictureRoom:
    count: int = _MOST_PICTURES
    chars: int = _MOST_PICTURE_CHARS

    def take(self, record: Record) -> list[str]:
        if record.event not in ("run.end", "run.pause") or "outputs" not in record.fields:
            return []
        urls = []
        for url in map(data_url, display.pictures_of(record)):
            self.count, self.chars = self.count - 1, self.chars - len(url)
            urls.append(url if min(self.count, self.chars) >= 0 else "")
        return urls


@dataclass(slots=True)
class _Block:
    """A run with all that happened in it, or, with no `start`, the steps between two runs."""

    start: LogStep | None = None
    end: LogStep | None = None
    rows: list[_Row] = field(default_factory=list)
    calls_at: Counter[int | None] = field(default_factory=Counter)


@dataclass(slots=True)
class _Session:
    log: StoredLog
    summary: SessionSummary
    verdict: Verdict
    number: int
    """Its place among the report's sessions, by which older links name it."""
    discreet: bool
    cited: set[int] = field(default_factory=set)
    counts: Counter[str] = field(default_factory=Counter)
    files: set[str] = field(default_factory=set)
    blocks: list[_Block] = field(default_factory=list)
    left_out: int = 0
    timeline: str = ""


def render_report(
    log: Named | Iterable[Named], key: bytes | None = None, *, secret: GivenSecret = None
) -> str:
    """The report for a log, or several, with the child sessions that they started.

    `key` checks the MACs, and `secret` opens encrypted values.
    """
    named = log if isinstance(log, Iterable) and not isinstance(log, (str, os.PathLike)) else [log]
    unlocking = Secret.read(secret)
    return report_of([log_at(each, unlocking) for each in named], key)


def report_of(
    logs: Sequence[StoredLog],
    key: bytes | None,
    own: OwnFindings | None = None,
    *,
    whole: bool = False,
    discreet: bool = False,
) -> str:
    """It leads with the findings that `review` gives for the same arguments.

    With `discreet`, it also leaves out the rules that are for other labels than a session's own.
    """
    summaries = _with_children(logs)
    done = review(list(summaries), key, own, whole=whole, discreet=discreet)
    sessions = [
        _counted(_Session(log, each, done.verdicts[log], number, discreet))
        for number, (log, each) in enumerate(summaries.items(), 1)
    ]
    listed = [(finding, _links(finding)) for finding in done.findings[:_MOST_FINDINGS]]
    ranked = _by_need(sessions, listed)
    rows = _MOST_ROWS

    def page() -> str:
        return _template("report.html").render(
            sessions=sessions,
            rows=sessions if len(sessions) <= _FEW_SESSIONS else ranked[:rows],
            main=sessions[0] if len(logs) == 1 else None,
            timelines=[
                each for each in (ranked if len(sessions) > _FEW_SESSIONS else sessions) if each.timeline
            ],
            drawn={each.log.session for each in sessions if each.timeline},
            findings=listed,
            review=done,
            counts=sum((session.counts for session in sessions), Counter[str]()),
            files=len(set[str]().union(*(session.files for session in sessions))),
            key_given=key is not None,
            csp=content_security_policy(),
            style=_asset("report.css"),
            script=_asset("report.js"),
        )

    if len(sessions) <= _FEW_SESSIONS:
        _draw(ranked, _MOST_STEPS, math.inf)
        return page()
    while (room := _MOST_BYTES - len(page().encode(errors="replace"))) < _MOST_BYTES / 2 and rows:
        del listed[(len(listed) + 1) // 2 :]
        rows //= 2
    _draw(ranked[:_MOST_ROWS], _STEPS_EACH, room - _LINK_BYTES * len(listed))
    return page()


@cache
def content_security_policy() -> str:
    """Lets the page use its own style, script and images, and load or send nothing. It carries this too."""
    style, script = (
        base64.b64encode(hashlib.sha256(_asset(name).encode()).digest()).decode()
        for name in ("report.css", "report.js")
    )
    return (
        f"default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )


def _with_children(logs: Sequence[StoredLog]) -> dict[StoredLog, SessionSummary]:
    queue, summaries = list(logs), {}
    for log in queue:
        if log not in summaries:
            summaries[log] = summarise(log)
            queue += filter(None, (log_of(log.store, name) for name in summaries[log].children))
    return summaries


def _counted(session: _Session) -> _Session:
    for item in walk(session.log, ignore):
        if isinstance(item, CallView):
            session.counts.update(_tags(item))
            session.files.update(str(file.get("path")) for file in item.files if not file.get("staged"))
        elif item.event == "stage.start" and item.text("operation") == "commit":
            session.files.update(
                str(file.get("path")) for file in display.as_dicts(display.field(item, "files"))
            )
    return session


def _links(finding: Finding) -> list[Place]:
    places = finding.places
    return places if len(places) <= _MOST_LINKS else [*places[: _MOST_LINKS - 1], places[-1]]


def _by_need(sessions: list[_Session], listed: list[tuple[Finding, list[Place]]]) -> list[_Session]:
    """Those that the gravest findings link to come first. Each learns which of its lines are linked."""
    by_name, ranks = {each.log.session: each for each in sessions}, dict[str, int]()
    for rank, (_, places) in enumerate(listed):
        for place in (each for each in places if each.session in by_name):
            by_name[place.session].cited.add(place.line)
            ranks.setdefault(place.session, rank)
    return sorted(sessions, key=lambda each: ranks.get(each.log.session, len(listed)))


def _draw(sessions: list[_Session], steps_each: int, bytes_left: float) -> None:
    """Give timelines to as many as fit. One that is too long keeps only the steps that findings cite."""
    steps, pictures, drawn = _MOST_STEPS, _PictureRoom(), []
    pictures.chars = int(min(pictures.chars, bytes_left / 20))
    for session in sessions:
        for room in (min(steps, steps_each), 0):
            if bytes_left < 5000 or (room <= 0 and not session.cited):
                break
            steps -= _lay_out(session, room, pictures)
            size = len(_timeline(session, {}, True).encode(errors="replace"))
            if size <= bytes_left / (4 if room else 1):
                bytes_left -= size + 100
                drawn.append(session)
                break
    names = {each.log.session for each in drawn}
    for session in drawn:
        session.timeline = _timeline(session, names, len(sessions) > 1)


def _timeline(session: _Session, drawn: Container[str], headed: bool) -> str:
    return Markup(_template("timeline.html").render(session=session, drawn=drawn, headed=headed))


def _tags(item: Record | CallView) -> list[str]:
    """The filters that show an item."""
    if isinstance(item, Record):
        family = item.event.partition(".")[0]
        return [{"approval": "approvals", "stage": "files", "agent": "model"}.get(family, family)]
    tags = {
        "calls": True,
        "refused": item.refused,
        "failed": item.status in ("error", "invalid", "unknown"),
        "approvals": item.decision == "ask",
        "files": bool(item.files),
        "effects": item.start.text("effect") in ("write", "external"),
    }
    return [tag for tag, holds in tags.items() if holds]


def _lay_out(session: _Session, room: int, picture_room: _PictureRoom) -> int:
    """Fill in the session's blocks with about `room` steps, and say how many that took."""
    session.blocks, session.left_out = [], 0
    runs: dict[int | None, _Block] = {}
    block: _Block | None = None
    used = 0
    for item in walk(session.log, ignore):
        record = item.start if isinstance(item, CallView) else item
        if record.event in ECHOED:
            continue
        if used >= room and record.line not in session.cited:
            session.left_out += 1
            continue
        used += 1
        step = step_of(item, session.summary.labels if session.discreet else None)
        if step.event == "run.start":
            session.blocks.append(block := _Block(step))
            runs[step.run] = block
            continue
        if block is None:
            session.blocks.append(block := _Block())
        home = runs.get(step.run, block) if isinstance(item, CallView) else block
        tags = _tags(item)
        if isinstance(item, CallView):
            home.calls_at[step.line] += 1
            if record.event == "approval.request":  # The request's own step has this anchor.
                step.record = -step.record
        elif step.tone == "bad":
            tags.append("refused" if step.event == "approval.decision" else "failed")
        home.rows.append(_Row(step, " ".join(tags), picture_room.take(record)))
        if step.event in ("run.end", "run.pause"):
            block.end = step
        if step.event == "run.end":
            block = None
    return used


@cache
def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


@cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "anchor": anchor_of,
        "code_lines": highlight.code_lines,
        "count": display.count,
        "diff_lines": highlight.diff_lines,
        "duration": display.duration,
        "grouped": "{:,}".format,
        "moment": display.moment,
        "shown": display.shown,
    }
    return environment.get_template(name)
