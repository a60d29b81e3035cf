"""Work that a server repeats for as long as it runs."""

import threading
from collections.abc import Callable

from coderuntime.core import logs
from coderuntime.core.errors import StoreUnavailable


class Chore:
    """On a thread of its own, so that no slow chore holds up another. It goes on after any failure."""

    def __init__(self, name: str, seconds: float, work: Callable[[], object]) -> None:
        self._name, self._seconds, self._work = name, seconds, work
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._repeat, name=f"coderuntime-{name}", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _repeat(self) -> None:
        failing = False
        while not self._stopping.wait(self._seconds):
            try:
                self._work()
                failing = False
            except Exception as error:
                if not failing:  # An outage is reported once.
                    trace = None if isinstance(error, StoreUnavailable) else error
                    logs.logger().error(f"the server's {self._name} failed: {error}", exc_info=trace)
                failing = True
