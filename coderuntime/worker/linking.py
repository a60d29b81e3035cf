"""Load the shared libraries that packages link to, while they can still be opened.

A worker can read a package's own files, but not libstdc++, or the `lib` folder where conda keeps BLAS. The
dynamic linker opens no file for a library that is loaded already.
"""

import ctypes
import mmap
import os
import struct
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress

_ELF64 = b"\x7fELF\x02\x01"
_LOAD, _DYNAMIC = 1, 2  # Kinds of segment.
_NEEDED, _STRINGS = 1, 5  # Tags in the dynamic one.
_WITHOUT_CODE = frozenset({"__pycache__", "include", "tests"})


def load_for(paths: Iterable[str]) -> None:
    """Load what the compiled files under these paths need from elsewhere."""
    compiled = [file for path in paths for file in _compiled(path)]
    wanted = {name for file in compiled for name in needs(file)} - set(map(os.path.basename, compiled))
    for name in sorted(wanted):
        beside_python = os.path.join(sys.base_prefix, "lib", name)
        with suppress(OSError):  # Whatever needs it would not load in plain CPython either.
            ctypes.CDLL(beside_python if os.path.exists(beside_python) else name)


def needs(path: str) -> list[str]:
    """The names of the libraries that a 64-bit ELF file links to. Any other file has none."""
    with (
        suppress(OSError, ValueError, KeyError, StopIteration, struct.error),
        open(path, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        if data[: len(_ELF64)] == _ELF64:
            return _linked(data)
    return []


def _linked(data: mmap.mmap) -> list[str]:
    table, step, count = struct.unpack_from("<32xQ14xHH", data)
    segments = [struct.unpack_from("<I4xQQ8xQ", data, table + step * n) for n in range(count)]
    dynamic = next(data[at : at + size] for kind, at, _, size in segments if kind == _DYNAMIC)
    entries = list(struct.iter_unpack("<qQ", dynamic))
    address = dict(entries)[_STRINGS]
    strings = next(
        at + address - start
        for kind, at, start, size in segments
        if kind == _LOAD and start <= address < start + size
    )
    starts = [strings + value for tag, value in entries if tag == _NEEDED]
    return [os.fsdecode(data[at : data.find(b"\0", at)]) for at in starts]


def _compiled(path: str) -> Iterator[str]:
    if path.endswith(".so"):
        yield path
    for folder, folders, names in os.walk(path):
        folders[:] = set(folders) - _WITHOUT_CODE
        yield from (f"{folder}/{name}" for name in names if name.endswith(".so") or ".so." in name)
