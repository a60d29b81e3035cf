"""A value that the logs of many sessions hold, such as a menu. It is encrypted and hashed only once."""

from hashlib import sha256

from coderuntime.core.journal.cipher import Secret

PURPOSE = "shared"
"""Of its cipher, since it belongs to no one session."""


class Common:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self._stored: dict[Secret | None, tuple[str, bytes]] = {}

    def stored(self, secret: Secret | None) -> tuple[str, bytes]:
        """Its digest and bytes in a store."""
        if secret not in self._stored:
            data = self.data if secret is None else secret.cipher(PURPOSE).encrypt(self.data, repeatable=True)
            self._stored[secret] = sha256(data).hexdigest(), data
        return self._stored[secret]
