"""Text for capabilities: decoding outside bytes, taking secrets out, and showing untrusted text."""

from typing import TYPE_CHECKING, Any

from coderuntime.core.text import bad_byte, marked_encoding, read_text, to_text, visible

if TYPE_CHECKING:
    from coderuntime.core.journal.scrubber import Scrubber

__all__ = ["Scrubber", "bad_byte", "marked_encoding", "read_text", "to_text", "visible"]

if not TYPE_CHECKING:
    # On first use, since helper processes import this module and have only the standard library.
    def __getattr__(name: str) -> Any:
        if name != "Scrubber":
            raise AttributeError(f"module 'coderuntime.text' has no attribute {name!r}")
        from coderuntime.core.journal.scrubber import Scrubber

        return Scrubber
