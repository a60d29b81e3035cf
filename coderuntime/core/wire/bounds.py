"""Why a value is refused, and ways to work through a large one in short steps.

One call into C keeps the GIL until it returns, so every other session would wait for all of it.
"""

import heapq
import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from typing import Any

MAX_BYTES = 1 << 40
"""The limit that stands for none, for what the host wrote itself."""
_SALT = int.from_bytes(os.urandom(7)) | 1
_MOST_SHARING = 64
_LARGEST_SHARING = 1000


class Unsupported(TypeError):
    """The value holds a type that can't cross. `steps` lead to it, as in `['rows'][3].when`."""

    steps = ""

    def at(self, name: str) -> str:
        """The message, with the place in a value of this name."""
        return f"{name}{self.steps}: {self}"


class SingleUse(Unsupported):
    """The value holds an iterator, which the caller did not want used up."""


class TooLarge(ValueError):
    """The value is too big, too deep or contains itself."""


class Malformed(ValueError):
    """The bytes are not an encoded value."""


def cannot_cross(what: str, advice: str) -> Unsupported:
    return Unsupported(f"{what} can't cross the sandbox. {advice}")


def batches(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    rest = iter(items)
    return iter(lambda: list(islice(rest, size)), [])


def in_order(items: Iterable[Any], key: Callable[[Any], Any] | None = None) -> Iterator[Any]:
    """`sorted`, in short steps."""
    return heapq.merge(*[sorted(batch, key=key) for batch in batches(items, 8192)], key=key)


def spread(keys: Collection[Any], size_of: Callable[[Any], int] | None = None) -> Iterator[Any]:
    """The keys, to be put in a dict or set. Refuses keys that were picked to make that take quadratic time.

    Keys that share a hash are compared, which is itself quadratic for a huge int and a Decimal. So with
    `size_of`, such keys must be small.
    """
    if all(type(key) is str for key in keys):  # Their hashes can't be foreseen.
        yield from keys
        return
    began = time.thread_time()
    sharing = Counter(hash(key) * _SALT for key in keys)
    # Different hashes can still be picked to probe the same slots, and only the clock shows that.
    now = time.thread_time()
    give_up = now + 5 * (now - began) + 0.1
    for at, key in enumerate(keys):
        count = sharing[hash(key) * _SALT]
        costly = count > _MOST_SHARING or (count > 1 and size_of and size_of(key) > _LARGEST_SHARING)
        if costly or (at % 256 == 255 and size_of and time.thread_time() > give_up):
            raise TooLarge(
                "too many keys of a dict or set collide in its hash table. Use str keys, or a list"
            )
        yield key
