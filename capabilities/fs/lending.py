"""Handing a large file to the worker by descriptor, so that none of it is held in the host or the log."""

import errno
import io
import os
from contextlib import nullcontext
from typing import Any

from coderuntime import Context
from coderuntime.capabilities import previews
from coderuntime.capabilities.fs import digests
from coderuntime.capabilities.fs.disk import Tree
from coderuntime.capabilities.fs.paths import Root
from coderuntime.capabilities.fs.streams import LARGE
from coderuntime.capabilities.turns import working


def lend(root: Root, tree: Tree, name: str, most: int | None, ctx: Context) -> dict[str, Any] | None:
    """The call's result, or None for a file whose bytes must cross instead."""
    with tree.open(name) as stream:
        if isinstance(stream, io.BytesIO):  # It is staged in memory.
            return None
        if not LARGE <= (size := stream.seek(0, os.SEEK_END)) <= (most or size):
            return None
        try:
            found = os.fstat(stream.fileno())
        except io.UnsupportedOperation:  # It is staged in a database, or encrypted.
            return ctx.lend(stream, tree.digest(name, ctx.cancelled), root.path / name)

        def has_changed() -> bool:
            return digests.version(os.fstat(stream.fileno())) != digests.version(found)

        with nullcontext() if digests.known(found) else working(ctx, loads=0):
            sha256 = digests.digest(stream, ctx.cancelled)
        # No digest holds for a file that keeps growing, such as a log. A copy of it does, if it fits.
        if has_changed():
            if found.st_size <= ctx.limits.value_bytes // 2:
                return None
            raise previews.outdated(name)
        result = ctx.lend(stream, sha256, root.path / name)  # Where a staged file will be after a commit.
        if has_changed():
            raise OSError(errno.ESTALE, "the file changed as it was being handed over", name)
        return result
