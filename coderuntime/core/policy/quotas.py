"""A rule's `max_total`, `per` and `window`: what it counts, and in which counts."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

from coderuntime.core.errors import ConfigError

QUOTA_KEYS = ("max_total", "per", "window")
CALLS = ""
"""The measure of `max_calls`. Any other is the name of an argument."""
_PLACES = 30
ONE: int = 10**_PLACES
"""Amounts are whole numbers of this part of one, so sums are exact. Anything finer is rounded up."""
_LARGEST, _MOST_DIGITS = 10**60, 400
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_WINDOW = re.compile(r"([0-9]{1,6}(?:\.[0-9]{1,6})?) ?([smhdw])")
_PER = re.compile(r"all|resource|labels\.[\w.-]+")
_NOT_MEANING = ("id", "reason", "decision", "max_calls")


@dataclass(frozen=True, slots=True)
class Quota:
    limits: Mapping[str, int]
    """By measure, in parts of `ONE`."""
    max_total: Mapping[str, int | float]
    per: tuple[str, ...]
    window: str
    seconds: float | None
    meaning: str
    """Names its counts. Rewording the rule or changing its limit leaves this as it is."""

    @property
    def labels(self) -> list[str]:
        return [each.removeprefix("labels.") for each in self.per if each.startswith("labels.")]

    def amounts(self, args: Mapping[str, Any]) -> dict[str, int | None]:
        """What a call adds to each measure. None is doubtful."""
        return {name: ONE if name == CALLS else _counted(args.get(name)) for name in self.limits}


def _counted(value: object) -> int | None:
    """A number too large or too long to add up is over every limit. As a doubt, it might go uncounted."""
    if (amount := amount_of(value)) is not None or type(value) is bool:
        return amount
    if isinstance(value, Decimal) and value.is_nan():  # It can't even be compared.
        return None
    return _LARGEST * ONE + 1 if isinstance(value, (int, float, Decimal, Fraction)) and value > 0 else None


def number_of(value: object) -> Fraction | None:
    """A float counts as the number that was written, so ten times 0.1 is 1."""
    if type(value) is float:
        value = Decimal(repr(value))
    if isinstance(value, Decimal):
        if not value.is_finite() or max(abs(value.adjusted()), len(value.as_tuple().digits)) > _MOST_DIGITS:
            return None
    elif type(value) is bool or not isinstance(value, (int, Fraction)):
        return None
    return Fraction(value)


def amount_of(value: object) -> int | None:
    number = number_of(value)
    return math.ceil(number * ONE) if number is not None and 0 <= number < _LARGEST else None


def amount_text(amount: int) -> str:
    whole, part = divmod(amount, ONE)
    return f"{whole}.{part:0{_PLACES}}".rstrip("0").rstrip(".")


def read_quota(data: Mapping[str, Any], per: Sequence[str], rule: Mapping[str, Any]) -> Quota:
    """From a table that has any of the `QUOTA_KEYS`. `rule` is the rest of it, as data."""
    keys = [key for key in QUOTA_KEYS if key in data]
    if data["decision"] == "deny":
        raise ConfigError(f"{keys[0]} belongs on an allow or ask rule, which denies once it is spent")
    totals = _totals(data["max_total"]) if "max_total" in data else {}
    limits = {CALLS: rule["max_calls"] * ONE} if "max_calls" in rule else {}
    limits |= {name: amount_of(most) for name, most in totals.items()}
    if not limits:
        raise ConfigError(f"{keys[0]} does nothing without max_calls or max_total")
    for each in per:
        if not _PER.fullmatch(each):
            raise ConfigError(
                f'per takes "labels.NAME", "resource" or "all", not {each!r}. '
                "Leave it out to count in each session"
            )
    if "all" in per and len(set(per)) > 1:
        raise ConfigError('per = "all" is one count for everything, so it takes no other entry')
    seconds = _seconds(data["window"]) if "window" in data else None
    meant = {key: each for key, each in rule.items() if key not in _NOT_MEANING}
    meaning = json.dumps([_unordered(meant), sorted(set(per)), seconds], sort_keys=True)
    return Quota(limits, totals, tuple(per), data.get("window", ""), seconds, meaning)


def _totals(table: object) -> dict[str, Any]:
    if not isinstance(table, Mapping) or not table or not all(isinstance(k, str) and k for k in table):
        raise ConfigError("max_total must give a limit for each argument, as in { amount = 500 }")
    totals = {name: float(most) if isinstance(most, Decimal) else most for name, most in table.items()}
    for name, most in totals.items():
        amount = amount_of(table[name])
        if type(most) not in (int, float) or amount is None or amount != amount_of(most):
            raise ConfigError(
                f"max_total.{name} must be zero or more, and a whole number or one of up to 15 digits, "
                f"not {table[name]!r}"
            )
    return totals


def _seconds(window: object) -> float:
    found = _WINDOW.fullmatch(window) if isinstance(window, str) else None
    if not found or not 0 < (seconds := float(Decimal(found[1]) * _SECONDS[found[2]])) < 1e10:
        raise ConfigError(f'window must be a time such as "30s", "10m", "24h" or "7d", not {window!r}')
    return seconds


def _unordered(tree: Any, key: str = "") -> Any:
    """The same for any order of a rule's lists, for 100.0 as for 100, and whatever a schema's notes say."""
    if isinstance(tree, dict):
        notes = ("title", "description", "$comment")
        return {k: _unordered(v, k) for k, v in tree.items() if not (k in notes and isinstance(v, str))}
    if isinstance(tree, list):
        items = [json.dumps(_unordered(each), sort_keys=True) for each in tree]
        return items if key in ("const", "prefixItems") else sorted(set(items))
    return int(tree) if isinstance(tree, float) and tree.is_integer() else tree
