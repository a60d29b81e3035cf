"""`policy check`: typos, unknown actions, and rules that can never apply."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from coderuntime.cli.options import AsJson, Settings
from coderuntime.cli.policy.catalog import catalog, rules_of
from coderuntime.cli.terminal import print_json, say
from coderuntime.core.errors import ConfigError
from coderuntime.core.policy.globs import Matcher, compile_glob, is_literal
from coderuntime.core.policy.layer import same_capability
from coderuntime.core.policy.rules import VERDICTS, Rule
from coderuntime.core.policy.urls import has_scheme
from coderuntime.core.spelling import unknown
from coderuntime.text import visible

if TYPE_CHECKING:
    from coderuntime.authoring.action import Action

Actions = Mapping[str, "Action"]
_RANGES = (("minimum", "maximum"), ("minLength", "maxLength"), ("minItems", "maxItems"))


def check(
    settings: Settings,
    files: Annotated[list[Path] | None, typer.Argument(metavar="FILE...", help="Policy files.")] = None,
    as_json: AsJson = False,
) -> None:
    """Find typos, unknown actions and rules that can never apply. Load your capabilities as for `run`."""
    settings = settings.with_flags([(("policy", "files"), files)])
    if not settings.has_rules:
        raise ConfigError("There is no policy to check. Give a FILE, or --allow, --ask or --deny.")
    for path in settings.get("policy", "files"):
        if not Path(path).exists():
            raise ConfigError(f"There is no policy at {path}.")
    problems: list[dict[str, str | None]] = []
    unchecked: set[str] = set()
    try:
        layers = rules_of(settings.policy())
    except ConfigError as error:
        layers = []
        problems.append({"rule": None, "problem": str(error)})
    calls = [call for rules in layers for rule in rules for call in _calls(rule)]
    actions = catalog(settings, calls)
    if not settings.specs() and not settings.get("mcp_config"):
        unchecked = _strangers(calls, actions)
    for rules in layers:
        for rule in rules:
            problems += (
                {"rule": rule.id, "problem": each} for each in faults(rule, rules, actions, unchecked)
            )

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
    names = {*actions, *(operation for action in actions.values() for operation in action.operations)}
    for call in _calls(rule):
        if call.partition(".")[0] not in unchecked and not any(map(compile_glob(call), names)):
            yield unknown("action", call, [name for name in names if same_capability(name, call)] or names)
    # A rule on something that we know nothing of may well apply there.
    if unchecked.isdisjoint(call.partition(".")[0] for call in rule.calls):
        named = [each for each in actions.values() if any(map(rule.names, (each.name, *each.operations)))]
        if named:
            yield from _misfits(rule, named)
    for pattern in rule.resources.patterns if rule.resources else ():
        if problem := _bad_pattern(pattern, {call.partition(".")[0] for call in rule.calls}):
            yield f"{pattern!r} can never match: {problem}."
    for name, condition in rule.args.items():
        for low, high in _RANGES:
            if (
                low in condition.schema
                and condition.schema.get(high, condition.schema[low]) < condition.schema[low]
            ):
                yield f"no value of {name} fits, since its {low} is above its {high}."
    stricter = VERDICTS[VERDICTS.index(rule.decision) + 1 :]
    for other in rules:
        # Under an ask rule, an allow's count still applies.
        beats = other.decision in stricter and (other.decision == "deny" or rule.max_calls is None)
        if beats and _contains(other, rule, actions):
            yield f'it can never apply: "{other.id}" covers all of its calls, and is stricter.'
            break


def _calls(rule: Rule) -> list[str]:
    return [*rule.calls, *(text.partition(":")[0].strip() for text in rule.after)]


def _strangers(calls: Sequence[str], actions: Actions) -> set[str]:
    """Capabilities that are neither known nor a slip of the finger away from one that is."""
    from difflib import get_close_matches

    known = {name.partition(".")[0] for name in actions}
    return {
        call.partition(".")[0]
        for call in calls
        if call.partition(".")[0] not in known and not get_close_matches(call.lower(), actions, cutoff=0.8)
    } - {"*", "**"}


def _misfits(rule: Rule, named: Sequence["Action"]) -> Iterator[str]:
    # `fs.move` performs `fs.read` with the effect write, but nobody allows `fs.read` for that.
    meant = [action for action in named if rule.names(action.name) or rule.decision == "deny"] or named
    if rule.effects and not any(action.effect in rule.effects for action in meant):
        effects = " or ".join(sorted({action.effect for action in meant}))
        yield f"it can never apply: its actions have the effect {effects}, not {' or '.join(rule.effects)}."
    if rule.resources and not any(action.resolve or action.needs_context for action in named):
        yield "it can never apply: its actions name no resource. Drop the resources, or use args."
    for name, condition in rule.args.items():
        having = [action for action in named if name in action.parameters or action.open_ended]
        if not having:
            yield unknown("argument", name, {each for action in named for each in action.parameters})
        for keyword, kind in condition.kinds().items():
            if having and not any(
                _may_be(action.schema.get("properties", {}).get(name), kind) for action in having
            ):
                yield f"{keyword} applies to the type {kind}, which the argument {name} never has."


def _may_be(schema: Any, kind: str) -> bool:
    declared = schema.get("type") if isinstance(schema, dict) else None
    if not isinstance(declared, str) or "format" in schema:
        return True
    return kind == declared.replace("integer", "number")


def _bad_pattern(pattern: str, capabilities: set[str]) -> str | None:
    if capabilities <= {"fs", "git"}:
        if (
            pattern.startswith(("/", "~/"))
            or has_scheme(pattern)
            or re.match(r"\.\.(/|$)|[A-Za-z]:[/\\]", pattern)
        ):
            return "rules see paths relative to the root"
        if "\\" in pattern:
            return "paths are written with /"
    if capabilities == {"http"} and pattern.startswith(("/", ".")):
        return "a URL pattern starts with its host, as in https://example.com/path or *.example.com"
    if pattern != pattern.strip():
        return "it starts or ends with a space"
    return None


def _contains(outer: Rule, inner: Rule, actions: Actions) -> bool:
    """Whether `outer` surely applies wherever `inner` does."""
    if outer.after and not (inner.after and inner.after.keys() <= outer.after.keys()):
        return False
    if outer.args and outer.to_data()["args"] != inner.to_data().get("args"):
        return False
    if outer.effects and not (inner.effects and set(inner.effects) <= set(outer.effects)):
        return False
    for call in inner.calls:
        action = actions.get(call)
        operations = [each for each in action.operations if same_capability(call, each)] if action else []
        if not (call in outer.calls or _all_samples(call, outer.names) or any(map(outer.names, operations))):
            return False
    if outer.resources is None:
        return True
    operation = "shell.run" if all(call.startswith("shell.") for call in inner.calls) else ""
    return inner.resources is not None and all(
        pattern in outer.resources.patterns
        or _all_samples(
            pattern + "**" * pattern.endswith("/"), lambda name: outer.covers((operation, name), True)
        )
        for pattern in inner.resources.patterns
    )


def _all_samples(pattern: str, matches: Matcher) -> bool:
    """Whether `matches` takes every name that `pattern` does, judged by filling in its stars."""
    if has_scheme(pattern) and pattern.count("/") == 2:
        pattern += "/**"
    if not is_literal(pattern.replace("*", "")):
        return False
    fillings = ("zq", "xj7vw/q0q/z9z/j4j/k2k")
    samples = [re.sub(r"\*\*+", deep, pattern).replace("*", deep.partition("/")[0]) for deep in fillings]
    try:
        return all(map(matches, samples))
    except ValueError:
        return False
