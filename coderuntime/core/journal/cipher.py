"""The secret that encrypted values rest on, and the ciphers that come from it."""

import hmac
import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

from coderuntime.core.errors import AuditError, ConfigError
from coderuntime.core.text import to_text

Bytes = bytes | bytearray | memoryview
GivenSecret = bytes | str | os.PathLike[str] | None

NONCE_BYTES = 12
_SHORTEST, _LONGEST = 32, 1 << 16
_MAKE_ONE = "Make one with: openssl rand -hex 32"


class WrongSecret(AuditError):
    """Values are encrypted, and their secret was not given, or another was."""


@dataclass(frozen=True, slots=True)
class Secret:
    _root: bytes = field(repr=False)

    @classmethod
    def read(cls, given: GivenSecret) -> "Secret | None":
        """From the secret itself as bytes, or from the file that holds it."""
        if given is None:
            return None
        where = "The audit secret"
        # Other text is not echoed, since it may be the secret, nor used, since it may be a mistyped path.
        if isinstance(given, os.PathLike) or (isinstance(given, str) and os.path.isfile(given)):
            where = f"The secret in {given}"
            try:
                with open(given, "rb") as file:
                    given = file.read(_LONGEST + 1)
            except OSError as error:
                raise ConfigError(f"Can't read the secret file {error.filename}: {error.strerror}.") from None
        elif not isinstance(given, bytes):
            raise ConfigError("audit_secret must be the Path of a file, or the secret itself as bytes.")
        if len(given) > _LONGEST:
            raise ConfigError(f"{where} is over {_LONGEST:,} bytes long. Is it the right file?")
        with suppress(UnicodeError):  # Editors add marks and line ends to text. Other bytes all count.
            given = "".join(to_text(given).split()).encode()
        if len(given) < _SHORTEST:
            raise ConfigError(f"{where} has {len(given)} characters, and needs {_SHORTEST}. {_MAKE_ONE}")
        return cls(hmac.digest(b"coderuntime secret 1", given, "sha256"))

    def cipher(self, purpose: str) -> "Cipher":
        """What one purpose's cipher has encrypted, no other can read."""
        return Cipher(hmac.digest(self._root, purpose.encode(), "sha256"))


class Cipher:
    """AES-256-GCM, and HMAC-SHA256 under another key. `about` is not stored, and must match to decrypt."""

    def __init__(self, key: bytes) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        keys = hmac.digest(key, b"keys", "sha512")
        self._aead, self._digest_key = AESGCM(keys[:32]), keys[32:]
        self.mark = hmac.digest(key, b"mark", "sha256")[:8].hex()
        """Kept beside what is encrypted, it tells a wrong secret before anything is read or written."""

    def encrypt(self, data: Bytes, about: bytes = b"", *, repeatable: bool = False) -> bytes:
        """With `repeatable`, equal data gives equal bytes, which need to be stored only once."""
        nonce = os.urandom(NONCE_BYTES)
        if repeatable:
            keyed = hmac.digest(self._digest_key, b"%d:%b" % (len(about), about), "sha256")
            nonce = hmac.digest(keyed, data, "sha256")[:NONCE_BYTES]
        return nonce + self.encrypt_with(nonce, data, about)

    def decrypt(self, data: Bytes, about: bytes = b"") -> bytes:
        view = memoryview(data)
        return self.decrypt_with(view[:NONCE_BYTES], view[NONCE_BYTES:], about)

    def encrypt_with(self, nonce: bytes, data: Bytes, about: bytes = b"") -> bytes:
        """For a caller who keeps a random nonce apart, which spares a copy of large data."""
        return self._aead.encrypt(nonce, data, about)

    def decrypt_with(self, nonce: Bytes, data: Bytes, about: bytes = b"") -> bytes:
        from cryptography.exceptions import InvalidTag

        try:
            return self._aead.decrypt(nonce, data, about)
        except (InvalidTag, ValueError):
            raise WrongSecret("This was encrypted with another secret, or has been altered.") from None

    def digest(self, data: Bytes) -> str:
        """A name for `data` that nobody without the secret can check a guess against."""
        return hmac.digest(self._digest_key, b"digest:" + data, "sha256").hex()


@lru_cache(maxsize=256)
def session_cipher(secret: Secret, session: str) -> Cipher:
    return secret.cipher(f"session {session}")
