"""The part of `search` that runs the model's pattern, in a child process (see `offload`)."""

import re

_LONGEST_LINE = 2000
# Bytes that are not UTF-8 arrive escaped, and stand for their characters in cp1252.
_ESCAPED = re.compile("[\udc80-\udcff]")
_AS_CP1252 = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(0x80, 0x100)}


def handle(pattern: str, texts: list[str], most: int) -> list[tuple[int, int, str]]:
    """(which text, line within it, the line) for the first matches."""
    found = []
    try:
        search = re.compile(pattern).search
        for index, text in enumerate(texts):
            if not text.isascii() and _ESCAPED.search(text):
                text = text.translate(_AS_CP1252)
            for number, line in enumerate(text.removesuffix("\n").split("\n")):
                if match := search(line):
                    found.append((index, number, _excerpt(line, match.start())))
                    if len(found) >= most:
                        return found
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        raise ValueError(
            f"The pattern is not a valid regular expression: {error}. For plain text, use re.escape(text)."
        ) from None
    except MemoryError:
        raise ValueError("The pattern takes too much memory. Simplify it.") from None
    return found


def _excerpt(line: str, at: int) -> str:
    if len(line) <= _LONGEST_LINE:
        return line
    start = max(at - _LONGEST_LINE // 4, 0)
    end = start + _LONGEST_LINE
    return "…" * (start > 0) + line[start:end] + "…" * (end < len(line))
