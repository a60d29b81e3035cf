"""The exceptions of the public API. The first four also exist inside a snippet."""


class PermissionDenied(PermissionError):
    """The policy, a hook or an approver refused a call."""


class InvalidCall(TypeError):
    """A call names no action, or its arguments don't fit the action."""


class CapabilityError(Exception):
    """A handler failed. The message is written for the model, which sees it. `code` is for programs."""

    def __init__(self, message: str = "", *, retryable: bool = False, code: str | None = None) -> None:
        super().__init__(message)
        self.retryable, self.code = retryable, code


class OutcomeUnknown(CapabilityError):
    """A call with effects may or may not have happened, and must not simply be repeated."""


class CodeRuntimeError(Exception):
    """Base of the errors that the application sees. The message names the cause and the fix."""


class ConfigError(CodeRuntimeError, ValueError):
    """A policy, limit, setting or capability definition is wrong."""


class ConfinementError(CodeRuntimeError):
    """Workers can't be started or confined on this machine."""


class AuditError(CodeRuntimeError):
    """A log can't be written, read or trusted."""


class LogFull(AuditError):
    """The session's log has no room left under `Limits.log_mb`."""


class StoreUnavailable(AuditError):
    """The database is away, or does not answer. The same may work later."""


class LeaseLost(AuditError):
    """Another process has taken the session over, so this one can write nothing more to it."""


class SessionError(CodeRuntimeError):
    """The session or runtime is in no state for this: closed, paused, full or unknown."""


class SessionBusy(SessionError):
    """Another process or object holds the session."""


class NoSuchSession(SessionError):
    """There is nothing to resume under that id."""


class SessionExists(SessionError):
    """A new session can't have that id."""


class ReplayError(CodeRuntimeError):
    """A session can't be rebuilt from its log. The message names the record."""


class Unreplayable(ReplayError):
    """No replay can bring the variables back, so the session resumes only without them."""
