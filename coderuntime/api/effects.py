"""What the model must know of a run's calls: what a failed run had done, and what handlers remarked on."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice

from coderuntime.core.results import CallRecord
from coderuntime.text import visible

_DONE = "These calls took effect before the run stopped. Don't repeat them:"
_UNKNOWN = "These calls may have taken effect. Check before you repeat them:"
_NAME_CHARS = 60
_EXAMPLES = (6, 2, 0)
_REMARKS, _REMARK_EXAMPLES = 5, 2


def effects(calls: Sequence[CallRecord], most: int) -> str:
    """A line for each action, with fewer examples and then fewer lines until it fits in `most` characters."""
    changing = [call for call in calls if call.effect in ("write", "external")]
    groups = {
        _DONE: _by_action(call for call in changing if call.status == "ok"),
        _UNKNOWN: _by_action(call for call in changing if _may_have_acted(call)),
    }
    lines = max(map(len, groups.values()))
    for examples in _EXAMPLES:
        if len(text := _listing(groups, examples, lines)) <= most:
            return text
    while len(text) > most and lines:
        lines //= 2
        text = _listing(groups, 0, lines)
    return text


def remarks(calls: Sequence[CallRecord], most: int) -> str:
    """A line for each action and remark, in the order in which they first came, within `most` characters."""
    grouped: dict[str, list[CallRecord]] = {}
    for call in calls:
        if call.remark:
            grouped.setdefault(f"{call.name} {visible(call.remark, one_line=True)}", []).append(call)
    for kept in range(min(len(grouped), _REMARKS), 0, -1):
        lines = [_line(same, _REMARK_EXAMPLES, what) for what, same in islice(grouped.items(), kept)]
        if rest := sum(map(len, islice(grouped.values(), kept, None))):
            lines.append(f"{_count(rest, 'more call')} with other remarks")
        if len(text := "\n".join(lines)) <= most:
            return text
    return ""


def _may_have_acted(call: CallRecord) -> bool:
    """A handler can fail, or be refused a further step, after it has acted. Only one that ran took time."""
    return call.status in ("unknown", "running") or (
        call.status in ("error", "denied") and call.duration_ms > 0
    )


def _by_action(calls: Iterable[CallRecord]) -> list[list[CallRecord]]:
    grouped: dict[str, list[CallRecord]] = {}
    for call in calls:
        grouped.setdefault(call.name, []).append(call)
    return list(grouped.values())


def _listing(groups: dict[str, list[list[CallRecord]]], examples: int, most_lines: int) -> str:
    lines = []
    for title, actions in groups.items():
        if actions:
            lines += [
                title,
                *(_line(calls, examples, f"  {calls[0].name}") for calls in actions[:most_lines]),
            ]
        if rest := actions[most_lines:]:
            lines.append(f"  {_count(sum(map(len, rest)), 'call')} of {_count(len(rest), 'other action')}")
    return "\n".join(lines)


def _line(calls: list[CallRecord], examples: int, what: str) -> str:
    """The first and the last of what they touched, which shows how far a loop got."""
    names = list(dict.fromkeys(name for call in calls for name in call.resources or _first_argument(call)))
    head = f"{what}, {_count(len(calls), 'call')}"
    if not (names and examples):
        return head
    if len(names) > examples:
        names[examples // 2 : -examples // 2] = ["..."]
    return f"{head}: {', '.join(map(_short, names))}"


def _first_argument(call: CallRecord) -> tuple[str, ...]:
    """What tells calls apart where the action names no resource."""
    name, value = next(iter(call.args.items()), ("", None))
    is_short = (
        len(value) <= _NAME_CHARS // 2 if type(value) is str else type(value) is int and abs(value) < 1e18
    )
    return (f"{name}={value!r}",) if is_short else ()


def _short(name: str) -> str:
    if len(name) > _NAME_CHARS:  # Cut between words: the log would not recognise half a secret.
        name = re.sub(r"[^\s/?]*\Z", "...", name[:_NAME_CHARS], count=1)
    return visible(name, one_line=True)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
