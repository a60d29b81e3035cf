"""`policy check`: typos, rules that can never apply, and guards that protect less than they say."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from coderuntime.authoring.dead_guards import dead_guards
from coderuntime.authoring.rule_faults import (
    Actions,
    all_calls,
    contains,
    impossible,
    named_by,
    unknown_action,
)
from coderuntime.cli.options import AsJson, Settings
from coderuntime.cli.policy.catalog import catalog, rules_of
from coderuntime.cli.terminal import print_json, say
from coderuntime.core.errors import ConfigError
from coderuntime.core.policy import Policy
from coderuntime.core.policy.rules import VERDICTS, Rule
from coderuntime.text import visible


def check(
    settings: Settings,
    files: Annotated[list[Path] | None, typer.Argument(metavar="FILE...", help="Policy files.")] = None,
    as_json: AsJson = False,
) -> None:
    """Find typos, rules that can never apply and dead guards. Load your capabilities as for `run`."""
    settings = settings.with_flags([(("policy", "files"), files)])
    if not settings.has_rules:
        raise ConfigError("There is no policy to check. Give a FILE, or --allow, --ask or --deny.")
    for path in settings.get("policy", "files"):
        if not Path(path).exists():
            raise ConfigError(f"There is no policy at {path}.")
    problems: list[dict[str, str | None]] = []
    unchecked: set[str] = set()
    try:
        policy = settings.policy()
    except ConfigError as error:
        policy = Policy()
        problems.append({"rule": None, "problem": str(error)})
    layers = rules_of(policy)
    calls = [call for rules in layers for rule in rules for call in all_calls(rule)]
    actions = catalog(settings, calls)
    if not (settings.specs() or settings.get("mcp_config") or settings.api_names()):
        unchecked = _strangers(calls, actions)
    for rules in layers:
        for rule in rules:
            problems += (
                {"rule": rule.id, "problem": each} for each in faults(rule, rules, actions, unchecked)
            )
    problems += ({"rule": rule.id, "problem": each} for rule, each in dead_guards(policy, actions))

    count = sum(map(len, layers))
    if as_json:
        print_json({"ok": not problems, "rules": count, "problems": problems, "unchecked": sorted(unchecked)})
    else:
        for each in problems:
            opening = f'rule "{each["rule"]}": ' if each["rule"] else ""
            print(visible(f"{opening}{each['problem']}", one_line=True))
        if not problems:
            print(f"No problems in {count} rule{'s' * (count != 1)}.")
        if unchecked:
            say(f"The actions of {', '.join(sorted(unchecked))} were not checked. See --capability.")
    raise typer.Exit(1 if problems else 0)


def faults(rule: Rule, rules: Sequence[Rule], actions: Actions, unchecked: set[str]) -> Iterator[str]:
    checked = (call for call in all_calls(rule) if call.partition(".")[0] not in unchecked)
    yield from filter(None, (unknown_action(call, actions) for call in checked))
    # A rule on something that we know nothing of may well apply there.
    known = unchecked.isdisjoint(call.partition(".")[0] for call in rule.calls)
    yield from impossible(rule, named_by(rule, actions) if known else [])
    stricter = VERDICTS[VERDICTS.index(rule.decision) + 1 :]
    for other in rules:
        # Under an ask rule, an allow's count still applies.
        beats = other.decision in stricter and (other.decision == "deny" or not rule.limited)
        if beats and contains(other, rule, actions):
            yield f'it can never apply: "{other.id}" covers all of its calls, and is stricter.'
            break


def _strangers(calls: Sequence[str], actions: Actions) -> set[str]:
    """Capabilities that are neither known nor a slip of the finger away from one that is."""
    from difflib import get_close_matches

    known = {name.partition(".")[0] for name in actions}
    return {
        call.partition(".")[0]
        for call in calls
        if call.partition(".")[0] not in known and not get_close_matches(call.lower(), actions, cutoff=0.8)
    } - {"*", "**"}
