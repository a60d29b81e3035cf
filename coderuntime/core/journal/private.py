"""Keep a record's private fields out of the chain, encrypted. SECURITY.md lists what stays readable."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from msgspec import Raw

from coderuntime.core.errors import ConfigError
from coderuntime.core.journal.cipher import Cipher
from coderuntime.core.journal.reader import Erased, Record
from coderuntime.core.journal.scrubber import REDACTED, Scrubber
from coderuntime.core.journal.store import INLINE_BYTES
from coderuntime.core.wire.values import dump_json, encode

_READABLE = frozenset({
    # The session's terms, which the application sets
    "labels", "versions", "policy", "narrowing", "hooks", "limits", "imports", "timezone", "signatures",
    "confinement", "hash_seed", "count_id", "values", "secret", "staged", "approver", "session_capabilities",
    # What happened, in the host's own words
    "event", "redacted", "parent", "child", "capability", "operation", "status",
    "name", "effect", "operations", "kinds", "decision", "rule", "refused_by",
    "id", "requests", "expires_at", "approval", "by", "channel",
})  # fmt: skip
_EMPTY = frozenset({b"null", b'""', b"[]", b"{}"})  # Their size would give them away in any case.
_DIGEST_START = b'{"$type":"digest"'
_SECRETS = "secrets_seen"


def is_private(name: str, field: Any) -> bool:
    """For a field that the host fills in. Users' data is always private, even a number."""
    if name in _READABLE or type(field) in (int, float, bool):
        return False
    return not (
        type(field) is dict and (field.get("$type") == "blob" or {"$sha256", "shared"} <= field.keys())
    )


def encrypted_field(cipher: Cipher, shown: bytes, whole: bytes | None, put: Callable[[bytes], str]) -> Any:
    """What stands in a record for a value, and for the `whole` of it if it is redacted.

    `put` stores a ciphertext under its digest. That name depends on the secret, yet anyone can check it.
    """
    if shown in _EMPTY:
        return Raw(shown)
    if shown.startswith(_DIGEST_START):
        return {"$type": "digest", "value": cipher.digest(shown)}
    field = {"$sha256": put(cipher.encrypt(shown, repeatable=len(shown) > INLINE_BYTES)), "encrypted": True}
    if whole is not None:
        field["whole"] = put(cipher.encrypt(whole, repeatable=len(whole) > INLINE_BYTES))
    return field


def recall_secrets(records: Iterable[Record], scrubber: Scrubber) -> None:
    """A resumed session's variables may hold these, so what it logs must be redacted as before."""
    for record in records:
        if _SECRETS in record.fields:
            with suppress(Erased):
                scrubber.add(record.value(_SECRETS))


def note_secrets(
    secrets: list[str], record: dict[str, Any], shown: dict[str, bytes], whole: dict[str, bytes]
) -> None:
    """Add them to a record for `recall_secrets`, as a field of which views see nothing."""
    if _SECRETS in shown:
        raise ConfigError(f"An encrypted log has its own field {_SECRETS}. Choose another name.")
    shown[_SECRETS], whole[_SECRETS] = dump_json(REDACTED), encode(secrets)
    record.setdefault("redacted", []).append(_SECRETS)
