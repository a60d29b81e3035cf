"""Let a model act by writing Python: confined by the kernel, permitted by policy, and logged."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from coderuntime.agent import Agent
    from coderuntime.api.awaiting import WithPictures
    from coderuntime.api.changes import Changes
    from coderuntime.api.runtime import Runtime
    from coderuntime.api.session import Session
    from coderuntime.authoring import Capability
    from coderuntime.authoring.context import Context, Storage
    from coderuntime.authoring.converters import register_converter
    from coderuntime.cluster import RayPool as RayPool
    from coderuntime.core.binding.context import Protected, Resource
    from coderuntime.core.errors import (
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
        StoreUnavailable,
    )
    from coderuntime.core.gate.hooks import Ask, Call, Deny, Hook, Redact
    from coderuntime.core.limits import Limits
    from coderuntime.core.pictures import Output
    from coderuntime.core.policy import Policy
    from coderuntime.core.results import (
        Approval,
        ApprovalRequest,
        CallRecord,
        Event,
        FileChange,
        Recovery,
        Result,
        RunError,
    )

__version__ = "0.1.0"
__all__ = [
    "Agent", "Approval", "ApprovalRequest", "Ask", "AuditError", "Call", "CallRecord", "Capability",
    "CapabilityError", "Changes", "CodeRuntimeError", "ConfigError", "ConfinementError", "Context", "Deny",
    "Event", "FileChange", "Hook", "InvalidCall", "Limits", "OutcomeUnknown", "Output", "PermissionDenied",
    "Policy", "Protected", "Recovery", "Redact", "ReplayError", "Resource", "Result", "RunError",
    "Runtime", "Session", "SessionBusy", "SessionError", "Storage", "StoreUnavailable", "WithPictures",
    "register_converter",
]  # fmt: skip

# Names load on first use: the fork server imports this package too, and must load no host code.
_HOMES = {
    "core.errors": "AuditError CapabilityError CodeRuntimeError ConfigError ConfinementError InvalidCall "
    "OutcomeUnknown PermissionDenied ReplayError SessionBusy SessionError StoreUnavailable",
    "core.limits": "Limits",
    "core.results": "Approval ApprovalRequest CallRecord Event FileChange Recovery Result RunError",
    "core.pictures": "Output",
    "core.binding.context": "Protected Resource",
    "authoring.context": "Context Storage",
    "authoring.converters": "register_converter",
    "authoring": "Capability",
    "core.policy": "Policy",
    "core.gate.hooks": "Ask Call Deny Hook Redact",
    "api.awaiting": "WithPictures",
    "api.changes": "Changes",
    "api.runtime": "Runtime",
    "api.session": "Session",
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
