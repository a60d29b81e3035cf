"""Who may call: one client token, and a named token for each approver."""

import hashlib
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from coderuntime import ConfigError
from coderuntime.text import read_text

CLIENT_VARIABLE, APPROVERS_VARIABLE = "CODERUNTIME_TOKEN", "CODERUNTIME_APPROVERS"
STRONG_LENGTH = 16
_TOKEN = re.compile(r"[!-~]+")
_NAME = re.compile(r"\w[\w .@+'-]{0,99}")


@dataclass(frozen=True, slots=True)
class Caller:
    role: Literal["client", "approver"]
    name: str


class Tokens:
    """Keeps digests only. Looking one up takes a time that says nothing about any token."""

    def __init__(self, client: str, approvers: Iterable[tuple[str, str]] = ()) -> None:
        self._callers: dict[bytes, Caller] = {}
        self.approvers: list[str] = []
        self.weak: list[str] = []
        """Those whose tokens are short enough to guess."""
        self._add(Caller("client", "client"), client)
        for name, token in approvers:
            if not _NAME.fullmatch(name):
                raise ConfigError("An approver's name has letters, digits, spaces and . @ + ' - _ only.")
            self._add(Caller("approver", name), token)
            self.approvers.append(name)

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


def load_tokens(
    environ: Mapping[str, str], file: Path | None = None, generate: Iterable[str] = ()
) -> tuple[Tokens, dict[str, str]]:
    """The tokens, and by their holders those that were generated now and have to be shown."""
    made: dict[str, str] = {}
    if not (client := environ.get(CLIENT_VARIABLE, "").strip()):
        client = made["Client"] = secrets.token_hex(24)
    entries = re.split("[,\n]", environ.get(APPROVERS_VARIABLE, ""))
    approvers = list(_pairs(entries, f"{APPROVERS_VARIABLE}, entry"))
    if file is not None:
        listed = list(_pairs(read_text(file).split("\n"), f"{file}, line"))
        if not listed:
            raise ConfigError(f"{file} names no approver. Write one NAME=TOKEN a line.")
        approvers += listed
    for name in dict.fromkeys(generate):
        token = made[f"Approver {name}"] = secrets.token_hex(24)
        approvers.append((name, token))
    return Tokens(client, approvers), made


def _pairs(entries: list[str], place: str) -> Iterator[tuple[str, str]]:
    for number, entry in enumerate(map(str.strip, entries), 1):
        if not entry or entry.startswith("#"):
            continue
        name, _, token = (part.strip() for part in entry.partition("="))
        if len(token) > 1 and token[0] == token[-1] and token[0] in "\"'":
            token = token[1:-1]
        if not (_NAME.fullmatch(name) and _TOKEN.fullmatch(token) and token.strip("=")):
            # The entry is not quoted, as it may hold a token.
            raise ConfigError(f"{place} {number}, is not NAME=TOKEN, with a token of ASCII and no spaces.")
        yield name, token


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
