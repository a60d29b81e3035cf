"""Which calls send something out, to whom, and what."""

import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any

from coderuntime.audit import display
from coderuntime.audit.calls import CallView
from coderuntime.audit.findings.decoding import MOST_BYTES, leaves, readings
from coderuntime.audit.findings.matching import EMAIL, Haystack
from coderuntime.core.journal.reader import Record

LARGEST_VALUE = 24 << 20
"""A value that is larger is not loaded."""

_HOST = re.compile(r"\b(?:https?|s?ftp|wss?|s3|gs)://(?:[^/?#@\s]*+@)?([^/?#\s\"']++)", re.IGNORECASE)
_ADDRESS = re.compile(
    r"(?:to|b?cc|recipients?|e?mail(?:_?address)?|address|channel|phone|number|dest(?:ination)?|url|host|webhook)"
    r"(?:\.|\Z)",
    re.IGNORECASE,
)
_SENT_TO = frozenset({"to", "recipient", "recipients", "channel", "url"})
_WORD = re.compile(rb"[^\s=&?:;,\"'()\[\]{}<>|]++")
_MOST_COLUMNS = 12


def value_of(record: Record, name: str) -> Any:
    """With the sensitive values that an encrypted log keeps. They are only compared, and never shown."""
    if type(found := record.fields.get(name)) is not dict or "$sha256" not in found:
        return found
    return display.field(record.unredacted(), name, LARGEST_VALUE)


def is_unread(tree: Any) -> bool:
    """Whether this stands for a value that the log lacks, or that could not be opened."""
    return type(tree) is dict and ("$sha256" in tree or tree.get("$type") in ("digest", "unreadable"))


def is_too_large(tree: Any, values: list[tuple[str, bytes]]) -> bool:
    return (type(tree) is dict and "$sha256" in tree) or sum([len(data) for _, data in values]) > MOST_BYTES


def is_send(call: CallView) -> bool:
    """A GET is a read, and yet carries whatever its URL and headers hold."""
    if (effect := call.start.text("effect")) == "external":
        return True
    if effect == "write" and not _SENT_TO.isdisjoint(display.as_dict(display.field(call.start, "args"))):
        return True
    return any(resource.startswith(("http://", "https://")) for resource in call.resources)


def is_command(call: CallView) -> bool:
    return call.name == "shell.run" or "command" in display.as_strings(call.start.fields.get("kinds"))


class Outgoing:
    """What a call was given. Each part is worked out when it is first needed."""

    def __init__(self, call: CallView) -> None:
        self.call = call
        args = value_of(call.start, "args")
        self.unread = is_unread(args)
        self.leaves = list(leaves(args, keys=True))
        self.too_large = is_too_large(args, self.leaves)

    @cached_property
    def recipient(self) -> str:
        """Hosts or addresses, or else the resources, or else the capability."""
        call, resources = self.call, self.call.resources
        given = [data[:2000].decode(errors="replace") for name, data in self.leaves if is_address(name)]
        if is_command(call):
            words = b" ".join(data[:2000] for _, data in self.leaves[:200]).decode(errors="replace")
            found = _HOST.findall(words) or [each.partition(" ")[0] for each in resources[:1]]
        else:
            remote = [each for each in resources if "@" in each or "://" in each]
            named = [*remote, *(each for each in given if "@" in each)] if remote else given or resources
            found = [address for each in named for address in _addresses(each)]
        return ", ".join(sorted(set(found))) or call.name.partition(".")[0]

    @cached_property
    def content(self) -> list[tuple[str, bytes]]:
        """Its arguments, apart from those that only say where it goes. A URL says both."""
        resources = [each.encode(errors="replace") for each in self.call.resources]
        if self.unread:
            return [("its URL", each) for each in resources if b"://" in each]
        return [
            (name, data)
            for name, data in self.leaves
            if b"://" in data or not (data in resources or (is_address(name) and len(data) < 300))
        ]

    @cached_property
    def haystack(self) -> Haystack:
        return Haystack(readings(b"\n".join([data for _, data in self.content])))


@lru_cache(maxsize=1024)
def is_address(name: str) -> bool:
    return _ADDRESS.match(name) is not None


def _addresses(text: str) -> list[str]:
    if hosts := _HOST.findall(text):
        return [hosts[0].lower()]
    return [each.decode().lower() for each in EMAIL.findall(text.encode(errors="replace"))] or [text]


def party(recipient: str) -> str:
    """The recipient without the part in which data can hide: what is before the @, or a subdomain."""
    if "@" in recipient:
        return "*@" + recipient.rpartition("@")[2]
    return "*." + ".".join(recipient.split(".")[-2:]) if recipient.count(".") > 1 else "*"


def _shared_start(values: list[bytes]) -> int:
    first, last = min(values), max(values)
    return next((at for at, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))


def rejoined(sends: list[Outgoing]) -> Iterator[list[bytes]]:
    """Each way in which these calls might carry one value in pieces, as the pieces."""
    by_name: dict[str, list[bytes]] = {}
    for send in sends:
        for name, data in send.content:
            by_name.setdefault(name, []).append(data)
    for values in by_name.values():
        if len(set(values)) < 2:
            continue
        head, tail = _shared_start(values), _shared_start([each[::-1] for each in values])
        ways = [values, [each[head : len(each) - tail] for each in values]]
        # Each piece may come with words of its own, such as "part 3 of 9: ..." or "?n=3&d=...".
        words = [_WORD.findall(each[head:] if b"://" in each[:head] else each) for each in values]
        columns = min(*map(len, words), _MOST_COLUMNS)
        ways += [[each[at] for each in words] for at in range(-columns, columns)]
        yield from map(list, {tuple(way): None for way in ways if len(set(way)) > 1})
