"""What a call touches, and what none may."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Kind = Literal["path", "url", "command", "name"]
# Any capability may name these operations, in a check as in a resource, so they mean the same everywhere.
_KINDS: dict[str, Kind] = {"fs.read": "path", "shell.run": "command"}


def usual_kind(operation: str) -> Kind | None:
    """The kind of an operation's resources, where nobody states one."""
    return _KINDS.get(operation)


def usual_effect(operation: str, otherwise: str | None) -> str | None:
    """The effect of an operation that is no action on offer."""
    return "read" if operation == "fs.read" else otherwise


@dataclass(frozen=True, slots=True)
class Resource:
    """One thing that a call touches, under the resolved name that rules match.

    `operation` is a second action name whose rules also apply: `fs.edit` performs `fs.write`.
    `kind` says how patterns read the name. Without one, it is a URL if it has a scheme, and else a name.
    """

    name: str
    operation: str | None = None
    kind: Kind | None = None

    def __post_init__(self) -> None:
        if self.kind not in (None, "path", "url", "command", "name"):
            raise ValueError(f"A resource's kind is path, url, command or name, not {self.kind!r}.")


@dataclass(frozen=True, slots=True)
class Protected:
    """Real paths, files or folders, that no capability may touch whatever the policy says."""

    hidden: tuple[Path, ...] = ()
    """Neither read nor written: logs and keys."""
    readonly: tuple[Path, ...] = ()
    """Not written: the policy, the config, capability sources and the Python installation."""
    audit_url: str | None = None
    """The `DatabaseUrl` of the logs, where they are in a database."""
