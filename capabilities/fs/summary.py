"""What an append must know of a file, kept from one append to the next so that the file is read only once."""

import codecs
import hashlib
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from coderuntime import Context
from coderuntime.capabilities.fs.content import form_of
from coderuntime.capabilities.fs.disk import Info, Tree
from coderuntime.capabilities.fs.streams import BLOCK, Content, blocks_of
from coderuntime.capabilities.turns import heed

_END_BYTES = 4096
_MOST_KEPT = 1024


@dataclass(frozen=True, slots=True)
class FileSummary:
    size: int = 0
    lines: int = 0
    head: bytes = b""
    tail: bytes = b""
    has_nul: bool = False
    unfinished: bytes | None = b""
    """The start of a last character that is cut short, or None if the content is not UTF-8."""
    sha256: Any = field(default_factory=hashlib.sha256)

    def plus(self, data: Content) -> "FileSummary":
        """The summary of the file with `data` appended."""
        summary = self
        for block in blocks_of(data):
            for at in range(0, len(block), BLOCK):
                summary = summary._plus(block[at : at + BLOCK])
        return summary

    def ending(self) -> tuple[bytes, int, int]:
        """The last lines as a file of their own, and how many bytes and lines that leaves out."""
        if self.size == len(self.tail):
            return self.tail, 0, 0
        (mark, codec), newline = form_of(self.head, "", None), _newline(self.head)
        # Part of a line would pass for a whole one, and could start in the middle of a secret.
        _, found, whole = self.tail.partition(newline)
        text = mark + (whole if found else "…".encode(codec))
        return text, self.size - len(text), self.lines - whole.count(newline)

    def _plus(self, block: bytes) -> "FileSummary":
        sha256, unfinished = self.sha256.copy(), None
        sha256.update(block)
        if self.unfinished is not None:
            with suppress(UnicodeDecodeError):
                rest = self.unfinished + block
                unfinished = rest[codecs.utf_8_decode(rest)[1] :]
        head, tail = self.head + block[: _END_BYTES - len(self.head)], self.tail + block
        return FileSummary(
            self.size + len(block),
            self.lines + block.count(_newline(head)),
            head,
            tail[max(len(tail) - _END_BYTES, 0) & ~3 :],  # Cut between the characters of UTF-16 and UTF-32.
            self.has_nul or b"\0" in block,
            unfinished,
            sha256,
        )


def _newline(head: bytes) -> bytes:
    return "\n".encode(form_of(head, "", None).codec)


class Summaries:
    def __init__(self) -> None:
        self._kept: OrderedDict[object, FileSummary] = OrderedDict()

    def of(self, tree: Tree, name: str, info: Info, ctx: Context) -> FileSummary:
        if (summary := self._kept.get(info.version)) is None:
            summary = FileSummary()
            with tree.open(name) as stream:
                while block := stream.read(min(BLOCK, info.size - summary.size)):
                    heed(ctx.cancelled)
                    summary = summary.plus(block)
            self.keep(info, summary)
        return summary

    def keep(self, info: Info | None, summary: FileSummary, *, instead_of: Info | None = None) -> None:
        self._kept.pop(instead_of and instead_of.version, None)
        # A small file is read again: that is cheap, and a file's times are too coarse to show every change.
        if info is not None and info.size == summary.size > _END_BYTES:
            self._kept[info.version] = summary
        if len(self._kept) > _MOST_KEPT:
            self._kept.popitem(last=False)
