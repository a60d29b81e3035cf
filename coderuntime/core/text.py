"""Decode what users saved."""

import os
from json import detect_encoding
from pathlib import Path

from coderuntime.core.errors import ConfigError


def marked_encoding(data: bytes) -> str | None:
    """The encoding that `data` declares by a byte order mark. Decoding with it drops the mark."""
    found = detect_encoding(data)
    return found if found in ("utf-8-sig", "utf-16", "utf-32") else None


def to_text(data: bytes, encoding: str | None = None, errors: str = "strict") -> str:
    """Outside bytes as text, in the encoding that their mark declares, or `encoding`, or UTF-8."""
    return data.decode(marked_encoding(data) or encoding or "utf-8", errors)


def bad_byte(error: UnicodeDecodeError, encoding: str | None = None) -> str:
    """Where `to_text` failed, in words."""
    line = to_text(error.object[: error.start], encoding, "replace").count("\n") + 1
    return (
        f"line {line}: byte 0x{error.object[error.start]:02x} is not {(encoding or error.encoding).upper()}"
    )


def decode(data: bytes, source: str) -> str:
    """A snippet, policy or tool list as text with LF line ends, however an editor saved it."""
    try:
        text = to_text(data)
    except UnicodeDecodeError as error:
        raise ConfigError(f"{source}, {bad_byte(error)}. Save the file as UTF-8.") from None
    if "\0" in text:
        raise ConfigError(f"{source} holds NUL bytes: it is binary, or unmarked UTF-16. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: str | os.PathLike[str]) -> str:
    """Read a user's file through `decode`."""
    try:
        return decode(Path(path).read_bytes(), os.fspath(path))
    except OSError as error:
        raise ConfigError(f"Can't read {os.fspath(path)}: {error.strerror}.") from None
