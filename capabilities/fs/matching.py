"""The part of `search` that runs the model's pattern, in a child process (see `offload`)."""

import re

_LONGEST_LINE = 2000


def handle(pattern: str, texts: list[str], most: int) -> str | list[tuple[int, int, str]]:
    """(which text, line within it, the line) for the first matches, or what is wrong with the pattern."""
    found = []
    try:
        search = re.compile(pattern).search
        for index, text in enumerate(texts):
            for number, line in enumerate(text.removesuffix("\n").split("\n")):
                if match := search(line):
                    found.append((index, number, _excerpt(line, match.start())))
                    if len(found) >= most:
                        return found
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        return f"The pattern is not a valid regular expression: {error}. For plain text, use re.escape(text)."
    except MemoryError:
        return "The pattern takes too much memory. Simplify it."
    return found


def _excerpt(line: str, at: int) -> str:
    if len(line) <= _LONGEST_LINE:
        return line
    start = max(at - _LONGEST_LINE // 4, 0)
    end = start + _LONGEST_LINE
    return "…" * (start > 0) + line[start:end] + "…" * (end < len(line))
