"""The fields of a chat reply that only the provider understands, and wants back as they came."""

from coderuntime.agent.endpoint.wire import Json, joined, table, tables

# The kinds of OpenRouter's `reasoning_details` that a stream sends in pieces, and the field that is cut.
_CUT = {"reasoning.text": "text", "reasoning.summary": "summary"}


def of_call(fragment: Json) -> Json:
    """All that a tool call has beyond the protocol, such as Gemini's signature in `extra_content`."""
    ours = ("id", "type", "function", "index")
    return {name: value for name, value in fragment.items() if name not in ours and value is not None}


class OpaqueFields:
    """Those of a message. They are taken by name, since servers send others that they won't take back."""

    def __init__(self) -> None:
        self._extra: Json = {}
        self._details: list[tuple[Json, list[str]]] = []

    def add(self, part: Json, streamed: bool) -> None:
        self._extra |= table(part, "extra_content")
        for detail in tables(part, "reasoning_details"):
            if not (streamed and self._continues(detail)):
                self._details.append((dict(detail), []))
            block, pieces = self._details[-1]
            block |= {name: value for name, value in detail.items() if value}
            if isinstance(piece := detail.get(_cut_field(detail)), str):
                pieces.append(piece)

    def whole(self) -> Json:
        details = [
            block | {_cut_field(block): joined(pieces)} if pieces else block
            for block, pieces in self._details
        ]
        fields = {"extra_content": self._extra, "reasoning_details": details}
        return {name: value for name, value in fields.items() if value}

    def _continues(self, detail: Json) -> bool:
        """A signature covers the whole of a block's text, so the pieces must go back as one."""
        if not self._details or not _cut_field(detail):
            return False
        last = self._details[-1][0]
        return (
            all(
                last.get(name) in (None, "") or detail.get(name) in (None, "", last[name])
                for name in ("index", "id", "signature")
            )
            and last.get("type") == detail["type"]
        )


def _cut_field(detail: Json) -> str:
    return _CUT.get(str(detail.get("type")), "")
