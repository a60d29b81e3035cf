"""Which labels a session gets, and which of them count. They grant rights, and nothing else decides this."""

import hashlib
import json
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from coderuntime import ConfigError, SessionError
from coderuntime.service.refusals import BadField
from coderuntime.service.scopes import SINGLE, Scope
from coderuntime.service.tokens import Caller

CLIENT = "client"
_CLAIMED = "requested_client"


@dataclass(frozen=True, slots=True)
class Labelling:
    fixed: Mapping[str, str]
    """The server's own, which every session gets."""
    in_rules: Collection[str]
    allowed: Collection[str]
    """Those that the operator has left to requests."""
    clients: Collection[str]

    @property
    def has_named_clients(self) -> bool:
        return any(each != SINGLE for each in self.clients)

    def for_request(self, asked: Mapping[str, str], client: str) -> tuple[dict[str, str], list[str]]:
        """The labels of the session that it opens, and which of them the request chose."""
        ours = dict(self.fixed) if client == SINGLE else {**self.fixed, CLIENT: client}
        if self.has_named_clients:
            asked = {
                CLIENT if self._passes_for_client(name) else name: value for name, value in asked.items()
            }
        if CLIENT not in ours and self._is_reserved(CLIENT):
            # A program from before clients had names may use the word for something of its own.
            asked = {_CLAIMED if name == CLIENT else name: value for name, value in asked.items()}
        chosen = _differing(asked, ours)
        for name in chosen:
            if name in ours:
                raise BadField(f"The server sets the label {name}. Leave it out.", "labels", name)
            if self._is_reserved(name):
                raise BadField(
                    f"{_reserved(name)}, so a request can't set it. {_way_out(name)}", "labels", name
                )
        return {**asked, **ours}, chosen

    def check_stored(self, labels: Mapping[str, str], chosen: Collection[str] | None) -> None:
        """A label that was harmless when its session was opened may grant rights on today's server.

        The first release did not note which labels a request had chosen.
        """
        for name in _differing(labels, self.fixed) if chosen is None else chosen:
            if name == CLIENT and CLIENT not in self.in_rules and labels[name] not in self.clients:
                continue
            if self._is_reserved(name):
                raise SessionError(
                    f"{_reserved(name)}, and a request set it for this session. {_way_out(name)}"
                )

    def scope(self, caller: Caller) -> Scope:
        """A client sees what is its own, and an approver the sessions that have its labels."""
        groups = (
            tuple(_mark(name, value, chosen) for value in values for chosen in {False, self._is_left(name)})
            for name, values in caller.labels
        )
        return Scope(caller.client, tuple(groups))

    def check_approver(self, approver: Caller) -> None:
        """Refuse a limit that no session could meet, or that a request could meet unasked."""
        for name, values in approver.labels:
            if self._is_left(name):
                continue
            possible = {self.fixed.get(name), *(self.clients if name == CLIENT else ())}
            for value in (each for each in values if each not in possible):
                fix = (
                    "Name that client in CODERUNTIME_CLIENTS."
                    if name == CLIENT
                    else f"Set it with --label, or let requests choose it with --allow-label {name}."
                )
                raise ConfigError(
                    f"The approver {approver.name} is limited to {name}={value}, "
                    f"a label that this server gives no session. {fix}"
                )

    def _is_reserved(self, name: str) -> bool:
        if name == CLIENT:
            return name in self.in_rules or self.has_named_clients
        return name in self.in_rules and name not in self.allowed

    def _passes_for_client(self, name: str) -> bool:
        """No rule would take `Client` for the server's label, but an approver who reads it would."""
        letters = "".join(filter(str.isalnum, unicodedata.normalize("NFKD", name))).casefold()
        return letters == CLIENT and name not in self.fixed and name not in self.allowed

    def _is_left(self, name: str) -> bool:
        return name in self.allowed and name != CLIENT and name not in self.fixed


def marks(labels: Mapping[str, str], chosen: Collection[str]) -> str:
    """A session's labels and who set each, in a form that a query can match even in an encrypted store."""
    return " ".join(_mark(name, value, name in chosen) for name, value in labels.items())


def _mark(name: str, value: str, chosen: bool) -> str:
    return hashlib.sha256(json.dumps([name, value, chosen]).encode()).hexdigest()[:32]


def _differing(labels: Mapping[str, str], ours: Mapping[str, str]) -> list[str]:
    return [name for name, value in labels.items() if ours.get(name) != value]


def _reserved(name: str) -> str:
    return (
        "The label client is for a client's name"
        if name == CLIENT
        else f"The server's rules use the label {name}"
    )


def _way_out(name: str) -> str:
    flag = "" if name == CLIENT else f", or start the server with --allow-label {name}"
    return f"Open a session without it{flag}."
