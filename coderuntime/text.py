"""Text for capabilities: decoding outside bytes, taking secrets out, and showing untrusted text."""

from coderuntime.core.journal.scrubber import Scrubber
from coderuntime.core.text import bad_byte, marked_encoding, read_text, to_text, visible

__all__ = ["Scrubber", "bad_byte", "marked_encoding", "read_text", "to_text", "visible"]
