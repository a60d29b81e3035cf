"""What the fork server calls, by name, to get a worker ready for forking."""

import gc
import sys
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from coderuntime.worker import tape

if TYPE_CHECKING:
    from coderuntime.worker.main import Worker

_FILLING: list[object] = []
_MOST_FILLING = 50_000


def load(imports: Sequence[str], layers: Collection[str], language: bool) -> "Worker":
    """Import all that a worker needs, before anything is confined."""
    recorder = tape.Tape()
    tape.install(recorder)  # Before the imports below, which bind the clocks by name.
    from coderuntime.worker import modules, outside
    from coderuntime.worker.main import Worker

    worker = Worker(recorder, imports, modules.preload(imports, layers), language)
    if imports and "seccomp" in layers:
        outside.install()
    sys.dont_write_bytecode = True
    return worker


def check_native() -> None:
    """Raise OSError, with the cause, if a worker could not catch the file calls of native code."""
    from coderuntime.worker import traps

    traps.require_supported()


def settle(worker: "Worker", layers: Collection[str], why_not_native: str) -> None:
    """The last step before the first fork: leave memory so that a child copies as little of it as can be."""
    from coderuntime.worker import fallback, modules, syscalls

    fallback.reason = why_not_native
    if "landlock" in layers:
        modules.hide_unreadable(worker.packages)
    worker.rehearse()
    if worker.language and not why_not_native:
        syscalls.install()
    gc.freeze()  # Or each child's collector would touch, and so copy, every inherited page.
    gc.collect()  # Only to empty CPython's free lists. To look for garbage too would take 20 ms.
    _fill_holes()
    gc.enable()


def _fill_holes() -> None:
    """Use up the free blocks that lie scattered over the heap, for good.

    A child would take its first objects from them, and so copy a whole page for each.
    """
    for size in range(48, 513, 16):
        adjacent = last = 0
        while adjacent < 16384 // size - 4 and len(_FILLING) < _MOST_FILLING:
            _FILLING.append(block := bytes(size - 33))
            adjacent, last = adjacent + 1 if id(block) - last == size else 0, id(block)
    _FILLING.extend([n + 0.5 for n in range(2000)])
    bytes(1 << 16)  # malloc tidies all its free blocks for a large request, such as a child's first read.
