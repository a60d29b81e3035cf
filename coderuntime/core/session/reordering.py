"""Find each call's place in the record of a run in which native code made calls.

Native threads come to their files in any order, and read ahead by any amount. So between two of the
snippet's own calls, a replay may make theirs in another order, and more or fewer reads.
"""

from coderuntime.core.gate.records import request_digest
from coderuntime.core.gate.run import Invocation
from coderuntime.core.journal.calls import LoggedCall


def is_native(past: LoggedCall) -> bool:
    return past.first.fields.get("native") is True


def is_optional(past: LoggedCall) -> bool:
    return is_native(past) and past.end is not None and past.intent.text("effect") == "read"


class Reordering:
    def __init__(self, calls: dict[int, LoggedCall]) -> None:
        self._native = {id: past for id, past in calls.items() if is_native(past)}
        self._used: set[int] = set()
        self._next, self._end = min(calls), max(calls) + 1

    def id_for(self, call: Invocation) -> int | None:
        """None for native code's call that the record lacks, though it goes on. Past its end, ids are new."""
        if call.files is None or not call.files.native:
            while self._next in self._native or self._next in self._used:
                self._next += 1
            self._used.add(id := self._next)
            return id
        while self._next in self._used:
            self._next += 1
        digests, id = (request_digest(call), ""), self._next
        while id in self._native or id in self._used:
            past = None if id in self._used else self._native[id]
            if past is not None and past.name == call.name and past.first.text("request") in digests:
                break
            id += 1
        else:
            if id < self._end:
                return None
        self._used.add(id)
        return id
