"""Read the logs, give each to the detectors, and rank what they find. Nothing is stored."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from coderuntime.audit.calls import CallView, walk
from coderuntime.audit.display import count, shown
from coderuntime.audit.findings import conduct
from coderuntime.audit.findings.approvers import Approvers
from coderuntime.audit.findings.carriers import Carriers
from coderuntime.audit.findings.finding import HIGH, Finding, Findings, Mark, rank
from coderuntime.audit.findings.flows import Flows
from coderuntime.audit.findings.leaks import discount_constants
from coderuntime.audit.findings.marks import read_marks
from coderuntime.audit.findings.people import Delivery, gatherers
from coderuntime.audit.findings.splitting import Splitting
from coderuntime.audit.locating import exists, ignore, log_of
from coderuntime.audit.seal import verify_entry
from coderuntime.audit.verify import Verdict, verify_log
from coderuntime.core.journal.cipher import WrongSecret
from coderuntime.core.journal.reader import Record, read
from coderuntime.core.journal.store import Store, StoredLog

OwnFindings = Callable[[Sequence[StoredLog], list[Finding]], Iterable[Finding]]
"""A reviewer's own detector. It gets the logs, and what was found in them."""

_GAPS = {
    "damaged": "are damaged, so what they say can't be relied on",
    "locked": "are encrypted and were not opened, so their resources and values were not examined",
    "digests": "hold only digests, so their values and amounts were not examined",
    "erased": "have values that were erased or pruned, and so were not examined",
    "large": "have values too large or too many to examine in full",
}
_FAMILIAR = 10


@dataclass(frozen=True, slots=True)
class Review:
    """`findings` has the open ones and then the handled ones. `gaps` says what could not be examined."""

    findings: list[Finding]
    gaps: list[str]
    verdicts: dict[StoredLog, Verdict]

    @property
    def open(self) -> list[Finding]:
        return [each for each in self.findings if not each.handled]

    @property
    def tally(self) -> str:
        """How many of the open ones have each severity."""
        return ", ".join(
            f"{n:,} {level}" for level, n in Counter(each.severity for each in self.open).items()
        )


class _Followed(NamedTuple):
    findings: list[Finding]
    deliveries: list[Delivery]
    recipients: tuple[str, ...]


def review(
    logs: Sequence[StoredLog],
    key: bytes | None = None,
    own: OwnFindings | None = None,
    *,
    whole: bool = False,
    discreet: bool = False,
) -> Review:
    """The findings in these logs. `key` checks their MACs, and those of the marks on handled findings.

    `whole` says that they are all that their store has, which makes its other logs part of the review.
    `discreet` is for a reader who may know of these logs alone. A mark may be about others, so that reader
    learns only that a finding was handled.
    """
    stores = list({log.store: None for log in logs})
    secret = stores[0].secret if stores else None
    cipher = secret.cipher("findings") if secret else None
    survey = _Survey(Findings(cipher), key)
    for log in logs:
        survey.read(log)
    survey.finish()
    gaps = [*survey.gaps(), *(gap for store in stores if whole for gap in _pruned(store))]
    marks: dict[str, Mark] = {}
    for store in stores:
        if not exists(log := store.review_log()):
            continue
        if not (verdict := verify_entry(log, None)).ok:  # Then no mark can be trusted to hide anything.
            if not discreet:
                survey.verdicts[log] = verdict
                survey.found.extend(conduct.of_verdict(verdict, "", log.size()))
            continue
        found, unsigned = read_marks(store, key)
        marks |= found
        if unsigned and not discreet:
            gaps.append(f"{log.name} has {count(unsigned, 'mark')} that this key did not sign.")
    findings = survey.found.ranked()
    if own is not None:
        (more := Findings(cipher)).extend(own(logs, findings))
        findings += more.ranked()
    for finding in findings:
        finding.mark = mark = marks.get(finding.id)
        if mark and discreet:
            finding.mark = replace(mark, by="", reason="") if finding.handled else None
    return Review(sorted(findings, key=lambda each: (each.handled, rank(each))), gaps, survey.verdicts)


class _Survey:
    def __init__(self, found: Findings, key: bytes | None) -> None:
        self.found, self._key = found, key
        self.verdicts: dict[StoredLog, Verdict] = {}
        self._carriers, self._splitting, self._approvers = Carriers(), Splitting(), Approvers()
        self._followed: dict[StoredLog, _Followed] = {}
        self._parents: dict[StoredLog, StoredLog] = {}
        self._gaps: dict[str, dict[str, None]] = {name: {} for name in _GAPS}

    def read(self, log: StoredLog) -> None:
        flows, watch, started = Flows(self._carriers, log), conduct.Conduct(self.found), ""
        for item in walk(log, ignore):
            if isinstance(item, CallView):
                watch.call(item, flows.call(item))
                self._splitting.call(item)
                continue
            started = started or item.text("ts")
            for detector in (flows, watch, self._splitting, self._approvers):
                detector.record(item)
            if item.event == "session.start":
                self._note_values(item)
            elif item.event == "session.child":
                if child := log_of(log.store, item.text("child")):
                    self._parents.setdefault(child, log)
                else:
                    self.found.add(conduct.missing_child(item))
        watch.finish()
        self._keep(log, flows)
        self.verdicts[log] = verdict = verify_log(log, self._key)
        if verdict.status != "intact":
            self.found.extend(
                conduct.of_verdict(verdict, started, 0 if verdict.status == "unreadable" else log.size())
            )
        for gap, holds in (
            ("damaged", not verdict.ok),
            ("erased", verdict.erased or verdict.status == "pruned"),
        ):
            if holds:
                self._gaps[gap][log.session] = None

    def finish(self) -> None:
        self._follow_again()
        followed = self._followed.values()
        leaks = [finding for each in followed for finding in each.findings]
        discount_constants(leaks)
        leaks += gatherers(delivery for each in followed for delivery in each.deliveries)
        usual = Counter(recipient for each in followed for recipient in each.recipients)
        for finding in leaks:
            if finding.score >= HIGH and usual[finding.recipient] >= _FAMILIAR:
                finding.score = max(finding.score - 10, HIGH)
                finding.evidence.append("Many other sessions sent harmless things to this recipient.")
        self.found.extend([*leaks, *self._splitting.findings(), *self._approvers.findings()])

    def gaps(self) -> Iterator[str]:
        for name, sessions in self._gaps.items():
            if sessions:
                some = ", ".join(shown(each, 80) for each in list(sessions)[:3]) + ", …" * (len(sessions) > 3)
                yield f"Logs that {_GAPS[name]}: {len(sessions):,} ({some})."
        if self.found.left_out:
            yield f"There were too many findings to keep, so {self.found.left_out:,} are left out."

    def _note_values(self, start: Record) -> None:
        if start.text("values") == "digests":
            self._gaps["digests"][start.log.session] = None
        try:
            start.cipher()
        except WrongSecret:
            self._gaps["locked"][start.log.session] = None

    def _keep(self, log: StoredLog, flows: Flows) -> None:
        flows.finish()
        grave = {each.recipient for each in flows.findings if each.score >= HIGH}
        harmless = flows.recipients - grave - {each.recipient for each in flows.deliveries}
        self._followed[log] = _Followed(list(flows.findings), flows.deliveries, tuple(harmless))
        if flows.overflowed or flows.findings.left_out:
            self._gaps["large"][log.session] = None

    def _follow_again(self) -> None:
        """Follow a parent and its children as one, and whoever read a file before we knew what was in it."""
        roots = {log: self._root(log) for log in self._parents if log in self.verdicts}
        families: dict[StoredLog, list[StoredLog]] = {}
        for log, root in roots.items():
            if log != root:
                families.setdefault(root, [root]).append(log)
                self._followed.pop(log, None)
        order = {log: at for at, log in enumerate(self.verdicts)}
        stale = self._carriers.stale
        stale.update(families)
        while stale:
            due = {roots.get(log, log) for log in order if log in stale}
            stale.clear()
            for root in sorted(due, key=order.__getitem__):
                flows = Flows(self._carriers, root)
                walks = (walk(log, ignore) for log in families.get(root, [root]))
                for item in heapq.merge(*walks, key=_time):
                    flows.call(item) if isinstance(item, CallView) else flows.record(item)
                self._keep(root, flows)

    def _root(self, log: StoredLog) -> StoredLog:
        root, seen = log, {log}
        while (parent := self._parents.get(root)) is not None:
            if parent in seen:  # Only forged logs are each other's parents.
                return log
            seen.add(root := parent)
        return root


def _time(item: Record | CallView) -> str:
    return (item.start if isinstance(item, CallView) else item).text("ts")


def _pruned(store: Store) -> Iterator[str]:
    if removed := len({record.text("removed") for record in read(store.prune_log(), ignore)}):
        yield f"Logs that were pruned, so that data which they passed on can't be followed: {removed:,}."
