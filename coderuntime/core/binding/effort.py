"""What checking one call's arguments may cost the host."""

import re
import time
from collections.abc import Callable
from typing import Any

from coderuntime.core.binding.patterns import compiled

_MATCH_SECONDS = 1.0
_SECONDS_PER_MATCH = 10e-6  # More is allowed for each string, so that a long list of them fits.
_BRIEF_SECONDS = 0.005
_BRIEF_CHARS = 10_000
_LONGEST_REPEATED = 1 << 22
_MOST_CONVERTED = 1 << 21
_WORTH_KEEPING = 16


class Undecided(Exception):
    """The answer would cost too much. The text names the limit, and quotes no value."""


class Effort:
    """One is made for each check, and passed down."""

    _steps = _converted = 0
    _seconds = _MATCH_SECONDS

    def __init__(self) -> None:
        self._done: dict[tuple[str, int, int], Any] = {}

    def once(self, work: Callable[..., Any], schema: Any, value: Any) -> Any:
        """`work(schema, value, self)`, not done again if another way leads to that value.

        Every `$ref` goes through here. Otherwise each branch of a recursive union would walk the same
        subtree, and a value 40 levels deep would keep the host busy for weeks.
        """
        key, before = (work.__name__, id(schema), id(value)), self._steps
        self._steps += 1
        if key in self._done:
            return self._done[key][0]
        result = work(schema, value, self)
        if self._steps - before > _WORTH_KEEPING:  # Keeping every leaf would take more than the value does.
            self._done[key], self._steps = (result, value), before + 1  # Held, so that no other gets its id.
        return result

    def search(self, pattern: str, text: str, ecma: bool = False) -> bool:
        """Whether the regular expression matches. `re` could neither be stopped nor let other threads run."""
        if not isinstance(text, str):
            raise Undecided("its keys must be text")
        if len(text) > _LONGEST_REPEATED and re.search(r"\)[*+{]", pattern):  # Each repeat takes memory.
            raise Undecided(f"its pattern takes at most {_LONGEST_REPEATED:,} characters. Pass shorter text")
        if ecma and r"\s" in pattern.lower() and any(each in text for each in "\x1c\x1d\x1e\x1f"):
            # They are white space to `re` and `str.split`, but not to `regex`.
            raise Undecided("it holds a control character from U+001C to U+001F. Remove that")
        search, began = compiled(pattern, ecma).search, time.thread_time()
        self._seconds += _SECONDS_PER_MATCH
        # Letting go of the GIL is slow, so a short text first gets a brief try without.
        for brief in (True, False) if len(text) < _BRIEF_CHARS else (False,):
            seconds = min(_BRIEF_SECONDS, self._seconds) if brief else self._seconds
            try:
                found = search(text, concurrent=not brief, timeout=max(seconds, 0))
            except (TimeoutError, MemoryError):
                continue
            self._seconds -= time.thread_time() - began
            if self._seconds > 0:
                return found is not None
        raise Undecided(f"matching its pattern takes over {_MATCH_SECONDS:g} s. Pass shorter text")

    def convert(self, chars: int) -> None:
        """Count text that becomes something much larger."""
        self._converted += chars
        if self._converted > _MOST_CONVERTED:
            raise Undecided(
                f"over {_MOST_CONVERTED:,} characters would have to be converted. "
                "Pass lists, dicts and numbers as they are, not as text"
            )
