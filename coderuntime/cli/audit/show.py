"""`audit show`: a session's timeline in the terminal."""

import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated

import typer

from coderuntime.audit.calls import walk
from coderuntime.audit.display import count, dump, moment, shown
from coderuntime.audit.findings import Finding, review
from coderuntime.audit.highlight import diff_lines
from coderuntime.audit.locating import ignore
from coderuntime.audit.sessions import SessionSummary, summarise
from coderuntime.audit.steps import Fact, LogStep
from coderuntime.audit.timeline import ECHOED, step_of
from coderuntime.cli.audit.options import Target
from coderuntime.cli.audit.printing import (
    Damage,
    label_text,
    paint,
    print_array,
    print_wrapped,
    screen_width,
    wrap,
)
from coderuntime.cli.logs import logs_to_view
from coderuntime.cli.options import AsJson
from coderuntime.config import Settings
from coderuntime.core.errors import AuditError
from coderuntime.core.journal.chain import read_key

_INDENT = " " * 10
_LABEL, _MOST_FINDINGS = 9, 20
_DIFF_TONES = {"added": "ok", "removed": "bad", "hunk": "dim", "head": "dim"}


def show(
    settings: Settings,
    log: Target = None,
    diff: Annotated[bool, typer.Option("--diff", help="Show how each file changed.")] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Show arguments, results, the policy and prompts too.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """A session's timeline: its code, calls, approvals, output and model turns."""
    (_, logs, many), key, damage = logs_to_view(log, settings), read_key(settings.audit_key_file), Damage()
    sys.stdout.write("[" * (as_json and many))
    for index, each in enumerate(logs):
        summary, done = summarise(each), review([each], key)
        verdict, findings = done.verdicts[each], [found for found in done.open if found.kind != "verify"]
        steps = map(step_of, walk(each, ignore))
        if as_json:
            head = {
                **asdict(summary),
                "verification": verdict.status,
                "findings": [
                    {**found.row(), "records": [at.line for at in found.places]} for found in findings
                ],
            }
            sys.stdout.write(f'{"," * bool(index)}{dump(head)[:-1]}, "steps": ')
            print_array(map(asdict, steps), "}\n")
        else:
            _print_head(summary, findings, index > 0)
            width = screen_width()
            for step in steps:
                sys.stdout.writelines(f"{line}\n" for line in _lines(step, diff, verbose, width))
        if not verdict.ok:
            where = f"Line {verdict.line}: " * bool(verdict.line)
            damage(AuditError(f"{each} does not verify, so don't rely on it. {where}{verdict.detail}."))
    sys.stdout.write("]\n" * (as_json and many))
    damage.exit()


def _print_head(summary: SessionSummary, findings: list[Finding], apart: bool) -> None:
    print("\n" * apart + paint(f"Session {shown(summary.session)}", "bold"))
    facts = [summary.state, f"started {moment(summary.started)} UTC" * bool(summary.started)]
    facts += [count(summary.runs, "run"), count(summary.calls, "call"), label_text(summary.labels)]
    print_wrapped(", ".join(filter(None, facts)))
    width = screen_width()
    if findings:
        print("\nNeeds a look")
    for finding in findings[:_MOST_FINDINGS]:
        high = finding.severity == "high"
        for at, line in enumerate(wrap(f"{finding.title}: {finding.sentence}", width and width - 4)):
            print(f"  {' ' if at else paint('!', 'bad') if high else '-'} {line}")
    if (more := len(findings) - _MOST_FINDINGS) > 0:
        print_wrapped(f"  {count(more, 'more finding')}: see `audit findings LOG --limit 0`.")
    print()


def _lines(step: LogStep, diff: bool, verbose: bool, screen: int | None) -> Iterator[str]:
    if step.event in ECHOED and not verbose:
        return
    width = screen and screen - len(_INDENT)
    place = f"line {step.line}: " if step.line and step.event != "run.end" else ""
    note = f"{step.note} {step.link}".strip()
    status = f"[{step.status}]" * bool(step.status)
    what = (" " if step.event == "call" else ": ").join(filter(None, (step.title, step.subject)))
    parts = [place + what, status, note, step.took]
    for at, line in enumerate(wrap("  ".join(filter(None, parts)), width)):
        # The status is coloured where it first falls whole on one line.
        before, found, after = line.rpartition(status) if status else ("", "", line)
        line = before + paint(found, step.tone) + after
        yield f"{_INDENT if at else paint(step.ts[11:19].ljust(len(_INDENT)), 'dim')}{line}"
    for fact in step.facts:
        if (verbose or not fact.minor) and (diff or fact.style != "diff"):
            yield from (_INDENT + line for line in _fact_lines(fact, width))


def _fact_lines(fact: Fact, width: int | None) -> Iterator[str]:
    """Every line of a fact comes after a bar, so a snippet's output can't pass for a step of its own."""
    lines = diff_lines(fact.text) if fact.style == "diff" else [("", line) for line in fact.text.split("\n")]
    for number, (kind, text) in enumerate(lines, 1):
        label = str(number) if fact.style == "code" else fact.label if number == 1 else ""
        tone = "code" if fact.style == "code" else _DIFF_TONES.get(kind)
        for piece in wrap(text.expandtabs(4), width and width - max(_LABEL, len(label)) - 3):
            yield f"{paint(f'{label:>{_LABEL}} │', 'dim')} {paint(piece, tone)}".rstrip()
            label = ""
