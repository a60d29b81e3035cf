"""The values that must stay out of a session's log, wherever they turn up again."""

import base64
import re
from collections.abc import Mapping
from typing import Any

from coderuntime.wire.values import dump_json, load_json

REDACTED = "[redacted]"
_SHORTEST = 4  # Anything shorter would match all over the log, and give itself away by where it matched.
_DEEPEST = 20


class Secrets:
    """Finds verbatim copies only. What a snippet derives from a secret is beyond it."""

    def __init__(self) -> None:
        self.texts: set[str] = set()
        self._patterns: tuple[re.Pattern[str], re.Pattern[bytes]] | None = None

    def add(self, value: Any, depth: int = 0) -> None:
        """Add every text and number in `value`."""
        if isinstance(value, str):
            if len(value) >= _SHORTEST and value not in self.texts:
                forms = {value, value.strip(), repr(value)[1:-1], *value.splitlines()}
                self.texts |= {f.encode(errors="replace").decode() for f in forms if len(f) >= _SHORTEST}
                self._patterns = None
        elif isinstance(value, bytes):
            for form in (base64.b64encode(value).decode(), value.decode(errors="replace"), repr(value)[2:-1]):
                self.add(form)
        elif isinstance(value, int) and not isinstance(value, bool) and value.bit_length() < 1000:
            self.add(str(value))
        elif depth < _DEEPEST and isinstance(value, (Mapping, list, tuple, set, frozenset)):
            for each in value.values() if isinstance(value, Mapping) else value:
                self.add(each, depth + 1)

    def scrub_text(self, text: str) -> str:
        return self._compiled()[0].sub(REDACTED, text) if self.texts else text

    def scrub(self, encoded: bytes) -> bytes:
        """An encoded value without the secrets."""
        if not self.texts or not self._compiled()[1].search(encoded):
            return encoded
        return dump_json(self._scrub_tree(load_json(encoded)))

    def _scrub_tree(self, tree: Any) -> Any:
        if type(tree) is str:
            return self.scrub_text(tree)
        if type(tree) is int:
            return REDACTED if str(tree) in self.texts else tree
        if type(tree) is list:
            return [self._scrub_tree(each) for each in tree]
        if type(tree) is not dict:
            return tree
        if "$type" not in tree:
            return {self.scrub_text(key): self._scrub_tree(each) for key, each in tree.items()}
        inner = self._scrub_tree(tree["value"])
        if inner == tree["value"]:
            return tree
        # Half a date or a table would no longer decode, so those go whole.
        return {**tree, "value": inner} if tree["$type"] in ("tuple", "set", "dict") else REDACTED

    def _compiled(self) -> tuple[re.Pattern[str], re.Pattern[bytes]]:
        patterns = self._patterns
        if patterns is None:
            texts = sorted(self.texts, key=len, reverse=True)
            patterns = self._patterns = (
                re.compile("|".join(map(re.escape, texts))),
                re.compile(b"|".join(re.escape(dump_json(text)[1:-1]) for text in texts)),
            )
        return patterns
