"""What a conversation's block asks for, and how a session is opened, resumed or renewed to fit it."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from coderuntime.api.options import several
from coderuntime.api.session import Session
from coderuntime.core import logs
from coderuntime.core.errors import (
    AuditError,
    NoSuchSession,
    ReplayError,
    SessionError,
    SessionExists,
    StoreUnavailable,
    Unreplayable,
)
from coderuntime.core.journal.reader import read
from coderuntime.core.session.opening import usual_approver
from coderuntime.core.session.resumable import check_own

_UNRESUMABLE = (
    "this conversation's session was closed and can't be resumed from its log, so what the policy has "
    "already counted is unknown. Tell the user: the log must be restored, or a new conversation started."
)


class NoRoom(SessionError):
    """Every place is taken by a session that is in use."""


class Unresumable(SessionError):
    """A session that was set aside can't be resumed. A new one would forget what the policy has counted."""


@dataclass(frozen=True, slots=True)
class SessionRequest:
    """`runtime` is a `Runtime`, or unless the session is `shared`, a pool that stands in for one."""

    runtime: Any
    terms: dict[str, Any] = field(repr=False)
    shared: bool
    begun: bool
    variables: bool | None
    accept_changes: bool = False

    @property
    def unlogged(self) -> dict[str, Any]:
        """The terms that no log holds, and which each block therefore gives afresh."""
        return {
            name: self.terms[name] for name in ("context", "capabilities", "approver") if name in self.terms
        }

    def open(self, earlier: str | None) -> Session:
        """`earlier` is the session that the conversation had, if the terms give no id."""
        if earlier is None and not self.begun and not self._is_stored():
            with contextlib.suppress(NoSuchSession):  # Whoever held its empty log has just let go.
                return self._create_or_resume()
            return self._create_or_resume()
        try:
            return self._resume(earlier or self.terms["id"])  # type: ignore[no-any-return]
        except (AuditError, ReplayError, SessionError) as error:
            if earlier is None or isinstance(error, (NoRoom, StoreUnavailable)):
                raise
            # The cause names the host's files, so it is for the operator and not for a model.
            logs.logger().error(f"the session {earlier} can't be resumed, so its turn was refused: {error}")
            raise Unresumable(_UNRESUMABLE) from error

    def check(self, session: Session) -> None:
        """A session keeps what it was opened with, so a block that asks for anything else must not get it."""
        check_own(self._start(), several(self.terms.get("capabilities", ())))
        narrowing, limits = session._state.narrowing, session.limits
        self._require("labels", lambda given: given == session.labels)
        self._require("policy", lambda given: narrowing and narrowing.to_data() == given.to_data())
        self._require("limits", lambda given: limits.narrow(given) == limits)
        self._require("timezone", lambda given: given == session.timezone)

    def renew(self, session: Session, before: "SessionRequest") -> None:
        # Contexts are compared by identity, since one may be anything, even equal to another user's.
        ours, theirs = (
            {**each.unlogged, "context": id(each.terms.get("context"))} for each in (self, before)
        )
        if ours != theirs:
            usual = getattr(self.runtime, "approver", None)  # A pool leaves that to its actors.
            if self.shared:
                usual = usual_approver(session._shared, self._start())
            defaults: dict[str, Any] = {"context": None, "capabilities": (), "approver": usual}
            session._renew(**defaults | self.unlogged)

    def _start(self) -> Any:
        """The first record of a shared conversation's log, or None if it has none yet."""
        return next(read(self.runtime._store.log(self.terms["id"]), lambda _: None), None)

    def _is_stored(self) -> bool:
        """Also checks the labels, so that another tenant's block does not so much as resume the session."""
        start = self.shared and self._start()
        if start:
            self._require("labels", lambda given: given == start.json("labels"))
        return bool(start)

    def _create_or_resume(self) -> Session:
        with contextlib.suppress(SessionExists):
            return self.runtime.session(**self.terms)  # type: ignore[no-any-return]
        return self._resume(self.terms["id"])  # type: ignore[no-any-return]

    def _resume(self, id: str) -> Any:
        options = self.unlogged | ({"accept_changes": True} if self.accept_changes else {})
        try:
            if self.variables is not False:
                return self.runtime.resume(id, **options)
        except StoreUnavailable:  # The variables are not lost, so they must not be given up.
            raise
        except (AuditError, ReplayError) as error:
            # An application can mend a cause such as a changed action. A model in mid-conversation can't.
            if self.variables or (self.shared and not isinstance(error, Unreplayable)):
                raise
        return self.runtime.resume(id, **options, variables=False)

    def _require(self, name: str, fits: Callable[[Any], object]) -> None:
        if self.terms.get(name) is not None and not fits(self.terms[name]):
            raise SessionError(
                f"The conversation of this key was not opened with the {name} given here, and can't "
                "change. Give what it was opened with, or use another key."
            )
