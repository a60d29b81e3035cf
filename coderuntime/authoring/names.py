"""Names that a snippet can write after a dot, and the words that name an author's mistake."""

import keyword
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from coderuntime.core.errors import ConfigError
from coderuntime.core.spelling import unknown


def python_name(name: str, filler: str) -> str:
    """The nearest public identifier. `filler` goes before a name that can't start one."""
    safe = re.sub(r"\W+", "_", unicodedata.normalize("NFKC", name)).lstrip("_")
    if not safe.isidentifier():
        safe = f"{filler}_{re.sub(r'[^A-Za-z0-9_]', '_', safe)}".rstrip("_")
    return f"{safe}_" if keyword.iskeyword(safe) else safe


def check_name(name: object, kind: str) -> str:
    """Refuse a name for a capability or action that a snippet could not write."""
    if not isinstance(name, str):
        raise ConfigError(f"the {kind}'s name must be a str, not {type(name).__name__}.")
    if name != (safe := python_name(name, kind)):
        raise ConfigError(
            f"{name!r} can't name the {kind}: snippets write it after a dot, so it must be an identifier "
            f"that is no keyword and has no leading underscore. Try {safe!r}."
        )
    return name


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence, with a space before it, that offers the likeliest of the known names."""
    word, choices = name[:100] if isinstance(name, str) else "", list(known)
    return unknown("name", word, choices).removeprefix(f"unknown name {word!r}.") if choices else ""


def refuse_unknown(given: Iterable[Any], known: Collection[str], words: str) -> None:
    """`words` has a `{}` for the name."""
    for name in given:
        if name not in known:
            raise ConfigError(f"{words.format(repr(name))}.{suggest(name, known)}")


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{culprit}: {error}") from None
