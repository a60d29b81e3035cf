"""Filling in a path, so that no parameter can lead to another operation than the one that rules saw."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from urllib.parse import quote, unquote

from coderuntime import InvalidCall

PLACEHOLDER = re.compile(r"\{([^{}/]+)\}")
_LONGEST = 8000


@dataclass(eq=False)
class Route:
    method: str
    template: str
    action: str | None = None
    """Its name as `capability.action`, if it is offered."""
    wide: set[str] = field(default_factory=set)
    """The parameters that the document says may span segments."""

    def __post_init__(self) -> None:
        self._segments = self.template.rstrip("/").split("/")
        self._patterns = [PLACEHOLDER.sub("?*", each.replace("[", "[[]")).lower() for each in self._segments]

    def __str__(self) -> str:
        return f"{self.method.upper()} {self.template}"

    def matches(self, path: str) -> bool:
        """As the most forgiving server would have it: decoded, in any case, with or without a last slash."""
        given = path.lower().rstrip("/").split("/")
        if (extra := len(given) - len(self._patterns)) > 0:
            for at in (at for at, each in enumerate(self._segments) if each[1:-1] in self.wide):
                given[at : at + extra + 1] = ["/".join(given[at : at + extra + 1])]
                break
        return len(given) == len(self._patterns) and all(map(fnmatchcase, given, self._patterns))


class Routes:
    """All of a document's, offered or not."""

    def __init__(self, encode_slashes: bool) -> None:
        self._encode_slashes = encode_slashes
        self._by_method: dict[str, list[Route]] = defaultdict(list)
        self._rivals: dict[Route, list[Route]] = {}

    def add(self, method: str, template: str) -> Route:
        self._by_method[method].append(route := Route(method, template))
        return route

    def find(self, method: str, path: str) -> Iterator[Route]:
        """Those that a server might take this path for."""
        found = [each for each in self._by_method.get(method, ()) if each.matches(path)]
        return (each for each in found if not any(_covers(each, other) for other in found))

    def fill(self, route: Route, values: Mapping[str, str]) -> str:
        """The path, escaped, from `values` that are escaped already. Raises InvalidCall."""
        parts = PLACEHOLDER.split(route.template)
        parts[::2] = [quote(each, safe="/%:@!$&'()*+,;=") for each in parts[::2]]
        parts[1::2] = [self._checked(route, name, values[name]) for name in parts[1::2]]
        plain = unquote(path := "".join(parts))
        if len(path) > _LONGEST:
            raise InvalidCall(f"The path is longer than {_LONGEST:,} characters.")
        if {".", ".."} & {each.partition(";")[0].strip() for each in plain.split("/")}:
            raise InvalidCall(f"A parameter of {route} can't be . or .., which would change the route.")
        if route not in self._rivals:
            every = self._by_method[route.method]
            self._rivals[route] = [each for each in every if not each.matches(route.template)]
        for rival in self._rivals[route] if values else ():
            if rival.matches(plain):
                advice = f" Call caps.{rival.action} for that." if rival.action else ""
                raise InvalidCall(f"{plain} would reach {rival}, and not {route}.{advice}")
        return path

    def _checked(self, route: Route, name: str, value: str) -> str:
        plain = unquote(value)
        if "\\" in plain or re.search("[\0-\x1f\x7f]", plain):
            raise InvalidCall(f"The path parameter {name!r} can't hold a backslash or a control character.")
        # Many servers decode %2F before they choose the route.
        if "/" in plain and name not in route.wide and not self._encode_slashes:
            raise InvalidCall(f"The path parameter {name!r} can't hold a /, which could change the route.")
        if not all(each.strip() for each in plain.split("/")):
            raise InvalidCall(f"The path parameter {name!r} can't be empty, or have an empty part.")
        return value.replace("%2F", "/") if name in route.wide else value


def _covers(route: Route, other: Route) -> bool:
    return route.matches(other.template) and not other.matches(route.template)
