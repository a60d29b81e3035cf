"""Content that is too large to hold, and so passes through the host a block at a time."""

import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, NamedTuple

from coderuntime import Context
from coderuntime.capabilities.fs.diff import LARGEST_INPUT
from coderuntime.capabilities.turns import heed

BLOCK = 1 << 20
LARGE = 1 << 20
"""From this size, a file is streamed where it can be, and its digest is remembered."""


class Streamed(NamedTuple):
    size: int
    sha256: str
    blocks: Callable[[], Iterator[bytes]]
    """Raises before its end if the bytes lack that size and digest. Until then, no one may see them."""
    cancelled: threading.Event


Content = bytes | Streamed


def received(ctx: Context, size: int, sha256: str) -> Content:
    """The file that came with a call. One that is small enough for a diff is taken in whole."""
    streamed = Streamed(size, sha256, ctx.sent_blocks, ctx.cancelled)
    return streamed if size > LARGEST_INPUT else b"".join(blocks_of(streamed))


def size_of(content: Content) -> int:
    return content.size if isinstance(content, Streamed) else len(content)


def sha256_of(content: Content) -> str:
    return content.sha256 if isinstance(content, Streamed) else hashlib.sha256(content).hexdigest()


def blocks_of(content: Content) -> Iterator[bytes]:
    if not isinstance(content, Streamed):
        yield content
        return
    for block in content.blocks():
        heed(content.cancelled)
        yield block


def describe(size: int, sha256: str) -> str:
    return f"{size:,} bytes, SHA-256 {sha256}"


def read_blocks(stream: BinaryIO, cancelled: threading.Event | None = None) -> Iterator[bytes]:
    """From the start to where the file ends now, so that a file which keeps growing has an end too."""
    left = stream.seek(0, 2)
    stream.seek(0)
    while block := stream.read(min(BLOCK, left)):
        if cancelled is not None:
            heed(cancelled)
        left -= len(block)
        yield block


def verified(blocks: Iterable[bytes], sha256: str, mismatch: Exception) -> Iterator[bytes]:
    total = hashlib.sha256()
    for block in blocks:
        total.update(block)
        yield block
    if total.hexdigest() != sha256:
        raise mismatch
