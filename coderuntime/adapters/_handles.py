"""Objects that can't enter the sandbox, such as images. A snippet holds a name, and passes that on."""

import threading
from collections.abc import Callable
from typing import Any

from coderuntime.core.wire import values

_MOST = 1000


class Handles:
    """`stays` picks out values that could cross, but would lose their meaning."""

    def __init__(self, stays: Callable[[Any], bool]) -> None:
        self._stays = stays
        self._lock = threading.Lock()
        self._held: dict[str, Any] = {}
        self._count = 0

    def send(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.send(each) for key, each in value.items()}
        if isinstance(value, (list, tuple)):
            return (list if isinstance(value, list) else tuple)(map(self.send, value))
        if type(value) in (str, int, float) or (not self._stays(value) and _crosses(value)):
            return value
        with self._lock:
            for name, held in self._held.items():
                if held is value:
                    return name
            self._count += 1
            name = f"<{type(value).__name__} #{self._count}: pass it to a tool or to final_answer>"
            self._held[name] = value
            if len(self._held) > _MOST:
                del self._held[next(iter(self._held))]
            return name

    def receive(self, value: Any) -> Any:
        if not self._held:
            return value
        if type(value) is dict:
            return {key: self.receive(each) for key, each in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self.receive, value))
        return self._held.get(value, value) if type(value) is str else value


def _crosses(value: Any) -> bool:
    try:
        values.encode(value, rich=True)
    except (values.Unsupported, values.TooLarge):
        return False
    return True
