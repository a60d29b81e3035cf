"""Keep the results that a run's concurrent calls hold in the host to about `value_bytes` in all."""

import threading

from coderuntime.core.gate.run import Invocation

LARGE = 1 << 13
"""Results under this size are not worth counting."""
_TICK = 0.05


class Allowance:
    def __init__(self, most: int) -> None:
        self.expected: dict[str, int] = {}
        """By action, the size that its next result may well have. Empty while all results are small."""
        self._most = most
        self._held: dict[Invocation, int] = {}
        self._freed = threading.Condition(threading.Lock())

    def take(self, call: Invocation, size: int) -> None:
        """Wait for room. The call that has held some the longest never waits, so one always goes on."""
        if size <= LARGE:
            return
        with self._freed:
            while not call.token.reason:
                self.expected[call.name] = max(size, self.expected.get(call.name, 0))
                own = self._held.get(call, 0)
                others = sum(self._held.values()) - own
                if others + size <= self._most or next(iter(self._held), call) is call:
                    self._held[call] = max(size, own)
                    return
                self._freed.wait(_TICK)

    def give_back(self, call: Invocation) -> None:
        with self._freed:
            expected = max(self._held.pop(call, 0), self.expected.get(call.name, 0) // 2)
            if expected > LARGE or any(other.name == call.name for other in self._held):
                self.expected[call.name] = max(expected, 1)
            else:
                self.expected.pop(call.name, None)
            self._freed.notify_all()

    def has_room(self, name: str, running: int) -> bool:
        """Whether one more call of this action may start."""
        return not running or (running + 1) * self.expected.get(name, 0) <= self._most
