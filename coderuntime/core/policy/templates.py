"""Resource patterns with `${labels.NAME}` in them. A label goes in as literal text, whatever it holds."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from urllib.parse import quote

from coderuntime.core.errors import ConfigError
from coderuntime.core.policy.commands import CommandPattern, split_words
from coderuntime.core.policy.globs import escape
from coderuntime.core.policy.resources import Need, Resources, is_url, kind_of
from coderuntime.core.policy.urls import UrlPattern, has_scheme

SLOT = re.compile(r"\$\{labels\.([\w.-]+)\}")
_IN_BRACKETS = re.compile(r"\[[^]/]*\$\{labels\.")
_HOST = r"[\w-]+(?:\.[\w-]+)*(?::\d+)?"
_ORIGIN = re.compile(rf"[A-Za-z][A-Za-z0-9+.-]*://{_HOST}(?=/|\Z)")
_LONGEST_LABEL = 4096


class Template(Resources):
    """Patterns that no call is put to until `Filled` has a session's labels in them."""

    def __init__(self, patterns: Sequence[str]) -> None:
        for pattern in patterns:
            if "${labels" in SLOT.sub("", pattern) or _IN_BRACKETS.search(pattern):
                raise ConfigError(
                    f"{pattern!r} misplaces a label. Write ${{labels.NAME}}, outside any [brackets]"
                )
        super().__init__([SLOT.sub("1", pattern) for pattern in patterns])
        self.patterns = tuple(patterns)
        self.labels = frozenset(name for pattern in patterns for name in SLOT.findall(pattern))


def read_patterns(patterns: Sequence[str]) -> Resources | None:
    if not patterns:
        return None
    return Template(patterns) if any("${labels" in each for each in patterns) else Resources(patterns)


class Filled(Resources):
    """A template for one session. Names, URLs and commands each have their own way to quote a label.

    Where a label can't be literal, as `..` can't, the patterns are doubtful: they match only broadly.
    """

    def __init__(self, template: Resources, labels: Mapping[str, str]) -> None:
        self._doubtful: set[str] = set()

        def filled(kind: str, fill: Callable[[str, Mapping[str, str]], str]) -> list[str]:
            found = []
            for pattern in template.patterns:
                try:
                    found.append(fill(pattern, labels) if SLOT.search(pattern) else pattern)
                except (ValueError, ConfigError):
                    self._doubtful.add(kind)
            return found

        super().__init__([each for each in filled("name", _as_name) if not has_scheme(each)])
        self.patterns = tuple(SLOT.sub(lambda slot: labels[slot[1]], each) for each in template.patterns)
        self._url_patterns = self._as_urls(filled("url", _as_url))
        self._command_patterns = [*map(CommandPattern, filled("command", _as_command))]

    def matches(self, need: Need, broadly: bool) -> bool:
        if broadly and self._doubtful and need[1] is not None:
            kind = kind_of(need)
            if (kind if kind == "command" else "url" if is_url(need[1], kind) else "name") in self._doubtful:
                return True
        return super().matches(need, broadly)


def _value(slot: re.Match[str], labels: Mapping[str, str]) -> str:
    """Raises ValueError for a label that tidying a path would remove, or that would leave its folder."""
    value = labels[slot[1]]
    segments = _ORIGIN.sub("", value, 1).split("/") if slot.start() == 0 else value.split("/")
    rooted = slot.start() == 0 and not segments[0]
    if not 0 < len(value) <= _LONGEST_LABEL or "\0" in value or {"", ".", ".."} & {*segments[rooted:]}:
        raise ValueError
    return value


def _as_name(pattern: str, labels: Mapping[str, str]) -> str:
    name = SLOT.sub(lambda slot: escape(_value(slot, labels)), pattern)
    if not has_scheme(name):
        Resources([name])
    return name


def _as_command(pattern: str, labels: Mapping[str, str]) -> str:
    words = split_words(pattern)
    return shlex.join(SLOT.sub(lambda slot: escape(_value(slot, labels)), word) for word in words)


def _as_url(pattern: str, labels: Mapping[str, str]) -> str:
    def in_path(text: str) -> str:
        return quote(text, safe="/*&=+").replace("*", "[*]")

    def quoted(slot: re.Match[str]) -> str:
        value, before = _value(slot, labels), pattern[: slot.start()].split("://", 1)[-1]
        if "?" in before:
            return quote(value, safe="*").replace("*", "[*]")
        if "/" in before:
            return in_path(value)
        if slot.start() == 0 and (origin := _ORIGIN.match(value)):
            return origin[0] + in_path(value[origin.end() :])
        if not re.fullmatch(_HOST, value):
            raise ValueError
        return value

    url = SLOT.sub(quoted, pattern)
    UrlPattern(url)
    return url
