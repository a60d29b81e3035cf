"""Give a loaded set the table that the saved one had.

A set iterates in the order of its table, which depends on all that was ever added and removed. Pickle would
build another table, so a loop over the set would make its calls in another order, and the replay would fail.
No order of `add` calls gives every table back, and rebuilding the live set too would part it from a replay
that starts at the beginning. On a Python whose sets look otherwise, no checkpoint holds one.
"""

import ctypes
from array import array
from itertools import compress
from pickle import PickleError
from typing import Any

Layout = tuple[bytes, int, int, list[Any]]
"""The kind of each slot, where `pop` goes on, a checksum of the hashes, and the members in order."""

_EMPTY, _MEMBER, _REMOVED = range(3)
_SMALL = 8
_ONLY_MEMBERS = bytes(kind == _MEMBER for kind in range(256))


class _Set(ctypes.Structure):
    """`PySetObject`, as in CPython's cpython/setobject.h."""

    _fields_ = (
        ("head", ctypes.c_char * object.__basicsize__),
        *((name, ctypes.c_ssize_t) for name in ("fill", "used", "mask", "table", "hash", "finger")),
        ("small", ctypes.c_ssize_t * (2 * _SMALL)),
        ("weak", ctypes.c_void_p),
    )


_allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("PyMem_Malloc", ctypes.pythonapi))
_free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyMem_Free", ctypes.pythonapi))
_ENTRY_BYTES = 2 * ctypes.sizeof(ctypes.c_ssize_t)


def check(members: Any) -> None:
    if not _KNOWN and _items(members)[1:]:
        raise PickleError("this build of Python can't keep the order of a set")


def layout_of(members: Any) -> Layout | None:
    check(members)
    if not (_KNOWN and (raw := _Set.from_address(id(members))).fill):
        return None
    keys, hashes = (table := _table(raw))[::2], table[1::2]
    slots = bytes(
        _EMPTY if not key else _REMOVED if hashed == -1 else _MEMBER
        for key, hashed in zip(keys, hashes, strict=True)
    )
    return slots, raw.finger, hash(tuple(compress(hashes, slots.translate(_ONLY_MEMBERS)))), _items(members)


def lay_out(members: Any, layout: Layout | None) -> None:
    """Members that are hashed by their address have moved, and such a set stays as it is."""
    check(members)
    if layout is None or not _KNOWN:
        return
    slots, finger, checksum, order = layout
    own = {member: member for member in _items(members)}
    keys = [own.pop(member) for member in order if member in own]
    hashes, raw = tuple(map(hash, keys)), _Set.from_address(id(members))
    if hash(hashes) != checksum or not len(keys) == raw.used == slots.count(_MEMBER):
        return
    table, entries, removed = array("l"), zip(map(id, keys), hashes, strict=True), _removed_entry()
    for kind in slots:
        table.extend(next(entries) if kind == _MEMBER else removed if kind == _REMOVED else (0, 0))
    small, size = ctypes.addressof(raw.small), len(slots) * _ENTRY_BYTES
    if not (place := small if len(slots) == _SMALL else _allocate(size)):
        raise MemoryError
    ctypes.memmove(place, table.buffer_info()[0], size)
    old, fill, mask = raw.table, len(slots) - slots.count(_EMPTY), len(slots) - 1
    raw.table, raw.mask, raw.fill, raw.finger = place, mask, fill, finger
    if old != small:
        _free(old)


def _items(members: Any) -> list[Any]:
    return list(set.__iter__(members) if isinstance(members, set) else frozenset.__iter__(members))


def _table(raw: _Set) -> "array[int]":
    return array("l", ctypes.string_at(raw.table, (raw.mask + 1) * _ENTRY_BYTES))


def _removed_entry() -> "array[int]":
    (probe := {0}).remove(0)
    return _table(_Set.from_address(id(probe)))[:2]


def _looks_as_expected() -> bool:
    """It follows no pointer before it has seen where that leads."""
    if ctypes.sizeof(_Set) != set.__basicsize__:
        return False
    (probe := {1, 2, 5}).pop()
    raw = _Set.from_address(id(probe))
    if (raw.fill, raw.used, raw.mask, raw.finger, raw.table) != (3, 2, 7, 2, ctypes.addressof(raw.small)):
        return False
    return [*_table(raw)[3:]] == [-1, id(2), 2, 0, 0, 0, 0, id(5), 5, 0, 0, 0, 0]


_KNOWN = _looks_as_expected()
