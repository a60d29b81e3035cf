"""A framework's name for a conversation, as text that every process arrives at."""

import threading
import uuid
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

_MOST_REMEMBERED = 100_000


class Keys:
    """Text, numbers, UUIDs and tuples of them mean the same everywhere. Any other key gets a random name.

    Its `repr` would not do: that may leave out what tells two users apart, or be an address that is reused.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._names: OrderedDict[Hashable, str] = OrderedDict()

    def as_json(self, key: Hashable) -> Any:
        if key is None or isinstance(key, (str, int)):
            return key
        if isinstance(key, uuid.UUID):
            return str(key)
        if isinstance(key, tuple):
            return [self.as_json(part) for part in key]
        with self._lock:
            name = self._names.setdefault(key, uuid.uuid4().hex)
            self._names.move_to_end(key)
            if len(self._names) > _MOST_REMEMBERED:
                self._names.popitem(last=False)
        return {"local": name}
