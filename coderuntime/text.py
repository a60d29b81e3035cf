"""Text for capabilities: decoding bytes from outside, and showing text that can't be trusted."""

from coderuntime.core.text import bad_byte, marked_encoding, read_text, to_text, visible

__all__ = ["bad_byte", "marked_encoding", "read_text", "to_text", "visible"]
