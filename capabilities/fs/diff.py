"""Unified diffs of bounded size, in about linear time. `difflib` alone is quadratic or worse."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import Match, SequenceMatcher

from coderuntime.text import marked_encoding, to_text, visible

LARGEST_INPUT = 4 << 20
_CONTEXT = 3
_QUICK_BYTES, _QUICK_LINES = 256 << 10, 1000
_SMALL_GAP = 24  # Lines on each side, up to which difflib's better matching is affordable.


def notice(name: str, text: str, *, existed: bool = True, exists: bool = True) -> str:
    """A diff's header with words in place of hunks."""
    return f"{_header(name, existed, exists)}({visible(text, one_line=True)})\n"


def is_partial(text: str) -> bool:
    """Whether a diff ends in words about what it does not show."""
    return text[:-1].rpartition("\n")[2].startswith("(")


def is_quick(before: bytes, after: bytes) -> bool:
    """Whether `unified` takes a few milliseconds at most."""
    size = max(len(before), len(after))
    return size > LARGEST_INPUT or (
        size <= _QUICK_BYTES and before.count(b"\n") + after.count(b"\n") <= _QUICK_LINES
    )


def unified(
    name: str, before: bytes | None, after: bytes | None, limit: int, skipped: tuple[int, int] = (0, 0)
) -> str:
    """The diff between two contents, None meaning no file, cut after about `limit` characters.

    `skipped` counts the bytes and the lines that were left off the start of both.
    """
    if before == after:
        return ""
    existed, exists = before is not None, after is not None
    before, after = before or b"", after or b""
    sizes = f"{skipped[0] + len(before):,} bytes before, {skipped[0] + len(after):,} after"
    if max(len(before), len(after)) > LARGEST_INPUT:
        return notice(name, f"too large to show: {sizes}", existed=existed, exists=exists)
    old, new = _lines(before), _lines(after)
    if old is None or new is None or old == new:
        what = "binary" if old is None or new is None else "same text, other encoding" if old else "empty"
        return notice(name, f"{what}: {sizes}", existed=existed, exists=exists)
    pieces, size = [_header(name, existed, exists)], 0
    for line in _hunks(old, new, limit, skipped[1]):
        if size + len(line) > limit:
            pieces.append(f"{line[: limit - size]}\n(the rest of this diff is not shown: {sizes})\n")
            break
        pieces.append(line)
        size += len(line)
    return "".join(pieces)


def _header(name: str, existed: bool, exists: bool) -> str:
    shown = visible(name, one_line=True)
    return f"--- {'a/' + shown if existed else '/dev/null'}\n+++ {'b/' + shown if exists else '/dev/null'}\n"


def _lines(data: bytes) -> list[str] | None:
    if b"\0" in data and not marked_encoding(data):
        return None
    *lines, last = to_text(data, errors="backslashreplace").split("\n")
    ending = [last + "\n\\ No newline at end of file\n"] if last else []
    return [line + "\n" for line in lines] + ending


def _hunks(old: list[str], new: list[str], limit: int, skipped: int) -> Iterator[str]:
    for group in _Matcher(old, new, limit).get_grouped_opcodes(_CONTEXT):
        (_, a, _, b, _), (_, _, a_end, _, b_end) = group[0], group[-1]
        yield f"@@ -{_span(skipped + a, skipped + a_end)} +{_span(skipped + b, skipped + b_end)} @@\n"
        for tag, a, a_end, b, b_end in group:
            yield from ((" " if tag == "equal" else "-") + line for line in old[a:a_end])
            if tag != "equal":
                yield from ("+" + line for line in new[b:b_end])


def _span(start: int, end: int) -> str:
    return str(end) if end - start == 1 else f"{start + (end > start)},{end - start}"


class _Matcher(SequenceMatcher[str]):
    """Patience matching, one level deep, under difflib's grouping into hunks."""

    def __init__(self, old: list[str], new: list[str], limit: int) -> None:
        super().__init__(None, [], [])
        self._old, self._new, self._limit = old, new, limit

    def get_matching_blocks(self) -> list[Match]:
        old, new = self._old, self._new
        blocks: list[list[int]] = []
        matched = 0

        def add(a: int, b: int, size: int) -> None:
            nonlocal matched
            matched += size
            if blocks and blocks[-1][0] + blocks[-1][2] == a and blocks[-1][1] + blocks[-1][2] == b:
                blocks[-1][2] += size
            elif size:
                blocks.append([a, b, size])

        # Most changes are local, and looking for anchors costs far more than comparing lines.
        head, tail = _common_ends(old, new)
        anchors = _anchors(old[head : len(old) - tail], new[head : len(new) - tail])
        a = b = 0
        for a_end, b_end in [*((head + i, head + j) for i, j in anchors), (len(old), len(new))]:
            if a < a_end and b < b_end:
                for i, j, size in _gap(old[a:a_end], new[b:b_end]):
                    add(a + i, b + j, size)
            add(a_end, b_end, int(a_end < len(old)))
            a, b = a_end + 1, b_end + 1
            if a + b - 2 * matched > self._limit:  # So many lines differ that the diff is cut before here.
                break
        return [*(Match(*block) for block in blocks), Match(len(old), len(new), 0)]


def _anchors(old: list[str], new: list[str]) -> list[tuple[int, int]]:
    """The longest run, in order on both sides, of lines that occur once on each."""
    old_counts, new_counts = Counter(old), Counter(new)
    places = {line: b for b, line in enumerate(new) if new_counts[line] == 1 == old_counts[line]}
    tops: list[int] = []
    previous: dict[int, tuple[int, int]] = {}
    for a, line in enumerate(old):
        if (b := places.get(line)) is not None:
            pile = bisect_left(tops, b)
            previous[b] = (a, tops[pile - 1] if pile else -1)
            tops[pile : pile + 1] = [b]
    run, at = [], tops[-1] if tops else -1
    while at >= 0:
        run.append((previous[at][0], at))
        at = previous[at][1]
    return run[::-1]


def _common_ends(old: Sequence[str], new: Sequence[str]) -> tuple[int, int]:
    most = min(len(old), len(new))
    head = next((n for n in range(most) if old[n] != new[n]), most)
    return head, next((n for n in range(most - head) if old[-1 - n] != new[-1 - n]), most - head)


def _gap(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[int, int, int]]:
    head, tail = _common_ends(old, new)
    yield 0, 0, head
    if head + tail < min(len(old), len(new)) and max(len(old), len(new)) - head - tail <= _SMALL_GAP:
        middle = SequenceMatcher(None, old[head : len(old) - tail], new[head : len(new) - tail])
        yield from ((head + a, head + b, size) for a, b, size in middle.get_matching_blocks())
    yield len(old) - tail, len(new) - tail, tail
