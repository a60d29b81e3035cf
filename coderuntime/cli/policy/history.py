"""What logged sessions tried, in the terms that a policy decides on."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from coderuntime.audit.calls import Call, walk
from coderuntime.audit.display import as_dict, as_dicts, as_text
from coderuntime.audit.display import field as logged
from coderuntime.core.binding.context import usual_effect
from coderuntime.core.policy import Need, Policy, Usage
from coderuntime.core.policy.layer import same_capability
from coderuntime.core.wire.values import from_json

_LONGEST_TEXT = 200


@dataclass(frozen=True, slots=True, eq=False)
class Attempt:
    """A call, or a check that was refused during one. `outcome` is `allow`, `ask` or `deny`, as it went."""

    name: str
    effect: str | None
    args: dict[str, Any]
    needs: tuple[Need, ...]
    checks: tuple[Need, ...]
    outcome: str
    rule: str = ""
    succeeded: bool = False
    asked: bool = False

    def grants(self) -> Iterator[tuple[str, Need]]:
        """Each need, with the name under which a rule would cover it."""
        yield from ((self.name, need) for need in self.needs)
        yield from (
            (self.name if same_capability(self.name, need[0]) else need[0], need) for need in self.checks
        )


@dataclass(slots=True)
class History:
    sessions: list[list[Attempt]] = field(default_factory=list)
    denials: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The deny rules of the logged policies, by id."""

    @property
    def attempts(self) -> Iterator[Attempt]:
        return (attempt for session in self.sessions for attempt in session)

    def judge(self, policy: Policy) -> tuple[list[Attempt], list[Attempt]]:
        """Where `policy` is stricter than what happened, and where it is more lenient."""
        stricter, laxer = [], []
        order = ("allow", "ask", "deny")
        for session in self.sessions:
            ledger = policy.ledger()
            for each in session:
                decision = ledger.decide(each.name, each.effect, each.args, each.needs)
                verdict, went_ahead = decision.verdict, each.outcome != "deny"
                usage = Usage(each.name, each.effect, each.args, each.needs, went_ahead=went_ahead)
                ledger.apply(usage)
                for need in each.checks:
                    check = usage.check(need[0], need[1] or "", usual_effect(need[0], each.effect))
                    if (
                        ledger.decide(check.name, check.effect, each.args, [need], usage.paid).verdict
                        == "allow"
                    ):
                        usage.checks.append(check)
                        ledger.apply(usage)
                    else:
                        verdict = "deny"
                usage.status = "ok" if each.succeeded else "error"
                ledger.apply(usage)
                if order.index(verdict) > order.index(each.outcome):
                    stricter.append(each)
                elif verdict != each.outcome and not (each.asked and verdict == "ask"):
                    laxer.append(each)
        return stricter, laxer


def read_history(logs: Iterable[Path]) -> History:
    history = History()
    for log in logs:
        history.sessions.append([])
        for item in walk(log):
            if isinstance(item, Call):
                history.sessions[-1] += _attempts(item)
            elif item.event in ("session.start", "session.resume"):
                for name in ("policy", "narrowing"):
                    layers = as_dict(logged(item, name)).get("layers")
                    for layer in layers if isinstance(layers, list) else ():
                        rules = (rule for rule in as_dicts(layer) if rule.get("decision") == "deny")
                        history.denials.update((str(rule.get("id")), rule) for rule in rules)
    return history


def _attempts(call: Call) -> Iterator[Attempt]:
    if not (call.went_ahead or call.refused):
        return
    name, effect, asked = call.name, call.start.text("effect") or None, call.decision == "ask"
    args, needs = _arguments(call), tuple(call.needs)
    if call.refused:
        yield Attempt(
            name, effect, args, needs, _needs(call.checks), "deny", call.start.text("rule"), False, asked
        )
        return
    passed = _needs([check for check in call.checks if check.get("decision") == "allow"])
    yield Attempt(name, effect, args, needs, passed, "ask" if asked else "allow", "", call.status == "ok")
    for check in call.checks:
        if check.get("decision") != "allow":
            yield Attempt(name, effect, args, needs, _needs([check]), "deny", str(check.get("rule")))


def _needs(checks: Sequence[dict[str, Any]]) -> tuple[Need, ...]:
    return tuple((str(check.get("name")), as_text(check.get("resource"))) for check in checks)


def _arguments(call: Call) -> dict[str, Any]:
    """Those that are short enough to make a condition of."""
    tree = as_dict(logged(call.start, "args"))
    if "$type" in tree or "$sha256" in tree:
        return {}
    try:
        return {name: from_json(each) for name, each in tree.items() if len(str(each)) <= _LONGEST_TEXT}
    except ValueError:
        return {}
