"""One server's credentials, which are taken out of whatever it says."""

from collections.abc import Iterable
from typing import Any

from coderuntime.text import Scrubber

_SHORTEST = 8
_MOST_TOKENS = 16


class Secrets:
    def __init__(self, fixed: Iterable[str]) -> None:
        self._fixed = tuple({secret for secret in fixed if len(secret) >= _SHORTEST})
        self._tokens: tuple[str, ...] = ()
        self.known, self._scrubber = self._fixed, Scrubber(*self._fixed)

    def add_token(self, token: str) -> None:
        """Tokens are replaced for as long as the host runs, so only the latest are kept."""
        if token not in self._tokens[-_MOST_TOKENS // 2 :]:
            self._tokens = (*self._tokens, token)[-_MOST_TOKENS:]
            self.known = (*self._fixed, *self._tokens)
            self._scrubber = Scrubber(*self.known)

    def cleaned(self, value: Any) -> Any:
        if not self.known:
            return value
        if isinstance(value, dict):
            return {self.cleaned(key): self.cleaned(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.cleaned(item) for item in value]
        if isinstance(value, bytes):
            return self._scrubber.scrub(value)
        return self._scrubber.scrub(value) if isinstance(value, str) else value
