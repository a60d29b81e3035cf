"""One self-contained HTML page for a session and its children, or for a folder of sessions."""

import base64
import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import jinja2

from coderuntime.audit import display, highlight
from coderuntime.audit.calls import CallView, walk
from coderuntime.audit.findings import Finding, describe, find
from coderuntime.audit.locating import ignore, log_of
from coderuntime.audit.sessions import SessionSummary, summarise
from coderuntime.audit.steps import LogStep
from coderuntime.audit.timeline import ECHOED, step_of
from coderuntime.audit.verify import Verdict, verify_log
from coderuntime.core.journal.cipher import GivenSecret, Secret
from coderuntime.core.journal.reader import Record
from coderuntime.core.journal.store import StoredLog
from coderuntime.pictures import data_url
from coderuntime.stores.opening import log_at

Named = str | os.PathLike[str] | StoredLog

_ASSETS = Path(__file__).with_name("assets")
# Past these a browser crawls. The page says what it left out, and keeps what a finding points at.
_MOST_STEPS = 25_000
_MOST_FINDINGS = 200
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
    findings: list[Finding] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    files: set[str] = field(default_factory=set)
    blocks: list[_Block] = field(default_factory=list)
    left_out: int = 0


def render_report(
    log: Named | Iterable[Named], key: bytes | None = None, *, secret: GivenSecret = None
) -> str:
    """The report for a log, or several, with the child sessions that they started.

    `key` checks the MACs, and `secret` opens encrypted values.
    """
    named = log if isinstance(log, Iterable) and not isinstance(log, (str, os.PathLike)) else [log]
    unlocking = Secret.read(secret)
    logs = [log_at(each, unlocking) for each in named]
    sessions = list(_survey(logs, key))
    room, picture_room = _MOST_STEPS, _PictureRoom()
    ranked = sorted(sessions, key=lambda each: min((f.severity for f in each.findings), default="none"))
    for session in ranked:
        if room > 0:
            room -= _lay_out(session, room, picture_room)
    findings = [(session, finding) for session in sessions for finding in session.findings]
    findings.sort(key=lambda pair: (pair[1].severity != "high", pair[1].kind == "refused"))
    return _template().render(
        sessions=sessions,
        main=sessions[0] if len(logs) == 1 else None,
        anchors={id(session): f"s{number}" for number, session in enumerate(sessions, 1)},
        drawn={session.summary.session: session for session in sessions if session.blocks},
        findings=findings[:_MOST_FINDINGS],
        findings_in_all=len(findings),
        counts=sum((session.counts for session in sessions), Counter[str]()),
        files=len(set[str]().union(*(session.files for session in sessions))),
        key_given=key is not None,
        csp=content_security_policy(),
        style=_asset("report.css"),
        script=_asset("report.js"),
    )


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


def _survey(logs: list[StoredLog], key: bytes | None) -> Iterator[_Session]:
    queue, seen = list(logs), set(logs)
    for log in queue:
        session = _Session(log, summarise(log), verify_log(log, key))
        session.findings = find(_counted(session))
        if not (verdict := session.verdict).ok:
            text = display.shown(f"Line {verdict.line}: " * bool(verdict.line) + f"{verdict.detail}.")
            session.findings.insert(0, Finding("verify", "high", "The log does not verify", text))
        elif verdict.status in ("torn", "unfinished"):
            gap = "a torn last line, as after a crash" if verdict.status == "torn" else verdict.detail
            session.findings.append(Finding("verify", "medium", "Session unfinished", f"The log has {gap}."))
        elif verdict.status == "pruned":
            session.findings.append(Finding("verify", "medium", "Partly pruned", "Some values are gone."))
        for name in session.summary.children:
            if (child := log_of(log.store, name)) is None:
                text = f"The log of the child session {display.shown(name, 200)} is not in this folder."
                session.findings.append(Finding("child", "medium", "Child log missing", text))
            elif child not in seen:
                seen.add(child)
                queue.append(child)
        yield session


def _counted(session: _Session) -> Iterator[Record | CallView]:
    for item in walk(session.log, ignore):
        if isinstance(item, CallView):
            session.counts.update(_tags(item))
            session.files.update(str(file.get("path")) for file in item.files if not file.get("staged"))
        elif item.event == "stage.start" and item.text("operation") == "commit":
            session.files.update(
                str(file.get("path")) for file in display.as_dicts(display.field(item, "files"))
            )
        yield item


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
    cited = {record for finding in session.findings[:_MOST_FINDINGS] for record in finding.records}
    runs: dict[int | None, _Block] = {}
    block: _Block | None = None
    used = 0
    for item in walk(session.log, ignore):
        record = item.start if isinstance(item, CallView) else item
        if record.event in ECHOED:
            continue
        if used >= room and record.line not in cited:
            session.left_out += 1
            continue
        used += 1
        step = step_of(item)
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
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "code_lines": highlight.code_lines,
        "count": display.count,
        "describe": describe,
        "diff_lines": highlight.diff_lines,
        "duration": display.duration,
        "grouped": "{:,}".format,
        "identity": id,
        "moment": display.moment,
        "shown": display.shown,
    }
    return environment.from_string(_asset("report.html"))
