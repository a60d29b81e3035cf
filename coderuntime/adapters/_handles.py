"""Objects that can't enter the sandbox, such as images. A snippet holds a `Handle`, and passes that on."""

import threading
from collections.abc import Callable
from typing import Any

from coderuntime import InvalidCall, pictures
from coderuntime.core.wire import values
from coderuntime.core.wire.bounds import SingleUse
from coderuntime.core.wire.handle import Handle

_MOST, _PROBE_BYTES = 1000, 1 << 24


class Handles:
    """`stays` picks out values that could cross, but would lose their meaning."""

    def __init__(self, stays: Callable[[Any], bool]) -> None:
        self._stays = stays
        self._lock = threading.Lock()
        self._held: dict[Handle, Any] = {}
        self._count = 0

    def for_result(self, part: Any) -> Handle | None:
        """The handle for a part of a tool's result, if it needs one. The gate reads iterators itself."""
        return self._handle(part, iterators_cross=True)

    def for_variable(self, part: Any) -> Handle | None:
        """A variable may be sent more than once, so an iterator stays here."""
        return self._handle(part, iterators_cross=False)

    def receive(self, value: Any) -> Any:
        """The value with each object in place of its handle. Raises InvalidCall."""
        return pictures.replaced(value, self._object) if self._count else value

    def _object(self, part: Any) -> Any:
        if type(part) is not Handle:
            return None
        if (held := self._held.get(part)) is None:
            raise InvalidCall(f"{part.name[:80]} is no longer kept. Call the tool that gave it again.")
        return held

    def _handle(self, part: Any, iterators_cross: bool) -> Handle | None:
        if isinstance(part, (dict, list, tuple)):
            return None
        if not self._stays(part) and _crosses(part, iterators_cross):
            return None
        with self._lock:
            for handle, held in self._held.items():
                if held is part:
                    return handle
            self._count += 1
            self._held[handle := Handle(f"{type(part).__name__} #{self._count}")] = part
            if len(self._held) > _MOST:
                del self._held[next(iter(self._held))]
            return handle


def _crosses(value: Any, iterators_cross: bool) -> bool:
    try:
        values.encode(value, _PROBE_BYTES, rich=True)
    except SingleUse:
        return iterators_cross
    except values.Unsupported:
        return False
    except values.TooLarge:
        pass  # The gate measures it against the session's own limit.
    return True
