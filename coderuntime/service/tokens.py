"""Who may call: the single client, named clients, named approvers, and whatever scrapes the metrics."""

import hashlib
import re
import secrets
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from coderuntime import ConfigError
from coderuntime.service.scopes import SINGLE
from coderuntime.text import read_text

CLIENT_VARIABLE, CLIENTS_VARIABLE = "CODERUNTIME_TOKEN", "CODERUNTIME_CLIENTS"
APPROVERS_VARIABLE, SCRAPER_VARIABLE = "CODERUNTIME_APPROVERS", "CODERUNTIME_METRICS_TOKEN"
VARIABLES = (CLIENT_VARIABLE, CLIENTS_VARIABLE, APPROVERS_VARIABLE, SCRAPER_VARIABLE)
STRONG_LENGTH = 16
_TOKEN = re.compile(r"[!-~]+")
_NAME = re.compile(r"\w[\w .@+'-]{0,99}")
_CLIENT_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}")  # A rule may make a folder's name of it.
_HOLDER = re.compile(rf"({_NAME.pattern})(?:\[([^\[\]]*)\])?")
_ENTRY = re.compile(rf"(?P<holder>{_HOLDER.pattern})\s*=\s*(?P<quote>[\"']?)(?P<token>[!-~]*?)(?P=quote)")


@dataclass(frozen=True, slots=True)
class Caller:
    role: Literal["client", "approver", "scraper"]
    name: str
    client: str | None = None
    """For a client, the name that its rows have."""
    labels: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """For an approver, the labels that a session must have, each with the values that will do."""


class Tokens:
    """Keeps digests only. Looking one up takes a time that says nothing about any token."""

    def __init__(
        self,
        client: str | None,
        approvers: Iterable[tuple[str, str]] = (),
        clients: Iterable[tuple[str, str]] = (),
        scraper: str | None = None,
    ) -> None:
        self._callers: dict[bytes, Caller] = {}
        self.approvers: list[Caller] = []
        self.clients: dict[str, list[bytes]] = {}
        """For each of a client's tokens, a secret that every server with that token has too."""
        self.weak: list[str] = []
        """Those whose tokens are short enough to guess."""
        if client is not None:
            self._add(Caller("client", "client", SINGLE), client)
        for name, token in clients:
            self._check_client(name)
            self._add(Caller("client", name, name), token)
        for holder, token in approvers:
            self._add(approver := _approver(holder), token)
            self.approvers.append(approver)
        self.has_scraper = scraper is not None
        if scraper is not None:
            self._add(Caller("scraper", "the metrics' scraper"), scraper)

    def caller(self, authorization: str) -> Caller | None:
        scheme, _, token = authorization.partition(" ")
        return self._callers.get(_digest(token.strip())) if scheme.lower() == "bearer" else None

    def _add(self, caller: Caller, token: str) -> None:
        if not _TOKEN.fullmatch(token):
            raise ConfigError(f"The token of {caller.name} must be printable ASCII without spaces.")
        if (other := self._callers.setdefault(_digest(token), caller)) is not caller:
            raise ConfigError(f"{other.name} and {caller.name} have the same token. Give each their own.")
        if len(token) < STRONG_LENGTH:
            self.weak.append(caller.name)
        if caller.client is not None:
            self.clients.setdefault(caller.client, []).append(_digest(f"secret of {token}"))

    def _check_client(self, name: str) -> None:
        if not _CLIENT_NAME.fullmatch(name):
            raise ConfigError(
                f"A client's name has up to 64 ASCII letters, digits and . @ - _, so {name!r} won't do."
            )
        if name.lower() == "client":
            raise ConfigError(f"The name client stands for {CLIENT_VARIABLE}. Choose another.")
        for other in self.clients:
            if other != name and other.lower() == name.lower():  # On some disks they would share a folder.
                raise ConfigError(f"The clients {other} and {name} differ only in case. Rename one.")


def load_tokens(
    environ: Mapping[str, str], file: Path | None = None, generate: Iterable[str] = ()
) -> tuple[Tokens, dict[str, str]]:
    """The tokens, and by their holders those that were generated now and have to be shown."""
    made: dict[str, str] = {}
    clients, approvers = (
        list(_pairs(re.split("[,\n]", environ.get(name, "")), f"{name}, entry"))
        for name in (CLIENTS_VARIABLE, APPROVERS_VARIABLE)
    )
    if not (client := environ.get(CLIENT_VARIABLE, "").strip()) and not clients:
        client = made["Client"] = secrets.token_hex(24)
    if file is not None:
        listed = list(_pairs(read_text(file).split("\n"), f"{file}, line"))
        if not listed:
            raise ConfigError(f"{file} names no approver. Write one NAME=TOKEN a line.")
        approvers += listed
    for holder in dict.fromkeys(generate):
        token = made[f"Approver {holder}"] = secrets.token_hex(24)
        approvers.append((holder, token))
    scraper = environ.get(SCRAPER_VARIABLE, "").strip()
    return Tokens(client or None, approvers, clients, scraper or None), made


def _pairs(entries: list[str], place: str) -> Iterator[tuple[str, str]]:
    for number, entry in enumerate(map(str.strip, entries), 1):
        if not entry or entry.startswith("#"):
            continue
        found = _ENTRY.fullmatch(entry)
        if not (found and found["token"].strip("=")) or re.search(r"\[[^\]]*=.*\]$", found["token"]):
            # The entry is not quoted, as it may hold a token.
            raise ConfigError(
                f"{place} {number}, is not NAME=TOKEN, with a token of ASCII and no spaces. "
                "An approver's labels go after the name, without commas: ann[client=acme team=eu]=TOKEN"
            )
        yield found["holder"].strip(), found["token"]


def _approver(holder: str) -> Caller:
    """From `ann`, or `ann[client=acme client=zeta team=eu]`."""
    if not (found := _HOLDER.fullmatch(holder)):
        raise ConfigError(
            "An approver's name has letters, digits, spaces and . @ + ' - _ only. "
            "Labels follow it in brackets: ann[client=acme]"
        )
    name = found[1].strip()
    if found[2] is None:
        return Caller("approver", name)
    try:
        pairs = [each.partition("=")[::2] for each in shlex.split(found[2])]
    except ValueError:
        pairs = []
    if not (pairs and all(map(all, pairs))) or "," in found[2]:
        raise ConfigError(f"The labels of {name} must each be NAME=VALUE, with spaces between and no comma.")
    labels = {label: tuple(value for each, value in pairs if each == label) for label, _ in pairs}
    return Caller("approver", name, labels=tuple(labels.items()))


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
