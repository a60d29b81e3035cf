"""A request's `context`, which handlers get and the task store holds only encrypted.

The key comes from the server's secret, or else from the client's token.
Every server has those, and the store has neither.
"""

import base64
import functools
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from coderuntime import SessionError
from coderuntime.core.journal.cipher import Cipher, Secret, WrongSecret
from coderuntime.service.rows import SessionRow, TaskRow
from coderuntime.service.scopes import SINGLE


class RequestContext(dict[str, Any]):
    """The request chose the items. `client` is the name that goes with its token, if that has one."""

    client: str | None = None

    def __repr__(self) -> str:
        return f"<the context of a request, with {len(self)} items>"


class Contexts:
    def __init__(self, secret: Secret | None, clients: Mapping[str, Sequence[bytes]]) -> None:
        self._cipher, self._clients = secret.cipher("contexts") if secret else None, clients
        self._stretched = functools.cache(_stretched)

    def encrypt(self, context: Mapping[str, Any] | None, client: str, row_id: str) -> str | None:
        """What the row stores. It is good for no other row, and no other client."""
        if context is None:
            return None
        data = next(self._ciphers(client)).encrypt(
            json.dumps(context).encode(), f"{client}/{row_id}".encode()
        )
        return base64.b64encode(data).decode()

    def digests(self, context: Mapping[str, Any], client: str) -> list[str]:
        """For a fingerprint, under each key. Without that key, no guess can be checked against one."""
        data = json.dumps(context, sort_keys=True).encode()
        return [cipher.digest(data) for cipher in self._ciphers(client)]

    def decrypt(self, row: TaskRow | SessionRow, *, needed: bool) -> RequestContext | None:
        """It is not `needed` to end or drop work, which must be possible even if the key is lost."""
        if row.context is None:
            return None
        for cipher in self._ciphers(row.client):
            try:
                data = cipher.decrypt(base64.b64decode(row.context), f"{row.client}/{row.id}".encode())
            except WrongSecret:
                continue
            context = RequestContext(json.loads(data))
            context.client = None if row.client == SINGLE else row.client
            return context
        if not needed:
            return None
        raise SessionError(
            "The request's context can't be read, and nothing runs without it. It was encrypted with a token "
            "of the client's that this server does not have. Send the task again with its context."
        )

    def _ciphers(self, client: str) -> Iterator[Cipher]:
        """The one that encrypts comes first."""
        if self._cipher is not None:
            yield self._cipher
        yield from map(self._stretched, self._clients.get(client, ()))


def _stretched(secret: bytes) -> Cipher:
    """Slowly, since whoever has the store could try one token after another."""
    return Cipher(hashlib.scrypt(secret, salt=b"coderuntime contexts", n=1 << 14, r=8, p=1, dklen=32))
