"""Text for capabilities: decoding outside bytes, taking secrets out, and showing untrusted text."""

import re
from typing import TYPE_CHECKING, Any

from coderuntime.core.text import bad_byte, marked_encoding, read_text, to_text

if TYPE_CHECKING:
    from coderuntime.core.journal.scrubber import Scrubber

__all__ = ["Scrubber", "bad_byte", "marked_encoding", "read_text", "to_text", "visible"]

# Controls, line separators, lone surrogates, and all that is drawn as nothing (default ignorable).
_UNSEEN = (
    "\x00-\x08\x0b-\x1f\x7f-\x9f\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f"
    "\u2028-\u202e\u2060-\u206f\u3164\ud800-\udfff\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufffb"
    "\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e0fff"
)
# Emoji and some scripts need a choice of style or a joiner, so one of each may stand beside their characters.
_STYLE, _JOINER, _SCRIPT = "[\ufe0e\ufe0f]", "[\u200c\u200d]", f"[^\x00-\x7f{_UNSEEN}]"
_NEEDED = f"(?<={_SCRIPT}{_STYLE})|(?<={_SCRIPT}{_JOINER})|(?<={_SCRIPT}{_STYLE}{_JOINER})"
_SPELLED = re.compile(f"[{_UNSEEN}](?!{_NEEDED}|(?:(?<={_STYLE})|(?<={_JOINER})){_SCRIPT})")


def visible(text: str, *, one_line: bool = False) -> str:
    """Spell out the characters that would steer a terminal, reorder text or hide it."""
    text = _SPELLED.sub(lambda found: ascii(found[0])[1:-1], text)
    return text.replace("\n", "\\n").replace("\t", "\\t") if one_line else text


if not TYPE_CHECKING:
    # On first use, since helper processes import this module and have only the standard library.
    def __getattr__(name: str) -> Any:
        if name != "Scrubber":
            raise AttributeError(f"module 'coderuntime.text' has no attribute {name!r}")
        from coderuntime.core.journal.scrubber import Scrubber

        return Scrubber
