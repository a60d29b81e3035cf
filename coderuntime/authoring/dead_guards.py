"""Find the guards of a policy that protect nothing, or less than they say. No decision rests on this."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

from coderuntime.authoring.rule_faults import (
    Actions,
    all_calls,
    contains,
    impossible,
    named_by,
    unknown_action,
)
from coderuntime.core.binding.action import Action
from coderuntime.core.policy import Policy
from coderuntime.core.policy.globs import compile_glob, is_literal
from coderuntime.core.policy.layer import same_capability
from coderuntime.core.policy.resources import Resources
from coderuntime.core.policy.rules import Rule, some
from coderuntime.core.policy.templates import SLOT
from coderuntime.core.policy.vouching import USER

_READ_LITERALLY = {
    re.compile(r"\A!"): "a leading ! does not negate. Put what is excepted under except_resources",
    re.compile(
        r"\A\^|\$\Z|\\[.dws]|\(.*\|.*\)|\.\+|\A\.\*(@|\w+\.\*)"
    ): "it is a glob, and no regular expression",
    re.compile(r"\$\{|\$labels?\.|(?<!\[)\{+ *labels?\."): "only ${labels.NAME} is filled in",
    re.compile(
        r"(\*\S*|\.\w+|\A\S+/[a-z\d_-]*), +\S*[*/]|\*\S*,\S*\*"
    ): "a comma does not separate patterns. Give a list of them",
}


def is_guard(rule: Rule) -> bool:
    """Whether a mistake in it lets calls through. A plain allow that never matches only holds them back."""
    return rule.decision != "allow" or rule.limited or rule.except_resources is not None


def warnings_at_start(policy: Policy, actions: Actions) -> list[str]:
    """A guard that is only there in case, as for what a session may bring, is left alone."""
    found = list(dead_guards(policy, actions))
    for rule in (rule for layer in policy._layers for rule in layer.rules if is_guard(rule)):
        problems = (*_misnamed(rule, policy, actions), *_never_met(rule, actions))
        found += ((rule, each) for each in problems)
    return [f'The rule "{rule.id}" protects less than it says: {problem}' for rule, problem in found]


def _misnamed(rule: Rule, policy: Policy, actions: Actions) -> Iterator[str]:
    """A rule may name an action that its capability lacks only here, as when that was made read-only."""
    for call in all_calls(rule):
        siblings = [each for each in actions.values() if same_capability(each.name, call)]
        if siblings and (problem := unknown_action(call, actions)):
            from difflib import get_close_matches

            near = get_close_matches(call.partition(".")[2], [_leaf(each) for each in siblings], cutoff=0.7)
            effects = (
                policy.might_allow(a.name, a.effect, a.operations) for a in siblings if a.effect != "read"
            )
            if near or call not in rule.calls or any(effects):
                yield problem


def _leaf(action: Action) -> str:
    return action.name.partition(".")[2]


def _never_met(rule: Rule, actions: Actions) -> Iterator[str]:
    """`ask` for every write is a sound rule, also in a runtime that has only reads."""
    known = {name.partition(".")[0] for name in actions}
    if any(call.partition(".")[0] not in known for call in rule.calls):
        return impossible(rule, [])
    exact = all(map(is_literal, rule.calls))
    return impossible(rule if exact else replace(rule, effects=()), named_by(rule, actions))


def dead_guards(policy: Policy, actions: Actions) -> Iterator[tuple[Rule, str]]:
    possible = cache(lambda each: policy.might_allow(each.name, each.effect, each.operations))
    for layer in policy._layers:
        allows: dict[frozenset[str], list[Rule]] = {}
        for rule in (each for each in layer.rules if each.decision == "allow" and not each.limited):
            allows.setdefault(_conditions(rule), []).append(rule)
        for rule in layer.rules:
            problems = [*_weak_vouching(rule, actions), *_lifted_conditions(rule, allows, actions)]
            if is_guard(rule):
                named = list(filter(possible, named_by(rule, actions)))
                problems += _misread_patterns(rule)
                problems += _without_resources(rule, _unguarded(rule, named, layer.rules), actions)
                problems += _uncounted(rule, named, allows, actions)
                problems += _ways_round(rule, named, policy)
            yield from ((rule, each) for each in problems)


def _guarding(rule: Rule) -> Resources | None:
    """The patterns that hold calls back."""
    return rule.except_resources if rule.decision == "allow" else rule.resources


def _misread_patterns(rule: Rule) -> Iterator[str]:
    groups = [_guarding(rule), *(each.resources for each in rule.after.values())]
    groups += [rule.resources] if rule.decision == "allow" and rule.limited else []
    for pattern in (pattern for group in groups if group for pattern in group.patterns):
        for mistake, why in _READ_LITERALLY.items():
            if mistake.search(SLOT.sub("x", pattern)):
                yield f"{pattern!r} is read as it stands, since {why}."
                break
    if rule.decision != "allow" and (excepted := rule.except_resources):
        covered = rule.resources.patterns if rule.resources else ("**",)
        if excepted.everything or set(covered) <= set(excepted.patterns):
            yield "its except_resources take in all of its resources."


def _unguarded(rule: Rule, named: Sequence[Action], rules: Sequence[Rule]) -> list[Action]:
    """Without those that have no resource, and for which the author has written another guard."""
    others = [each for each in rules if each is not rule and each.decision != "allow" and not each.resources]
    return [a for a in named if _has_resources(a) or not any(a.name in each.calls for each in others)]


def _uncounted(
    rule: Rule, named: Sequence[Action], allows: Mapping[frozenset[str], list[Rule]], actions: Actions
) -> Iterator[str]:
    """An amount that is no number fails the rule with the total, and so is left to any other allow."""
    for name in rule.quota.max_total if rule.quota and rule.decision == "allow" else ():
        schemas = (each.schema.get("properties", {}).get(name, {}) for each in named)
        if all(isinstance(each, dict) and _is_number(each) for each in schemas):
            continue
        for other in (each for group in allows.values() for each in group if contains(each, rule, actions)):
            yield f'"{other.id}" allows these calls, uncounted, if {name} is no number. Narrow that.'
            return


def _is_number(schema: Mapping[str, object]) -> bool:
    """The last is that of a Decimal, which a rule sees as a number even if it came as text."""
    return schema.get("type") in ("integer", "number", ["number", "string"])


def _without_resources(rule: Rule, named: Sequence[Action], actions: Actions) -> Iterator[str]:
    by_resource = rule.resources if rule.limited and rule.resources else _guarding(rule)
    for text, trigger in rule.after.items():
        meant = [each for each in actions.values() if any(map(trigger.call, (each.name, *each.operations)))]
        if trigger.resources and rule.decision != "allow" and (missed := _missed(meant, [trigger.name])):
            yield f"after = {text!r} misses {missed}, which names no resource. Add the bare name to after."
    if by_resource and any(map(_has_resources, named)) and (missed := _missed(named, rule.calls)):
        yield f"its patterns miss {missed}, which names no resource. Give that a rule, or resource=."
    elif rule.except_resources and rule.decision == "allow" and (missed := _missed(named, rule.calls)):
        yield f"its except_resources miss {missed}, which names no resource. Use args, or give it resource=."


def _has_resources(action: Action) -> bool:
    return action.resolve is not None or (action.needs_context and bool(action.operations))


def _missed(actions: Sequence[Action], calls: Collection[str]) -> str:
    """Those that have no resource. `*:**/.env` is meant only for any that look like one which has.

    Under a glob, one without arguments is not meant, and one with a context may well use `ctx.check`.
    """
    meant = {call.partition(".")[0] for call in calls}
    firsts = {(each.name.partition(".")[0], each.parameters[:1]) for each in actions if _has_resources(each)}
    return some(
        each.name
        for each in actions
        if not _has_resources(each)
        and (each.name in calls or ((each.parameters or each.open_ended) and not each.needs_context))
        and (
            (owner := each.name.partition(".")[0]) in meant
            or not firsts
            or (owner, each.parameters[:1]) in firsts
        )
    )


def _ways_round(rule: Rule, named: Sequence[Action], policy: Policy) -> Iterator[str]:
    """Try the neighbour of what a pattern holds back, which its author most likely meant too."""
    guarding = _guarding(rule)
    if guarding is None or guarding.labels or rule.args or rule.labels or rule.after or rule.effects:
        return
    for pattern in guarding.patterns:
        if re.fullmatch(r"[^*?[]+/\*", pattern) and "://" not in pattern:
            sample, fix = f"{pattern[:-1]}folder/file", f"* stops at a slash. Write {pattern}*"
            meant = [each for each in named if each.name.startswith("fs.")]
        elif found := re.fullmatch(r"http(s?)://([^*?[/:]+)(/\*\*|/)?", pattern):
            sample, fix = f"http{'' if found[1] else 's'}://{found[2]}/", f"Leave out the scheme: {found[2]}"
            meant = [each for each in named if each.name.startswith("http.")]
        else:
            continue
        for action in (each for each in meant if rule.names(each.name)):
            needs = [(operation, sample) for operation in action.operations or [action.name]]
            if policy.ledger().decide(action.name, action.effect, {}, needs).verdict == "allow":
                yield f"{pattern!r} lets {action.name} on {sample} through. {fix}."
                break


def _weak_vouching(rule: Rule, actions: Actions) -> Iterator[str]:
    if rule.vouched and rule.decision == "deny":
        yield "it denies the values that are vouched for, and no others. Put vouched on the allow rule."
        return
    for source in sorted({each for sources in rule.vouched.values() for each in sources} - {USER}):
        call, _, key = source.partition(":")
        fits = compile_glob(call)
        for action in (each for each in actions.values() if fits(each.name) and each.effect != "read"):
            if key in action.parameters and not _checks(rule, action, key):
                yield f"{action.name} takes {key} from the snippet, so {source!r} may vouch for any value."


def _checks(rule: Rule, action: Action, argument: str) -> bool:
    return rule.names(action.name) and argument in rule.vouched


def _lifted_conditions(
    rule: Rule, allows: Mapping[frozenset[str], list[Rule]], actions: Actions
) -> Iterator[str]:
    """Allow rules add up. `allows` has those without a limit, by the conditions that they have."""
    keys = _conditions(rule) if rule.decision == "allow" else frozenset()
    if rule.limited:  # Its other conditions may only be there to choose what is counted.
        capped = any({"maximum", "exclusiveMaximum"} & each.schema.keys() for each in rule.args.values())
        keys &= {"vouched", "args"} if capped else {"vouched"}
    for theirs, others in allows.items():
        if lifted := " or ".join(sorted(keys - theirs)):
            for other in (each for each in others if contains(each, rule, actions)):
                yield f'"{other.id}" allows these calls without its {lifted}. Narrow or remove that.'
                return


def _conditions(rule: Rule) -> frozenset[str]:
    keys = {"args": rule.args, "vouched": rule.vouched, "labels": rule.label_names, "after": rule.after}
    return frozenset(key for key, each in {**keys, "except_resources": rule.except_resources}.items() if each)
