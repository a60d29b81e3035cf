"""`policy suggest`: the least that some logged sessions needed.

The first draft grants each action the very resources that it used. The sessions are then put to the draft,
and wherever it would let a refused call through, it is tightened in a way that costs no allowed call.
"""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Annotated, Any

import typer

from coderuntime.audit.masking import mask
from coderuntime.cli.logs import check_key, logs_to_view
from coderuntime.cli.options import AsJson, Settings
from coderuntime.cli.policy.attempts import Attempt, Trials
from coderuntime.cli.policy.toml_text import toml_value
from coderuntime.cli.terminal import print_json, say
from coderuntime.core.errors import ConfigError
from coderuntime.core.journal.scrubber import REDACTED
from coderuntime.core.policy import Need, Policy
from coderuntime.core.policy.globs import escape
from coderuntime.core.policy.resources import kind_of
from coderuntime.core.policy.urls import has_scheme
from coderuntime.text import visible

Table = dict[str, Any]
_MOST_CHOICES = 50


def suggest(
    settings: Settings,
    logs: Annotated[
        list[str] | None,
        typer.Argument(metavar="LOG...", help="Logs, folders or session ids. Default: all."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print a policy that permits what these sessions did, and nothing that they were refused."""
    targets: Sequence[str | None] = logs or [None]
    named = (logs_to_view(target, settings, need_values=True).logs for target in targets)
    found = list(dict.fromkeys(log for each in named for log in each))
    if not found:
        raise ConfigError(f"There are no logs in {', '.join(logs or [str(settings.audit)])}.")
    check_key(found, settings)
    history = Trials(found)
    rules = least_rules(history)
    lost, _ = history.judge(Policy(rules=rules))
    for name, count in Counter(attempt.name for attempt in lost).items():
        say(
            f"{count} of the calls to {visible(name, one_line=True)} went ahead, but would be asked about "
            "or denied: no rule tells them from calls that were refused."
        )
    rules = _with_distinct_ids(history.kept + rules)
    if count := len(history.kept):
        say(f"Kept as logged, for their labels, limits or the like: the first {count} of these rules.")
    if as_json:
        print_json({"rule": rules})
        return
    print(
        f"# The least that {len(found)} logged session{'s' * (len(found) != 1)} needed. Read it before use."
    )
    for rule in rules:
        print("\n[[rule]]")
        for key, value in rule.items():
            print(f"{key} = {toml_value(value)}")


def _with_distinct_ids(rules: list[Table]) -> list[Table]:
    seen, distinct = Counter[str](), []
    for rule in rules:
        seen[id := rule["id"]] += 1
        distinct.append(rule if seen[id] == 1 else {**rule, "id": f"{id} ({seen[id]})"})
    return distinct


def least_rules(history: Trials) -> list[Table]:
    used = [attempt for attempt in history.all if attempt.outcome != "deny"]
    rules = _rules("allow", [each for each in used if each.outcome == "allow"])
    asked = [each for each in used if each.outcome == "ask"]
    # An approval covers a call's own resources. What it meets on the way must be plainly allowed.
    granted = asked + [each for each in history.under_kept if each.outcome != "deny"]
    rules += _rules("ask", asked, checks=False) + _rules("allow", granted, needs=False, suffix=" on the way")
    lost, leaks = history.judge(Policy(rules=rules))

    for name in sorted({each.name for each in (*lost, *leaks)}):
        for repair in (_by_arguments, _by_count, _by_logged_denial, _by_denial):
            wrong = [each for each in (*lost, *leaks) if each.name == name]
            for draft in repair(rules, name, wrong, history) if wrong else ():
                now_lost, now_leaks = history.judge(Policy(rules=draft))
                if (
                    {*now_lost} <= {*lost}
                    and {*now_leaks} <= {*leaks}
                    and len(now_lost + now_leaks) < len(lost + leaks)
                ):
                    rules, lost, leaks = draft, now_lost, now_leaks
                    break

    # The very same call was let through once and refused once. Only a person can say which is right.
    rules += _rules("ask", leaks, checks=False, suffix=" (also refused)")
    return rules


def _rules(
    decision: str, attempts: Sequence[Attempt], *, needs: bool = True, checks: bool = True, suffix: str = ""
) -> list[Table]:
    patterns: dict[str, set[str | None]] = {}
    for attempt in attempts:
        for place, (name, need) in enumerate(attempt.grants()):
            if needs if place < len(attempt.call.needs) else checks:
                patterns.setdefault(name, set()).add(_pattern(need))
    rules = []
    for name, found in sorted(patterns.items()):
        rule: Table = {"id": f"{decision} {name}{suffix}", "decision": decision, "calls": [name]}
        if None not in found:
            rule["resources"] = sorted(filter(None, found))
        try:
            Policy(rules=[rule])
        except ConfigError as error:
            say(f"Left out {visible(name, one_line=True)}: {error}")
        else:
            rules.append(rule)
    return rules


def _pattern(need: Need) -> str | None:
    """The narrowest pattern for a resource."""
    if (resource := need[1]) is None:
        return None
    if kind_of(need) == "command":
        pattern = shlex.join(map(escape, shlex.split(resource)))
    elif has_scheme(resource):
        origin, path, query = re.split(r"(?s)\A(.*?://[^/?#]*)([^?#]*)\??([^#]*).*", resource)[1:4]
        keeps_query = query and mask(resource) == resource and REDACTED not in query
        pattern = (
            re.sub(r"//.*@", "//", origin)
            + escape(path or "/")
            + (f"?{escape(query)}" if keeps_query else "")
        )
    else:
        pattern = escape(resource.removesuffix("/") if kind_of(need) == "path" else resource) or "."
    pattern = re.sub(r"\A\s|\s\Z", r"[\g<0>]", pattern)
    return re.sub("[\ud800-\udfff]", "?", pattern)  # TOML can't hold the bytes of a name that is not UTF-8.


def _by_arguments(
    rules: list[Table], name: str, wrong: Sequence[Attempt], history: Trials
) -> Iterator[list[Table]]:
    """Hold the action to the values that it was used with: one argument if that is enough, else all."""
    own = [attempt for attempt in history.all if attempt.name == name]
    conditions = {}
    for decision in ("allow", "ask"):
        calls = [attempt for attempt in own if attempt.outcome == decision]
        names = sorted(calls[0].call.args) if calls else []
        found = {each: _schemas([attempt.call.args.get(each) for attempt in calls]) for each in names}
        conditions[f"{decision} {name}"] = {each: schemas for each, schemas in found.items() if schemas}

    def draft(arguments: set[str], choice: int) -> list[Table]:
        return [
            {**rule, "args": args}
            if (args := {k: v[choice] for k, v in conditions.get(rule["id"], {}).items() if k in arguments})
            else rule
            for rule in rules
        ]

    arguments = {each for found in conditions.values() for each in found}
    drafts = [draft({each}, choice) for choice in (0, -1) for each in sorted(arguments)] + [
        draft(arguments, -1)
    ]
    yield from sorted(drafts, key=lambda each: sum(map(len, history.judge(Policy(rules=each)))))


def _schemas(values: list[Any]) -> list[Table]:
    """Conditions that all the values meet, the most readable first."""
    values = [float(each) if type(each) is Decimal else each for each in values]
    schemas: list[Table] = []
    if all(type(each) in (int, float) and abs(each) < 1 << 63 for each in values):
        schemas.append({"minimum": min(values), "maximum": max(values)})
    elif not all(
        type(each) in (str, bool) and mask(str(each)) == visible(str(each)) == str(each) for each in values
    ):
        return []
    if len(choices := list(dict.fromkeys(values))) <= _MOST_CHOICES and REDACTED not in choices:
        schemas.append({"enum": choices})
    return schemas


def _by_count(
    rules: list[Table], name: str, wrong: Sequence[Attempt], history: Trials
) -> Iterator[list[Table]]:
    if any(attempt.rule in history.denials for attempt in wrong):
        return
    for decision in ("allow", "ask"):
        most = max(
            sum(each.name == name and each.outcome == decision for each in s) for s in history.families
        )
        yield [{**rule, "max_calls": most} if rule["id"] == f"{decision} {name}" else rule for rule in rules]


def _by_logged_denial(
    rules: list[Table], name: str, wrong: Sequence[Attempt], history: Trials
) -> Iterator[list[Table]]:
    """Keep the rules that did the refusing, such as one with `after`."""
    ids = {attempt.rule for attempt in wrong} & history.denials.keys() - {rule["id"] for rule in rules}
    yield rules + [history.denials[each] for each in sorted(ids)]


def _by_denial(
    rules: list[Table], name: str, wrong: Sequence[Attempt], history: Trials
) -> Iterator[list[Table]]:
    done = (a for a in (*history.all, *history.under_kept) if a.outcome != "deny")
    granted = {(each, _pattern(need)) for a in done for each, need in a.grants()}
    refused: dict[str, set[str]] = {}
    for attempt in wrong:
        for each, need in attempt.grants() if attempt.outcome == "deny" else ():
            if (each, pattern := _pattern(need)) not in granted and pattern:
                refused.setdefault(each, set()).add(pattern)
    yield rules + [
        {
            "id": f"refused {each} in {name}",
            "decision": "deny",
            "calls": [each],
            "resources": sorted(patterns),
        }
        for each, patterns in sorted(refused.items())
    ]
