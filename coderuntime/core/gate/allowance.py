"""Keep the results that a run's concurrent calls hold in the host to about `value_bytes` in all."""

import threading

from coderuntime.core.cancel import CancelToken

LARGE = 1 << 13
"""Results under this size are not worth counting."""
_TICK = 0.05


class Allowance:
    def __init__(self, most: int, token: CancelToken) -> None:
        self.expected: dict[str, int] = {}
        """By action, the size that its next result may well have."""
        self._most, self._token = most, token
        self._held: dict[int, int] = {}
        self._freed = threading.Condition(threading.Lock())

    def take(self, call: int, name: str, size: int) -> None:
        """Wait for room. The call that has held some the longest never waits, so one always goes on."""
        if size <= LARGE:
            return
        with self._freed:
            self.expected[name] = max(size, self.expected.get(name, 0))
            while not self._token.reason and next(iter(self._held), call) != call:
                if sum(self._held.values()) - self._held.get(call, 0) + size <= self._most:
                    break
                self._freed.wait(_TICK)
            self._held[call] = max(size, self._held.get(call, 0))

    def give_back(self, call: int, name: str) -> None:
        with self._freed:
            expected = max(self._held.pop(call, 0), self.expected.pop(name, 0) // 2)
            if expected > LARGE:
                self.expected[name] = expected
            self._freed.notify_all()

    def lanes_for(self, name: str) -> int:
        """How many calls of this action there is room for at once."""
        return max(self._most // self.expected.get(name, 1), 1)
