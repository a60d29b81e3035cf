"""Filling in a path, so that no parameter can lead to another operation than the one that rules saw."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache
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
        self.length = len(self._segments)
        self._patterns = [PLACEHOLDER.sub("?*", each.replace("[", "[[]")).lower() for each in self._segments]

    def __str__(self) -> str:
        return f"{self.method.upper()} {self.template}"

    def matches(self, path: str, *, wide: bool = False) -> bool:
        """As the most forgiving server would have it: decoded, in any case, with or without a last slash.

        With `wide`, its last parameter may span segments even if the document does not say so.
        """
        given = path.lower().rstrip("/").split("/")
        readings, extra = [given], len(given) - len(self._patterns)
        if extra > 0:
            places = [at for at, each in enumerate(self._segments) if PLACEHOLDER.fullmatch(each)]
            starts = [at for at in places if self._segments[at][1:-1] in self.wide] + places[-1:] * wide
            readings = [
                [*given[:at], "/".join(given[at : at + extra + 1]), *given[at + extra + 1 :]] for at in starts
            ]
        return extra >= 0 and any(all(map(fnmatchcase, each, self._patterns)) for each in readings)


class Routes:
    """All of a document's, offered or not."""

    def __init__(self, encode_slashes: bool) -> None:
        self._encode_slashes = encode_slashes
        self._by_method: dict[str, list[Route]] = defaultdict(list)
        self._rivals = lru_cache(4096)(self._find_rivals)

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
        for rival in self._rivals(route, plain.rstrip("/").count("/") + 1):
            # A route that goes on from ours shares our parameters, however they are marked there.
            if rival.matches(plain, wide=rival.template.startswith(f"{route.template}/")):
                advice = f" Call caps.{rival.action} for that." if rival.action else ""
                raise InvalidCall(f"{plain} would reach {rival}, and not {route}.{advice}")
        return path

    def _find_rivals(self, route: Route, segments: int) -> list[Route]:
        """Those that a path of this length might reach, but for any that take all that `route` does."""
        spans = segments > route.length
        methods = ("head", "get") if route.method == "head" else (route.method,)  # GET's code answers HEAD.
        return [
            each
            for method in methods
            for each in self._by_method.get(method, ())
            if (spans or each.wide or each.length == segments) and not each.matches(route.template)
        ]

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
