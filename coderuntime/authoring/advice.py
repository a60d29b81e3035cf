"""Tell a model what it could do in place of a call that was refused. No decision rests on this."""

import json
from functools import lru_cache

from coderuntime.core.policy import Decision
from coderuntime.core.policy.layer import Layer
from coderuntime.core.policy.refusals import limit_text
from coderuntime.core.policy.rules import Rule, some
from coderuntime.core.policy.vouching import USER


def explained(decision: Decision) -> str:
    """The decision's reason, and for a refusal what is allowed instead."""
    return f"{decision.reason} {_allowed_instead(*decision.asked)}" if decision.asked else decision.reason


@lru_cache(maxsize=256)
def _allowed_instead(layer: Layer, name: str, operation: str, effect: str | None) -> str:
    """The nearest things that are permitted: by this call, else by its capability, else at all."""
    capability = operation.partition(".")[0] + "."
    for rules in (
        layer.candidates(name, operation, effect),
        [rule for rule in layer.rules if any(call.startswith(capability) for call in rule.calls)],
        layer.rules,
    ):
        if offers := [_offer(rule) for rule in rules if rule.decision != "deny"]:
            return f"Allowed: {some(offers, '; ')}."
    return "The policy allows nothing."


def _offer(rule: Rule) -> str:
    note = f" ({rule.reason.rstrip('.')})" if rule.reason else ""
    return _scope(rule) + (" with approval" if rule.decision == "ask" else "") + note


def _scope(rule: Rule) -> str:
    """What the rule is about, in words for a model."""
    words = some(rule.calls)
    if rule.resources:
        words += f" on {some(rule.resources.patterns)}"
    if rule.except_resources:
        words += f" except {some(rule.except_resources.patterns)}"
    if rule.effects:
        words += f" with effect {' or '.join(rule.effects)}"
    if rule.args:
        conditions = (f"{name} fits {json.dumps(each.schema)}" for name, each in rule.args.items())
        words += f" where {' and '.join(conditions)}"
    for name, sources in rule.vouched.items():
        words += f" if {name} comes from {' or '.join(map(source_text, sources))}"
    if rule.after:
        words += f" after {some(rule.after)}"
    if rule.quota:
        words += f" ({', '.join(limit_text(rule, measure) for measure in rule.quota.limits)})"
    elif rule.max_calls is not None:
        words += f" (max_calls {rule.max_calls})"
    return words


def source_text(source: str) -> str:
    call, _, key = source.partition(":")
    return "the user" if source == USER else f"{'a value' if key == '*' else key} in a result of {call}"
