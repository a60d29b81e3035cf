"""Which fields of an encrypted log stay readable. SECURITY.md tells users the same."""

from typing import Any

_READABLE = frozenset({
    # The session's terms, which the application sets
    "labels", "versions", "policy", "narrowing", "hooks", "limits", "imports", "timezone", "signatures",
    "confinement", "hash_seed", "values", "secret", "staged", "approver", "session_capabilities",
    # What happened, in the host's own words
    "event", "redacted", "parent", "child", "capability", "operation", "status",
    "name", "effect", "operations", "kinds", "decision", "rule", "refused_by",
    "id", "requests", "expires_at", "approval", "by", "channel",
})  # fmt: skip

EMPTY = frozenset({b"null", b'""', b"[]", b"{}"})
"""These stay in the record, since their size would give them away."""


def is_private(name: str, field: Any) -> bool:
    """For a field that the host fills in. Users' data is always private, even a number."""
    if name in _READABLE or type(field) in (int, float, bool):
        return False
    return not (type(field) is dict and field.get("$type") == "blob")
