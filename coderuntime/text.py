"""Text for capabilities: decoding outside bytes, taking secrets out, and showing untrusted text."""

import re
from typing import TYPE_CHECKING, Any

from coderuntime.core.text import bad_byte, marked_encoding, read_text, to_text

if TYPE_CHECKING:
    from coderuntime.core.journal.scrubber import Scrubber

__all__ = ["Scrubber", "bad_byte", "marked_encoding", "read_text", "to_text", "visible"]

# Controls, bidi and zero-width marks, line separators, tag characters and lone surrogates.
_UNSEEN = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\xad\u061c\u180e\u200b\u200e\u200f\u2028-\u202e\u2060-\u206f"
    "\ufeff\ufff9-\ufffb\ud800-\udfff\U000e0000-\U000e007f]"
)


def visible(text: str, *, one_line: bool = False) -> str:
    """Spell out the characters that would steer a terminal, reorder text or hide it."""
    text = _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text)
    return text.replace("\n", "\\n").replace("\t", "\\t") if one_line else text


if not TYPE_CHECKING:
    # On first use, since helper processes import this module and have only the standard library.
    def __getattr__(name: str) -> Any:
        if name != "Scrubber":
            raise AttributeError(f"module 'coderuntime.text' has no attribute {name!r}")
        from coderuntime.core.journal.scrubber import Scrubber

        return Scrubber
