"""Let a model act by writing Python: confined by the kernel, permitted by policy, and logged."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from coderuntime.agent import Agent
    from coderuntime.broker.hooks import Ask, Call, Deny, Hook, Redact
    from coderuntime.capability import Capability
    from coderuntime.capability.context import Context, Protected, Resource
    from coderuntime.cluster import RayPool as RayPool
    from coderuntime.errors import (
        AuditError,
        CapabilityError,
        CodeRuntimeError,
        ConfigError,
        ConfinementError,
        InvalidCall,
        OutcomeUnknown,
        PermissionDenied,
        ReplayError,
        SessionBusy,
        SessionError,
    )
    from coderuntime.limits import Limits
    from coderuntime.policy import Policy
    from coderuntime.results import (
        Approval,
        ApprovalRequest,
        CallRecord,
        Changes,
        Event,
        FileChange,
        Result,
        RunError,
    )
    from coderuntime.runtime.runtime import Runtime
    from coderuntime.runtime.session import Session

__version__ = "0.1.0"
__all__ = [
    "Agent", "Approval", "ApprovalRequest", "Ask", "AuditError", "Call", "CallRecord", "Capability",
    "CapabilityError", "Changes", "CodeRuntimeError", "ConfigError", "ConfinementError", "Context", "Deny",
    "Event", "FileChange", "Hook", "InvalidCall", "Limits", "OutcomeUnknown", "PermissionDenied", "Policy",
    "Protected", "Redact", "ReplayError", "Resource", "Result", "RunError", "Runtime", "Session",
    "SessionBusy", "SessionError",
]  # fmt: skip

# Names load on first use: the fork server imports this package too, and must load no host code.
_HOMES = {
    "errors": "AuditError CapabilityError CodeRuntimeError ConfigError ConfinementError InvalidCall "
    "OutcomeUnknown PermissionDenied ReplayError SessionBusy SessionError",
    "limits": "Limits",
    "results": "Approval ApprovalRequest CallRecord Changes Event FileChange Result RunError",
    "capability.context": "Context Protected Resource",
    "capability": "Capability",
    "policy": "Policy",
    "broker.hooks": "Ask Call Deny Hook Redact",
    "runtime.runtime": "Runtime",
    "runtime.session": "Session",
    "agent": "Agent",
    "cluster": "RayPool",  # Not in __all__, or `import *` would need Ray.
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names.split():
                globals()[name] = value = getattr(import_module(f"coderuntime.{home}"), name)
                return value
        raise AttributeError(f"module 'coderuntime' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
