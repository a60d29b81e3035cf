"""Ed25519 signatures on seals and on records of removal. Whoever can check one can't make one."""

import base64
import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coderuntime.audit.filters import stamp
from coderuntime.core.errors import ConfigError
from coderuntime.core.text import read_text

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

# The log's writer adds the first five after the signature is made.
_UNSIGNED_FIELDS = ("v", "seq", "ts", "prev", "mac", "signature")
_MAKE_A_PAIR = "`coderuntime audit keygen NAME` makes a pair."


@dataclass(frozen=True, slots=True)
class SigningKey:
    _key: "Ed25519PrivateKey"

    @classmethod
    def read(cls, path: Path | None) -> "SigningKey | None":
        return cls(_load(path, "PRIVATE")) if path else None

    def sign(self, message: bytes) -> str:
        return base64.b64encode(self._key.sign(message)).decode()

    def signed(self, session: str, record: dict[str, Any]) -> dict[str, Any]:
        """The record for that log. It gets a time of its own, so that a copy can't pass for a later one."""
        record = record | {"signed_at": stamp(datetime.now(UTC))}
        return record | {"signature": self.sign(_message(record | {"session": session}))}

    @property
    def note_key(self) -> bytes:
        """For a MAC where a signature has no room. Only the holder of this key can check it."""
        return hashlib.sha256(b"coderuntime note 1" + self._key.private_bytes_raw()).digest()


@dataclass(frozen=True, slots=True)
class PublicKeys:
    """A signature by any of them is good."""

    _keys: tuple["Ed25519PublicKey", ...]

    @classmethod
    def read(cls, paths: Iterable[Path] | None) -> "PublicKeys | None":
        return cls(tuple(_load(path, "PUBLIC") for path in paths)) if paths else None

    def accept(self, message: bytes, signature: object) -> bool:
        from cryptography.exceptions import InvalidSignature

        for key in self._keys if type(signature) is str else ():
            with suppress(InvalidSignature, ValueError):
                key.verify(base64.b64decode(str(signature), validate=True), message)
                return True
        return False

    def accept_record(self, fields: Mapping[str, Any]) -> bool:
        return self.accept(_message(fields), fields.get("signature"))


def fault_of(signature: object) -> str:
    """In words, why one was not accepted."""
    return "is not signed" if signature is None else "was altered, or signed with another key"


def make_pair(path: Path) -> Path:
    """Write a private key there, and the public one beside it, both as PEM. Gives the latter's path."""
    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    key, public, pem = Ed25519PrivateKey.generate(), Path(f"{path}.pub"), forms.Encoding.PEM
    if taken := next(filter(os.path.lexists, (path, public)), None):
        raise ConfigError(f"{taken} exists already, and a key is never replaced. Choose another name.")
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(key.private_bytes(pem, forms.PrivateFormat.PKCS8, forms.NoEncryption()))
        with open(public, "xb") as file:
            file.write(key.public_key().public_bytes(pem, forms.PublicFormat.SubjectPublicKeyInfo))
    except OSError as error:
        raise ConfigError(f"Can't write {error.filename or path}: {error.strerror}.") from None
    return public


def _message(fields: Mapping[str, Any]) -> bytes:
    covered = {name: value for name, value in fields.items() if name not in _UNSIGNED_FIELDS}
    return b"coderuntime record 1\n" + json.dumps(covered, sort_keys=True, separators=(",", ":")).encode()


def _load(path: Path, half: str) -> Any:
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
    from cryptography.hazmat.primitives.serialization import load_pem_private_key, load_pem_public_key

    data = "\n".join(line.strip() for line in read_text(path).splitlines()).encode()
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        key = load_pem_private_key(data, None) if half == "PRIVATE" else load_pem_public_key(data)
        if isinstance(key, (Ed25519PrivateKey, Ed25519PublicKey)):
            return key
    if half == "PRIVATE" and b"PUBLIC KEY" in data:
        raise ConfigError(f"{path} is a public key. Signing takes the private one, whose name lacks .pub.")
    if half == "PUBLIC" and b"PRIVATE KEY" in data:
        raise ConfigError(f"{path} is a private key. Keep it to yourself, and give the .pub file.")
    raise ConfigError(f"{path} is no Ed25519 {half.lower()} key in PEM without a password. {_MAKE_A_PAIR}")
