"""A list's cursor, which must not tell how many tasks others have sent between two of the caller's own."""

import hmac
from dataclasses import dataclass, field

_HALF, _ROUNDS = 26, 8  # JavaScript's numbers are exact up to 53 bits.
_MASK = (1 << _HALF) - 1


@dataclass(frozen=True, slots=True)
class Cursors:
    """A cursor is a number, so a task's place is shuffled among the numbers, by a Feistel network."""

    key: bytes = field(repr=False)

    def cursor(self, place: int) -> int:
        return self._shuffled(place, range(_ROUNDS))

    def place(self, cursor: int) -> int:
        return self._shuffled(cursor, range(_ROUNDS)[::-1])

    def _shuffled(self, number: int, rounds: range) -> int:
        left, right = number >> _HALF & _MASK, number & _MASK
        for each in rounds:
            noise = int.from_bytes(hmac.digest(self.key, b"%d %d" % (each, right), "sha256"))
            left, right = right, left ^ noise & _MASK
        return right << _HALF | left
