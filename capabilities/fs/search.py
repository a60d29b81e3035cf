"""Find lines in files of any size and common encoding."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, TypedDict

from coderuntime import CapabilityError, Context
from coderuntime.capabilities.fs.content import searchable
from coderuntime.capabilities.fs.disk import LostContent, Tree
from coderuntime.capabilities.offload import JobStopped, Offload
from coderuntime.capabilities.turns import heed

_MATCHING = Path(__file__).with_name("matching.py")
MOST_MATCHES = 100_000
_BATCH_CHARS = 1 << 20
_BATCH_SECONDS = 10.0
_LONGEST_LINE = 16 << 20  # A longer one is searched in pieces.
_SNIFF_BYTES = 8192


class Hit(TypedDict):
    path: str
    line: int
    text: str


def search(
    tree: Tree, names: Iterable[str], pattern: str, encoding: str | None, offload: Offload, ctx: Context
) -> list[Hit]:
    hits: list[Hit] = []
    chars, most_chars = 0, ctx.limits.value_bytes
    for batch in _batches(tree, names, encoding, ctx):
        texts, room = [text for _, _, text in batch], MOST_MATCHES + 1 - len(hits)
        try:
            found = offload(ctx, _BATCH_SECONDS, _MATCHING, "handle", pattern, texts, room)
        except JobStopped:
            raise CapabilityError(
                "The pattern takes too long to match. Avoid repeats inside repeats, such as (a+)+."
            ) from None
        hits += (Hit(path=batch[i][0], line=batch[i][1] + n, text=text) for i, n, text in found)
        chars += sum(len(batch[i][0]) + len(text) for i, _, text in found)
        if len(hits) > MOST_MATCHES or chars > most_chars:
            many = f"{most_chars:,} characters of" if chars > most_chars else f"{MOST_MATCHES:,}"
            raise ValueError(f"More than {many} lines match. Narrow the pattern or the glob.")
    return hits


def _batches(
    tree: Tree, names: Iterable[str], encoding: str | None, ctx: Context
) -> Iterator[list[tuple[str, int, str]]]:
    """Lists of (name, first line, text). There is always one, so that a bad pattern is always reported."""
    batch, size, unreadable = [], 0, []
    for name in names:
        heed(ctx.cancelled)
        try:
            with tree.open(name) as stream:
                line = 1
                for text in _blocks(stream, encoding):
                    batch.append((name, line, text))
                    line += text.count("\n")
                    size += len(text)
                    if size >= _BATCH_CHARS:
                        yield batch
                        batch, size = [], 0
        except FileNotFoundError:
            continue
        except (PermissionError, LostContent):  # The first is a hard link, or closed to the host's user.
            unreadable.append(name)
    if unreadable:
        ctx.note(unreadable=unreadable[:100], unreadable_count=len(unreadable))
    yield batch


def _blocks(stream: BinaryIO, encoding: str | None) -> Iterator[str]:
    """Whole lines with LF ends, or nothing for a binary file."""
    codec = searchable(stream.read(_SNIFF_BYTES), encoding)
    if codec is None:
        return
    stream.seek(0)
    with io.TextIOWrapper(
        stream, codec, "surrogateescape" if codec.startswith("utf-8") else "replace"
    ) as reader:
        while text := reader.read(_BATCH_CHARS):
            if not text.endswith("\n"):
                text += reader.readline(_LONGEST_LINE)
            yield text
