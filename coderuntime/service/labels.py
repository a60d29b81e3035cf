"""Which labels a request may set. Labels grant rights, and nothing else in the service decides this."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from coderuntime import SessionError
from coderuntime.service.refusals import BadField


@dataclass(frozen=True, slots=True)
class Labelling:
    fixed: Mapping[str, str]
    """The server's own, which every session gets."""
    reserved: frozenset[str]
    """Those that the server's rules use, and that the operator has not left to requests."""

    def for_request(self, asked: Mapping[str, str]) -> dict[str, str]:
        """The labels of the session that it opens."""
        for name in self.set_by_request(asked):
            if name in self.fixed:
                raise BadField(f"The server sets the label {name}. Leave it out.", "labels", name)
            if name in self.reserved:
                raise BadField(
                    f"{_reserved(name)}, so a request can't set it. {_way_out(name)}", "labels", name
                )
        return {**asked, **self.fixed}

    def set_by_request(self, labels: Mapping[str, str]) -> list[str]:
        return [name for name, value in labels.items() if self.fixed.get(name) != value]

    def check_stored(self, set_by_request: Collection[str]) -> None:
        """A label that was harmless when its session was opened may grant rights under today's rules."""
        for name in sorted(self.reserved.intersection(set_by_request)):
            raise SessionError(f"{_reserved(name)}, and a request set it for this session. {_way_out(name)}")


def _reserved(name: str) -> str:
    return f"The server's rules use the label {name}"


def _way_out(name: str) -> str:
    return f"Open a session without it, or start the server with --allow-label {name}."
