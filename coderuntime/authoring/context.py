"""What a handler is told about its call."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NoReturn, Protocol, TypeVar

from coderuntime.core.binding.context import Protected, Resource
from coderuntime.core.limits import Limits


class _Closable(Protocol):
    def close(self) -> object: ...


Kept = TypeVar("Kept", bound=_Closable)


class Storage(Protocol):
    """Files that a capability keeps with a session, wherever its log is. Any host that resumes it has them.

    A name has up to 128 letters, digits, `_`, `-` and `.`, and is never encrypted. Use each file from one
    thread at a time. A change is on the disk when its method returns.
    """

    @property
    def encrypted(self) -> bool:
        """Whether the content is, in which case it may hold values and secrets."""

    def names(self) -> list[str]: ...

    def open(self, name: str) -> BinaryIO:
        """For reading and seeking. Raises FileNotFoundError."""

    def write(self, name: str, blocks: Iterable[bytes], *, at: int = 0) -> None:
        """Keep the file's first `at` bytes, and put these after them. A crash may leave only their start."""

    def rename(self, name: str, new_name: str) -> None:
        """In one step, replacing whatever has the new name."""

    def remove(self, name: str) -> None:
        """If it is there."""


class Context(Protocol):
    """Annotate a parameter with this to receive it. The model never sees that parameter."""

    @property
    def session_id(self) -> str: ...

    @property
    def call_id(self) -> str:
        """Unique to this call and the same after a resume, so it serves as an idempotency key."""

    @property
    def labels(self) -> Mapping[str, str]: ...

    @property
    def context(self) -> Any:
        """What the application gave the session. Never logged or sent to the worker."""

    @property
    def limits(self) -> Limits: ...

    @property
    def deadline(self) -> float:
        """The `time.monotonic()` reading at which the call is abandoned."""

    @property
    def cancelled(self) -> threading.Event:
        """Set when the call is abandoned."""

    @property
    def state(self) -> MutableMapping[str, Any]:
        """This capability's memory for this session. Using it takes an `on_restore` hook to resume."""

    @property
    def state_dir(self) -> Path:
        """A folder beside the log, for this capability and session, that outlives the process.

        It does not exist until the capability makes it. It is never encrypted, and where logs are in a
        database, other machines don't see it. `storage` has neither limit.
        """

    @property
    def storage(self) -> Storage: ...

    @property
    def protected(self) -> Protected: ...

    @property
    def resources(self) -> tuple[Resource, ...]:
        """What the policy allowed. Act on these, not on a second resolution of the arguments."""

    @property
    def keeps_values(self) -> bool:
        """False if the log has only digests, or is encrypted. Content must then not be left in clear."""

    def check(self, name: str, resource: str) -> bool:
        """Whether the policy plainly allows operation `name` on `resource`. The check is logged."""

    def require(self, name: str, resource: str) -> None:
        """As `check`, but raise `PermissionDenied`."""

    def ruling(self, name: str, resource: str) -> str | None:
        """ "allow", "ask" or "deny" for operation `name` alone, or None where no rule matches.

        It is neither logged nor counted, so it is for holding something back, never for going ahead.
        """

    def named(self, name: str, resource: str) -> bool:
        """Whether a rule that permits `resource`, a URL, spells out its host with no wildcard."""

    def note(self, **details: Any) -> None:
        """Add facts to the call's `call.end` record, under `details`."""

    def remark(self, text: str) -> None:
        """Tell the model, in the observation, something about this call that a snippet easily misses.

        The text follows the action's name, as in "answered 404". Calls with the same text share a line.
        """

    def progress(self, done: float | None = None, total: float | None = None, message: str = "") -> None:
        """Tell whoever watches the run how far this call is. Neither the snippet nor the log gets it.

        Call it as often as you like. After the first ten, four reports a second are passed on, and so is the
        one where `done` reaches `total`.
        """

    def keep(self, make: Callable[[], Kept]) -> Kept:
        """This session's own `make()`, such as a pool of connections. The session's end calls `close()`.

        Pass the same `make` each time. Unlike `state`, it is simply made again after a resume.
        """

    def conceal(self, *secrets: str) -> None:
        """Keep these credentials out of the session's log from now on."""

    def holds_secret(self, data: str | bytes) -> bool:
        """Whether the log would redact part of this, in which case it must not be left in `state_dir`."""

    def reserve(self, size: int) -> None:
        """Wait until the run has room for this call to hold `size` bytes. Call it before a large load."""

    def exceed(self, message: str) -> NoReturn:
        """End the run as kind `budget`, because this call would pass one of `limits`."""

    @property
    def can_lend(self) -> bool:
        """Whether the caller is `open()` or native code, which can take a file in place of its bytes."""

    def lend(self, file: BinaryIO, sha256: str, *other_places: str | Path) -> dict[str, Any]:
        """Let this run read an open file. Return what this gives, its size and digest, as the call's result.

        It may be one from `storage`. A replay looks for the same content where the file is now, and in the
        `other_places`.
        """

    def sent_blocks(self) -> Iterator[bytes]:
        """The content, where the parameter that `streams` names is `{"size": ..., "sha256": ...}`.

        It raises after the last block if they don't match, so let nothing take effect before it has ended.
        """


if TYPE_CHECKING:  # The gate's own class must keep what is described here.
    from coderuntime.core.gate.context import CallContext

    _implementation: type[Context] = CallContext
