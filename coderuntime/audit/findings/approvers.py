"""Approvers who say yes to everything, faster than anyone could read it."""

from collections.abc import Iterator
from itertools import groupby
from statistics import median
from typing import NamedTuple

from coderuntime.audit.display import count, duration, shown
from coderuntime.audit.findings.finding import HIGH, Finding, Place
from coderuntime.audit.findings.splitting import seconds
from coderuntime.core.journal.reader import Record

_QUICK_SECONDS, _FEWEST, _STREAK = 10, 8, 25


class _Answer(NamedTuple):
    place: Place
    yes: bool
    took: float

    @property
    def is_quick_yes(self) -> bool:
        return self.yes and self.took <= _QUICK_SECONDS


class Approvers:
    """Give it each session's records in turn."""

    def __init__(self) -> None:
        self._asked: dict[str, str] = {}
        self._answers: dict[tuple[str, str], list[_Answer]] = {}

    def record(self, record: Record) -> None:
        if record.event == "session.start":
            self._asked.clear()
        elif record.event == "approval.request":
            self._asked[record.text("id")] = record.text("ts")
        elif record.event == "approval.decision" and (asked := self._asked.pop(record.text("id"), None)):
            place, by = Place.of(record), record.text("by")
            answer = _Answer(place, record.fields.get("approved") is True, seconds(place.ts) - seconds(asked))
            self._answers.setdefault((by, "" if by else record.text("channel")), []).append(answer)

    def findings(self) -> Iterator[Finding]:
        for (by, channel), answers in self._answers.items():
            if not (quick := _stamped(sorted(answers))):
                continue
            who = shown(by, 100) or f"An approver with no name ({shown(channel, 40)})"
            took = duration(max(median(each.took for each in quick), 0) * 1000)
            text = f"{who} approved {len(quick):,} of {count(len(answers), 'request')} within seconds."
            refused = sum(not each.yes for each in answers)
            evidence = [f"Half of those took {took} or less. They refused {refused:,} in all."]
            score = HIGH + (min(4 + 2 * len(quick).bit_length(), 20) if by else 1)
            places, title = [each.place for each in quick], "An approver who says yes at once"
            yield Finding("approver", score, title, text, places, "", "", by, channel, evidence, len(quick))


def _stamped(answers: list[_Answer]) -> list[_Answer]:
    """Their quick yeses if nearly all answers are such, or else those that come in a long unbroken run."""
    quick = [each for each in answers if each.is_quick_yes]
    yeses = sum(each.yes for each in answers)
    if len(quick) >= max(_FEWEST, 0.8 * len(answers)) and yeses >= 0.95 * len(answers):
        return quick
    runs = (list(run) for is_quick, run in groupby(answers, lambda each: each.is_quick_yes) if is_quick)
    return [each for run in runs if len(run) >= _STREAK for each in run]
