"""Matching a call's resource, a path-like name, a URL or a command line, against a rule's patterns.

A rule that permits reads its patterns narrowly. One that restricts reads them *broadly*, taking in other
spellings of the same thing, so that a doubt never works in the snippet's favour.
"""

import posixpath
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache

from coderuntime.core.binding.context import Kind, usual_kind
from coderuntime.core.errors import ConfigError
from coderuntime.core.policy.commands import CommandPattern, split_words
from coderuntime.core.policy.globs import Matcher, compile_glob, is_literal
from coderuntime.core.policy.urls import MalformedUrl, Url, UrlPattern, has_scheme, parse_url

_BRACES = re.compile(r"(?<!\[)\{[^{},]*,[^{}]*\}")
_LONGEST_COMMAND = 1 << 21
_LONGEST_NAME = 1 << 18
_LONGEST_COMPOSED = 1 << 13  # Composing accents takes quadratic time.
_LONGEST_CACHED = 2048
_cached_url = lru_cache(maxsize=256)(parse_url)


Need = tuple[str, str | None] | tuple[str, str, Kind]
"""An operation, the resource that it is performed on, and that resource's kind if it was stated."""


def kind_of(need: Need) -> Kind | None:
    return need[2] if len(need) == 3 else usual_kind(need[0])


def is_url(resource: str, kind: Kind | None) -> bool:
    return kind == "url" or (kind != "name" and has_scheme(resource) is not None)


def one_spelling(need: Need) -> str | None:
    """The same for the spellings of one resource, so that none of them has a count of its own."""
    resource, kind = need[1], kind_of(need)
    if resource is None:
        return None
    with suppress(ValueError):
        if kind == "command":
            return "\0".join(split_words(resource))
        if is_url(resource, kind):
            return str(_parse(resource))
    return _tidy(_composed(resource) if len(resource) <= _LONGEST_COMPOSED else resource)


class Resources:
    """A rule's resource patterns, compiled."""

    labels: frozenset[str] = frozenset()
    """The names of those that are yet to be put in."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self.patterns = tuple(patterns)
        self.everything = "**" in patterns
        names: set[str] = set()
        for pattern in patterns:
            if _BRACES.search(pattern):
                raise ConfigError(
                    f"{pattern!r} has braces, which globs lack. Give one pattern for each alternative, "
                    "or write [{] for a literal brace"
                )
            if has_scheme(pattern):
                UrlPattern(pattern)  # A mistake in it is reported now.
            else:
                names |= {pattern, _tidy(pattern + "**" if pattern.endswith("/") else pattern)}
        self._names = names
        self._literals = frozenset(filter(is_literal, names))
        self._globs = [compile_glob(each) for each in names - self._literals]
        # Whoever denies `app/[id]/**` may well mean a folder of that very name.
        bracketed = {each.replace("[", "[[]") for each in names}
        self._variants = [compile_glob(each) for each in {*bracketed, *map(_composed, bracketed)} - names]

    def matches(self, need: Need, broadly: bool) -> bool:
        """Raises ValueError for a resource that is malformed or too long."""
        resource, kind = need[1], kind_of(need)
        if resource is None:
            return False
        if self.everything:
            return True
        most = _LONGEST_COMPOSED if broadly and not resource.isascii() else _LONGEST_NAME
        if len(resource) > (most := _LONGEST_COMMAND if kind == "command" else most):
            raise MalformedUrl(f"rules match resources of up to {most:,} characters; use a shorter one")
        if kind == "command":
            argv = split_words(resource)
            return any(pattern.matches(argv, broadly) for pattern in self._command_patterns)
        if kind == "url" or ("://" in resource and is_url(resource, kind)):
            url = _parse(resource)
            return any(pattern.matches(url, broadly) for pattern in self._url_patterns)
        if broadly:
            tidy = _tidy(resource)
            if tidy == resource and tidy.isascii() and not self._variants:
                return self._has(tidy)
            names = {tidy, _composed(tidy), resource if tidy else ""}
            return any(self._has(name) or any(glob(name) for glob in self._variants) for name in names)
        if resource == ".":
            return self._has("")
        if resource[-1:] == "/" and kind == "path":
            # A folder may be opened on the way to what is allowed. Each entry is then checked.
            folder = _tidy(resource)
            return self._has(folder) or any(glob(folder) for glob in self._folders)
        return self._has(resource) and (".." not in resource or self._has(_tidy(resource)))

    def names_host(self, resource: str) -> bool:
        """Whether a pattern with no wildcard in its host matches this URL."""
        url = _parse(resource)
        return any(each.names_host and each.matches(url, False) for each in self._url_patterns)

    def _has(self, name: str) -> bool:
        if name in self._literals:
            return True
        for glob in self._globs:  # noqa: SIM110  On every call's path, and twice as fast as any().
            if glob(name):
                return True
        return False

    @cached_property
    def _folders(self) -> list[Matcher]:
        """Matchers for the folders in which something might match."""
        folders = {""} if self._names - {"", "."} else set()
        for name in self._names:
            head, deep, _ = name.partition("**")
            folders.update(head[: slash.start()] for slash in re.finditer("/", head))
            if deep:
                folders.add(head + deep)
        return [compile_glob(each) for each in folders]

    @cached_property
    def _command_patterns(self) -> list[CommandPattern]:
        return [CommandPattern(pattern) for pattern in self.patterns]

    @cached_property
    def _url_patterns(self) -> list[UrlPattern]:
        return self._as_urls(self.patterns)

    @staticmethod
    def _as_urls(patterns: Sequence[str]) -> list[UrlPattern]:
        """Against a URL, a pattern with no scheme is read as `host[:port][/path]`, if it can be."""
        found = []
        for pattern in patterns:
            with suppress(ConfigError):
                found.append(UrlPattern(pattern))
        return found


def _tidy(name: str) -> str:
    """The root, `.`, has no segments, so that a rule on dotfiles leaves it alone."""
    name = posixpath.normpath(name)
    return "" if name == "." else name


def _composed(name: str) -> str:
    """An accent may be part of its letter or follow it, and the two look alike."""
    return unicodedata.normalize("NFC", name)


def _parse(resource: str) -> Url:
    return _cached_url(resource) if len(resource) <= _LONGEST_CACHED else parse_url(resource)
