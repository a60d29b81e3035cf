"""How one server shares its workers among clients."""

from collections import Counter
from collections.abc import Collection, Iterable


class Shares:
    """The last `spare` workers go only to clients that have none here, since no task is ever interrupted."""

    def __init__(self, clients: Iterable[str], workers: int, spare: int | None = None) -> None:
        self.clients = tuple(clients)
        self._workers, self._spare = workers, max(1, workers // 4) if spare is None else spare
        self._last_served = dict.fromkeys(self.clients, 0)
        self._served = 0

    def in_order(self, waiting: Collection[str], here: Counter[str], everywhere: Counter[str]) -> list[str]:
        """Those that may start a task now. The counts are of running tasks, on this server and on all.

        The client with the fewest comes first, and among equals the one that was served longest ago.
        """
        spare = min(self._spare, sum(not here[each] for each in self.clients))
        has_room = self._workers - here.total() > spare
        allowed = (each for each in waiting if has_room or not here[each])
        return sorted(allowed, key=lambda each: (everywhere[each], self._last_served[each]))

    def serve(self, client: str) -> None:
        self._served = self._last_served[client] = self._served + 1
