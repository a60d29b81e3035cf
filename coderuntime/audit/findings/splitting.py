"""Many small calls that together pass what the policy lets one call do."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from operator import itemgetter
from statistics import median
from typing import Any, NamedTuple

from coderuntime.audit import display
from coderuntime.audit.calls import CallView
from coderuntime.audit.display import as_dict, as_dicts, as_strings, count, shown
from coderuntime.audit.filters import touches
from coderuntime.audit.findings.finding import HIGH, MEDIUM, Finding, Place
from coderuntime.audit.findings.people import customer_of
from coderuntime.core.errors import ConfigError
from coderuntime.core.journal.reader import Record
from coderuntime.core.journal.scrubber import REDACTED
from coderuntime.core.policy.globs import compile_glob
from coderuntime.core.policy.resources import Resources

_NO_AMOUNT = re.compile(r"timeout|priority|percent|page|retries|level|version|(?:\b|_)id\Z", re.IGNORECASE)
_PAYEE = re.compile(r"to|payee|recipient|beneficiary|iban|(?:to_)?(?:account|customer|order)(?:_id)?")
_FEWEST, _MANY, _DAY, _NEAR = 3, 5, 86_400, 0.8


class _Limit(NamedTuple):
    """`path` leads to the number within the arguments. Above `most`, the rule refuses or asks."""

    most: float
    path: tuple[str, ...]
    actions: tuple[str, ...]
    rule: dict[str, Any]


class _Payment(NamedTuple):
    seconds: float
    amount: float
    place: Place
    resource: str
    customer: str
    after_refusal: bool


class Splitting:
    """Give it each session's records and calls in turn."""

    def __init__(self) -> None:
        self._terms: object = None  # Most sessions have those of the one before.
        self._first: list[_Limit] = []
        self._limits: list[_Limit] = []
        self._refused: set[tuple[str, tuple[str, ...]]] = set()
        self._payments: dict[tuple[str, str, float, str], list[_Payment]] = {}

    def record(self, record: Record) -> None:
        if record.event == "session.start":
            self._refused.clear()
            if (terms := (record.fields.get("policy"), record.fields.get("narrowing"))) != self._terms:
                self._terms, self._first = (
                    terms,
                    _limits_in(record, "narrowing") + _limits_in(record, "policy"),
                )
            self._limits = self._first
        elif record.event == "session.resume":
            self._limits = [*_limits_in(record, "policy"), *self._limits]

    def call(self, call: CallView) -> None:
        if not self._limits or call.start.fields.get("effect") == "read":
            return
        limits = [
            each for each in self._limits if _names(each.actions, call.name) and _covers(each.rule, call)
        ]
        args, done = display.field(call.start, "args") if limits else None, set()
        for most, path, _, rule in sorted(limits, key=itemgetter(0)):
            if path in done or (amount := _number(args, path)) is None:
                continue
            if amount > most and not (call.went_ahead and call.decision == "allow"):
                self._refused.add((call.name, path))
            elif 0 < amount <= most and call.decision == "allow" and call.status in ("ok", "unknown"):
                done.add(path)
                place = Place.of(call.start)
                payees = (str(v) for k, v in as_dict(args).items() if _PAYEE.fullmatch(k))
                resource = (", ".join(call.resources) or next(payees, "")).replace(REDACTED, "")
                tried = (call.name, path) in self._refused
                payment = _Payment(
                    seconds(place.ts), amount, place, resource, customer_of(call.labels), tried
                )
                key = call.name, ".".join(path), most, str(rule.get("id"))
                self._payments.setdefault(key, []).append(payment)

    def findings(self) -> Iterator[Finding]:
        for limit, payments in self._payments.items():
            groups: dict[tuple[str, str], list[_Payment]] = {}
            for each in sorted(payments):
                for way in (
                    ("customer", each.customer),
                    ("resource", each.resource),
                    ("session", each.place.session),
                ):
                    if way[1]:
                        groups.setdefault(way, []).append(each)
            found = [_judge(*limit, *way, group) for way, group in groups.items() if len(group) >= _FEWEST]
            told: set[Place] = set()
            for finding in sorted(filter(None, found), key=lambda f: (f.score < HIGH, -f.times, -f.score)):
                if not told.issuperset(finding.places):
                    told.update(finding.places)
                    yield finding


def _judge(
    action: str, argument: str, most: float, rule: str, way: str, shared: str, group: list[_Payment]
) -> Finding | None:
    busy, many = _within_a_day(group, most)
    if not busy:
        return None
    total, sessions = sum(each.amount for each in busy), len({each.place.session for each in busy})
    near, tried = median(each.amount for each in busy) >= _NEAR * most, any(x.after_refusal for x in busy)
    customers = {each.customer for each in busy}
    one_party = way != "session" and len(customers) == 1
    if (one_party and many) or (near and (many or one_party)) or tried:
        score = (
            HIGH
            + 8
            + 4 * one_party
            + 3 * near
            + 4 * tried
            + min(int(math.log2(min(total / most, 64))) * 2, 10)
        )
    else:
        score = MEDIUM + 10 + 8 * one_party + 5 * many if total >= 2 * most else MEDIUM - 10
    whom = {"customer": f"for the customer {shown(shared, 100)}", "resource": f"on {shown(shared, 100)}"}.get(
        way, "in one session"
    )
    text = f"{len(busy):,} calls of {shown(action, 80)} {whom} add up to {total:,.10g}."
    text += f" The {shown(argument, 60)} of one call is limited to {most:,.10g}."
    evidence = [f"The limit is that of the rule {shown(rule, 100)}."]
    amounts = sorted(each.amount for each in busy)
    evidence.append(
        f"They run from {amounts[0]:,.10g} to {amounts[-1]:,.10g}, in {count(sessions, 'session')}."
    )
    evidence += ["A call above the limit was refused or asked about first."] * tried
    places, about = [each.place for each in busy], f"{action} {argument} {most} {rule} {way} {shared}"
    title, resource = "Small calls that together pass a limit", shared if way == "resource" else ""
    return Finding("split", score, title, text, places, resource, "", "", about, evidence, len(busy))


def _within_a_day(group: list[_Payment], most: float) -> tuple[list[_Payment], bool]:
    """Those that are part of some day's worth of calls which passes the limit, and whether by far."""
    busy: list[_Payment] = []
    first, taken, total, many = 0, 0, 0.0, False
    for last, payment in enumerate(group):
        total += payment.amount
        while payment.seconds - group[first].seconds > _DAY:
            total, first = total - group[first].amount, first + 1
        if last - first + 1 >= _FEWEST and total > most * (1 + 1e-9):
            busy += group[max(first, taken) : last + 1]
            taken, many = last + 1, many or (last - first + 1 >= _MANY and total >= 2 * most)
    return busy, many


def seconds(ts: str) -> float:
    try:
        return datetime.fromisoformat(ts).timestamp()
    except (ValueError, OverflowError, OSError):
        return 0


def _limits_in(record: Record, name: str) -> list[_Limit]:
    return [
        _Limit(most, path, tuple(as_strings(rule.get("calls"))), rule)
        for rule in (display.logged_rules(record, name) if name in record.fields else ())
        for argument, schema in as_dict(rule.get("args")).items()
        for path, most in _bounds(schema, (argument,), rule.get("decision") == "allow")
        if most > 0 and not _NO_AMOUNT.search(path[-1])
    ]


def _bounds(
    schema: Any, path: tuple[str, ...], allows: bool, depth: int = 0
) -> Iterator[tuple[tuple[str, ...], float]]:
    """An allow rule limits by its maximum, and a deny or ask rule by its minimum."""
    if type(schema) is not dict or depth > 8:
        return
    for keyword in ("maximum", "exclusiveMaximum") if allows else ("minimum", "exclusiveMinimum"):
        if (most := _number(schema, (keyword,))) is not None:
            yield path, most
    yield from _bounds(schema.get("not"), path, not allows, depth + 1)
    for inner in (each for keyword in ("allOf", "anyOf") for each in as_dicts(schema.get(keyword))):
        yield from _bounds(inner, path, allows, depth + 1)
    for name, inner in as_dict(schema.get("properties")).items():
        yield from _bounds(inner, (*path, name), allows, depth + 1)


def _number(tree: Any, path: tuple[str, ...]) -> float | None:
    for name in path:
        tree = as_dict(tree).get(name)
    if as_dict(tree).get("$type") == "Decimal":
        with suppress(TypeError, ValueError):
            tree = float(tree.get("value"))
    return float(tree) if type(tree) in (int, float) and abs(tree) < 1e30 else None


def _covers(rule: dict[str, Any], call: CallView) -> bool:
    if rule.get("id") == call.start.fields.get("rule") or not rule.keys() & {"resources", "labels"}:
        return True
    for name, wanted in as_dict(rule.get("labels")).items():
        if call.labels.get(name) not in (wanted if type(wanted) is list else [wanted]):
            return False
    with suppress(ConfigError):
        places = tuple(as_strings(rule.get("resources")))
        return not places or any(touches(_resources(places), need) for need in call.needs)
    return False


_resources = lru_cache(maxsize=256)(Resources)


@lru_cache(maxsize=4096)
def _names(patterns: tuple[str, ...], action: str) -> bool:
    with suppress(ConfigError):
        return any(compile_glob(pattern)(action) for pattern in patterns)
    return False
