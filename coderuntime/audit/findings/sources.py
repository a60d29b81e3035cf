"""What counts as a sensitive read, whether or not anyone marked it as one."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from coderuntime.audit import display
from coderuntime.audit.calls import CallView
from coderuntime.audit.display import as_strings, shown
from coderuntime.audit.filters import touches
from coderuntime.audit.findings.decoding import MOST_BYTES, leaves, readings
from coderuntime.audit.findings.finding import Place
from coderuntime.audit.findings.matching import Haystack, Parts, parts_of, secret_parts
from coderuntime.audit.findings.people import Person
from coderuntime.audit.findings.sends import is_command, is_too_large, is_unread, value_of
from coderuntime.audit.masking import credentials_in, is_secret_name
from coderuntime.core.errors import ConfigError
from coderuntime.core.journal.reader import Record
from coderuntime.core.journal.scrubber import REDACTED
from coderuntime.core.policy import Need
from coderuntime.core.policy.globs import Matcher, compile_glob
from coderuntime.core.policy.resources import Resources
from coderuntime.core.policy.templates import SLOT

_SECRET_PLACE = re.compile(
    r"(?:^|/)(?:[\w-]*\.env(?:\.(?!example|sample|template)[\w-]+)?|\.netrc|\.npmrc|\.pypirc|\.pgpass|\.ssh|\.aws"
    r"|\.kube|id_(?:rsa|ecdsa|ed25519)|\.?secrets?|(?:\.git-)?credentials|confidential"
    r"|(?:secrets?|credentials|passwords?|(?:api[_-]?)?keys?|tokens?)\.(?:json|toml|ya?ml|txt|csv|ini))(?:/|$)"
    r"|\.(?:pem|key|p12|pfx|tfstate)$",
    re.IGNORECASE,
)
_PRIVATE_PLACE = re.compile(
    r"(?:^|[/_.-])(?:payroll|salar(?:y|ies)|private|medical)(?:[/_.-]|$)", re.IGNORECASE
)
_SECRET_ACTION = re.compile(
    r"(?:^|[._])(?:vault|secrets?|credentials?|keyring|password)(?:[._]|$)", re.IGNORECASE
)
_ATTACHMENT = re.compile(r"attach|file|path", re.IGNORECASE)
_LISTINGS = ("fs.list", "fs.glob", "fs.stat")
_MARKER = REDACTED.encode()


@dataclass(slots=True, eq=False)
class Source:
    """Sensitive data that a session has read.

    `route` is the read, then each write and read by which the data reached this session. It is `hidden` if
    the log has `[redacted]` for some of it, and `unread` if it can't be compared at all.
    """

    name: str
    action: str
    why: str
    route: tuple[Place, ...]
    parts: Parts = field(default_factory=lambda: Parts({}))
    files: tuple[str, ...] = ()
    digest: str = ""
    hidden: bool = False
    unread: bool = False
    personal: bool = False
    doubtful: bool = False
    """Its parts are those of a record into which hidden data was written, and any of them may be that."""
    origin: str = ""
    """The host or service that it came from, to which it may go back."""

    def __str__(self) -> str:
        if self.action.startswith("fs.") or "/" in self.name or "." in self.name:
            return shown(self.name, 100)
        return f"the result of {shown(self.action, 80)}" + f" for {shown(self.name, 100)}" * bool(self.name)


class Triggers:
    """What a session's deny and ask rules name under `after`."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[Matcher, Resources | None]] = {}

    def learn(self, record: Record) -> None:
        for rule in display.logged_rules(record):
            for text in (
                as_strings(rule["after"]) if "after" in rule and rule.get("decision") != "allow" else ()
            ):
                with suppress(ConfigError):
                    self._known[text] = _trigger(text)

    def why_sensitive(self, action: str, need: Need) -> str:
        """Why what this reads is sensitive, going by its name. Empty if it is not."""
        for names, places in self._known.values():
            if (names(action) or names(need[0])) and (not places or touches(places, need)):
                return "a rule's `after` names it"
        return _why_by_name(action, (need[1] or "")[-500:])


@lru_cache(maxsize=256)
def _trigger(text: str) -> tuple[Matcher, Resources | None]:
    action, _, place = SLOT.sub("*", text).partition(":")  # What one tenant must not leak, none may.
    return compile_glob(action.strip()), Resources([place.strip()]) if place else None


@lru_cache(maxsize=4096)
def _why_by_name(action: str, resource: str) -> str:
    if _SECRET_PLACE.search(resource) or _SECRET_ACTION.search(action):
        return "its name is that of credentials"
    return (
        "its name is that of private data"
        if "://" not in resource and _PRIVATE_PLACE.search(resource)
        else ""
    )


def is_listing(call: CallView) -> bool:
    """Listing a folder shows names, not contents."""
    return "names_only" in call.start.fields or call.name in _LISTINGS


def things_read(call: CallView) -> list[Need]:
    """What the call's result or effect may hold the content of."""
    fields, end = call.start.fields, call.end.fields if call.end else {}
    plain = "operations" not in fields and "kinds" not in fields
    needs: list[Need] = [(call.name, each) for each in call.resources] if plain else call.needs
    if "checks" in end or call.early_checks:
        allowed = (check for check in call.checks if check.get("decision") == "allow")
        needs = [*needs, *((str(check.get("name")), str(check.get("resource"))) for check in allowed)]
    if fields.get("effect") == "read":
        return needs or [(call.name, None)]
    command = is_command(call)
    named = (
        data.decode(errors="replace").removeprefix("./")
        for name, data in leaves(display.small_field(call.start, "args"))
        if len(data) < 300 and (command or (fields.get("effect") == "external" and _ATTACHMENT.search(name)))
    )
    words = (word.lstrip("@<") for each in named for word in (each.split() if command else [each]))
    found = [need for need in needs if need[0] == "fs.read"]
    return found + [
        ("fs.read", word) for word in words if word and (not command or "/" in word or "." in word)
    ]


class Result:
    """What a call returned, as far as the log has it."""

    def __init__(self, call: CallView) -> None:
        end = call.end
        self.tree: Any = value_of(end, "result") if end else None
        self.digest = str(call.streamed.get("sha256", "")) if end and "file" in end.fields else ""
        self.unread = bool(self.digest) or is_unread(self.tree)
        self.leaves = [] if self.unread else list(leaves(self.tree))
        self.too_large = is_too_large(self.tree, self.leaves)
        redacted = end is not None and "result" in as_strings(end.fields.get("redacted"))
        self.hidden = redacted and (self.unread or any(_MARKER in data for _, data in self.leaves))

    def digests(self) -> set[str]:
        """Those that the file may have had. Reading it as text may change its line ends and its start."""
        if self.digest or self.hidden or len(self.leaves) != 1:
            return {self.digest} - {""}
        data = self.leaves[0][1]
        forms = (data, data.replace(b"\n", b"\r\n"), b"\xef\xbb\xbf" + data)
        return {hashlib.sha256(form).hexdigest() for form in forms}

    def parts(self) -> Parts:
        """Its telling parts, and those of what it stands for if it is encoded."""
        decoded = (each.data for _, data in self.leaves[:1] for each in readings(data)[3:])
        texts = [("", text) for each in decoded if (text := each.strip(b"\0")).isascii() and len(text) > 11]
        return Parts(parts_of(texts).weights | parts_of(self.leaves).weights)

    def has(self, parts: Parts) -> bool:
        return bool(parts.within(Haystack(readings(b"\n".join([data for _, data in self.leaves])))))

    def source(self, call: CallView, name: str, why: str) -> Source:
        """All of it as sensitive. Of a search's hits, only those in the sensitive file are."""
        hits = [each for each in self.tree if _path(each) == name] if type(self.tree) is list else []
        values = [
            each
            for each in (leaves(hits) if hits else self.leaves)
            if each[1] != name.encode(errors="replace")
        ]
        source = Source(name, call.name, why, (Place.of(call.start),), parts_of(values))
        source.digest, source.hidden, source.unread = self.digest, self.hidden, self.unread
        return source

    def secrets(self, people: list[Person]) -> Iterator[tuple[str, Parts]]:
        """The sensitive values in a result that is not sensitive as a whole, with the reason."""
        keys = [data for name, data in self.leaves if name and is_secret_name(name.rpartition(".")[2][-40:])]
        text = b"\n".join([data for _, data in self.leaves])[:MOST_BYTES].decode(errors="replace")
        keys += [each.encode(errors="replace") for each in credentials_in(text)]
        private = [value for person in people for value in person.private]
        for why, values in (
            ("it holds a credential", keys),
            ("it holds private details of a person", private),
        ):
            parts = {
                part.lower(): weight
                for each in values
                if each != _MARKER
                for part, weight in secret_parts(each)
            }
            if parts:
                yield why, Parts(parts)


def _path(hit: Any) -> Any:
    return hit.get("path") if type(hit) is dict else None
