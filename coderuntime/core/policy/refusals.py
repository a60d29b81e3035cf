"""The policy's reasons to refuse, as the model reads them. None tells of another session's calls."""

import math
import time

from coderuntime.core.policy.counts import Shortfall
from coderuntime.core.policy.quotas import CALLS, amount_text
from coderuntime.core.policy.resources import Need
from coderuntime.core.policy.rules import Rule
from coderuntime.core.spelling import sentence

_LONGEST_SHOWN = 300


def denied(rule: Rule | None, need: Need) -> str:
    if rule is None:
        return f"no rule allows {_shown(need)}."
    why = f" after {' or '.join(rule.after)}" if rule.after else ""
    why += f", as this session has no label {' or '.join(rule.missing_labels)}" if rule.missing_labels else ""
    return f'the rule "{rule.id}" denies {_shown(need)}{why}.{_reason(rule)}'


def by_limit(rule: Rule, need: Need, why: str) -> str:
    return f'{_shown(need)} is refused: the rule "{rule.id}" {why}.{_reason(rule)}'


def limit_text(rule: Rule, measure: str) -> str:
    """As in `max_total = 500 of amount for each customer in any 24h`."""
    assert rule.quota is not None
    limit, per, window = amount_text(rule.quota.limits[measure]), rule.quota.per, rule.quota.window
    text = f"max_calls = {limit}" if measure == CALLS else f"max_total = {limit} of {measure}"
    each = "each " + " and ".join(name.removeprefix("labels.") for name in per)
    scope = "a session" if not per else "all sessions together" if "all" in per else each
    return f"{text} for {scope}" + (f" in any {window}" if window else "")


def falls_short(rule: Rule, measure: str, short: Shortfall) -> str:
    text = f"has {limit_text(rule, measure)}, and {amount_text(short.left)} is left"
    if short.draw.amount > short.draw.limit:
        return text if measure == CALLS else f"{text}. This call alone is over the limit"
    if short.fits_at == math.inf:
        return text
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(math.ceil(short.fits_at)))
    return f"{text}. The window reopens for this call at {when} UTC, in {_span(short.fits_at - short.now)}"


def _span(seconds: float) -> str:
    if seconds <= 120:
        return f"{math.ceil(seconds)} s"
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def _reason(rule: Rule) -> str:
    return f" {sentence(rule.reason)}" if rule.reason else ""


def _shown(need: Need) -> str:
    operation, resource = need[:2]
    if resource is None:
        return operation
    return f"{operation} on {resource[:_LONGEST_SHOWN]}{'...' * (len(resource) > _LONGEST_SHOWN)}"
