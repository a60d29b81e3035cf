"""A large capability's actions by area, for the prompt and for `help`."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_VERBS = frozenset({"add", "create", "delete", "describe", "get", "list", "put", "remove", "set", "update"})
OTHER = "other"


def words_in(text: str) -> list[str]:
    """`listHTTPRoutes` and `list_http_routes` have the same."""
    return re.findall(r"[^\W_]+", _WORD_START.sub(" ", text).lower())


def by_area(stated: Mapping[str, str | None]) -> dict[str, list[str]]:
    """The names under each area, the largest first. One with no stated area goes by how it starts."""
    words = {name: words_in(name) for name, area in stated.items() if not area}
    everywhere = set.intersection(*map(set, words.values())) if words else set()
    passed_over = _VERBS | everywhere
    starts = {name: next((w for w in each if w not in passed_over), OTHER) for name, each in words.items()}
    uses, areas = Counter(starts.values()), defaultdict(list)
    for name, area in stated.items():
        areas[area or (starts[name] if uses[starts[name]] > 1 else OTHER)].append(name)
    return dict(sorted(areas.items(), key=lambda each: (each[0] == OTHER, -len(each[1]), each[0])))


def overview(stated: Mapping[str, str | None], room: int) -> str:
    """One line of at most `room` characters, or none if it would say nothing."""
    areas = by_area(stated)
    if not areas.keys() - {OTHER}:
        return ""
    if len(line := "Areas: " + ", ".join(f"{area} ({len(names)})" for area, names in areas.items())) <= room:
        return line
    names = [area for area in areas if area != OTHER]
    if len(line := f"Areas: {', '.join(names)}") <= room:
        return line
    start = line[: max(room - len(f" and {len(names)} more") + 2, 0)].rpartition(", ")[0]
    return start and f"{start} and {len(names) - start.count(', ') - 1} more"
