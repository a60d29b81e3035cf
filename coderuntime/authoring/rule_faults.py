"""Mistakes in one rule that show beside the actions which it names. No decision rests on this."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from coderuntime.core.binding.action import Action
from coderuntime.core.policy.globs import Matcher, compile_glob, is_literal
from coderuntime.core.policy.layer import same_capability
from coderuntime.core.policy.rules import Rule
from coderuntime.core.policy.templates import SLOT
from coderuntime.core.policy.urls import has_scheme
from coderuntime.core.policy.vouching import USER
from coderuntime.core.spelling import unknown

Actions = Mapping[str, Action]
_RANGES = (("minimum", "maximum"), ("minLength", "maxLength"), ("minItems", "maxItems"))


def all_calls(rule: Rule) -> list[str]:
    """Its patterns for actions, wherever they stand."""
    sources = (each for sources in rule.vouched.values() for each in sources if each != USER)
    earlier = (each.name for each in rule.after.values())
    return [*dict.fromkeys([*rule.calls, *earlier, *(each.partition(":")[0] for each in sources)])]


def named_by(rule: Rule, actions: Actions) -> list[Action]:
    return [each for each in actions.values() if any(map(rule.names, (each.name, *each.operations)))]


def unknown_action(call: str, actions: Actions) -> str | None:
    names = {*actions, *(operation for action in actions.values() for operation in action.operations)}
    if call in names or any(map(compile_glob(call), names)):
        return None
    return unknown("action", call, [name for name in names if same_capability(name, call)] or names)


def impossible(rule: Rule, named: Sequence[Action]) -> Iterator[str]:
    """The keys that no call can meet. `named` are its actions, as far as they are known."""
    if named:
        yield from _misfits(rule, named)
        yield from _misfit_arguments(rule, named)
    for resources in filter(None, (rule.resources, rule.except_resources)):
        for pattern in resources.patterns:
            if problem := _bad_pattern(pattern, {call.partition(".")[0] for call in rule.calls}):
                yield f"{pattern!r} can never match: {problem}."
    for text, trigger in rule.after.items():
        for pattern in trigger.resources.patterns if trigger.resources else ():
            if problem := _bad_pattern(pattern, {trigger.name.partition(".")[0]}):
                yield f"after = {text!r} can never match: {problem}."
    for name, condition in rule.args.items():
        for low, high in _RANGES:
            if (
                low in condition.schema
                and condition.schema.get(high, condition.schema[low]) < condition.schema[low]
            ):
                yield f"no value of {name} fits, since its {low} is above its {high}."


def _misfits(rule: Rule, named: Sequence[Action]) -> Iterator[str]:
    # `fs.move` performs `fs.read` with the effect write, but nobody allows `fs.read` for that.
    meant = [action for action in named if rule.names(action.name) or rule.decision == "deny"] or named
    if rule.effects and not any(action.effect in rule.effects for action in meant):
        effects = " or ".join(sorted({action.effect for action in meant}))
        yield f"it can never apply: its actions have the effect {effects}, not {' or '.join(rule.effects)}."
    if rule.resources and not any(action.resolve or action.needs_context for action in named):
        yield "it can never apply: its actions name no resource. Drop the resources, or use args."
    if rule.quota and "resource" in rule.quota.per and not any(a.resolve or a.needs_context for a in named):
        yield 'per = "resource" makes one count for all of its calls, since its actions name no resource.'


def _misfit_arguments(rule: Rule, named: Sequence[Action]) -> Iterator[str]:
    for name in sorted(rule.arguments):
        having = [action for action in named if name in action.parameters or action.open_ended]
        if not having:
            yield unknown("argument", name, {each for action in named for each in action.parameters})
        kinds = rule.args[name].kinds() if name in rule.args else {}
        if rule.quota and name in rule.quota.max_total:
            kinds["max_total"] = "number"
            if having and (lacking := [each.name for each in named if each not in having]):
                yield f"max_total can't add up {lacking[0]}, which has no {name}. Leave it out of calls."
        for keyword, kind in kinds.items():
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


def contains(outer: Rule, inner: Rule, actions: Actions) -> bool:
    """Whether `outer` surely applies wherever `inner` does."""
    if outer.after and not (inner.after and inner.after.keys() <= outer.after.keys()):
        return False
    if outer.args and outer.to_data()["args"] != inner.to_data().get("args"):
        return False
    if outer.vouched and outer.vouched != inner.vouched:
        return False
    if not all(set(inner.labels.get(name, [None])) <= set(each) for name, each in outer.labels.items()):
        return False
    excepted = inner.except_resources.patterns if inner.except_resources else ()
    if outer.except_resources and not set(outer.except_resources.patterns) < set(excepted):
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
    resources = outer.resources

    def covers(name: str) -> bool:
        return not resources.labels and resources.matches((operation, name), True)

    return inner.resources is not None and all(
        pattern in outer.resources.patterns
        or _all_samples(SLOT.sub("**", pattern) + "**" * pattern.endswith("/"), covers)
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
