"""Finding actions by words, with SQLite's FTS5. `help` and the MCP server both use it."""

import re
from collections.abc import Mapping, Sequence

from coderuntime.worker.areas import words_in

ROOM = 6000
"""For one answer, so that it fits in an observation."""
SHOWN, _LONGEST_QUERY, _SHORT_SIGNATURE, _SHORT_SUMMARY = 12, 500, 300, 160
_RANKED = "SELECT rowid FROM actions WHERE actions MATCH ? ORDER BY bm25(actions, 10, 10, 1), rowid"
_UNSPACED = "[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]"  # Thai, Japanese and Chinese. It is slow to compile.
# Stubs seldom have these, so a rank by rarity would take them for the most telling words of a question.
_FILLER = frozenset(
    "a an and any are at by can cap caps did do does for from has have how i in is it its me of on or our "  # noqa: SIM905
    "that the their this to we what when where which who with".split()
)
# What a question says, where an action's name has the usual verb.
_VERBS = {
    "create": "add attach make new",
    "delete": "drop erase remove",
    "get": "fetch read show what",
    "list": "all every show what which who",
    "remove": "delete drop",
    "update": "change edit modify rename",
}


class Index:
    def __init__(self, stubs: Mapping[str, str], areas: Mapping[str, str]) -> None:
        from _sqlite3 import connect  # Importing `sqlite3` registers adapters, which a snippet could see.

        self._names = list(stubs)
        self._database = connect(":memory:", isolation_level=None, check_same_thread=False)
        self._database.executescript(
            "PRAGMA temp_store = MEMORY;"
            "CREATE VIRTUAL TABLE actions USING fts5(name, summary, rest, content='', tokenize=porter); BEGIN"
        )
        rows = ((at, *_columns(name, stubs[name], areas.get(name, ""))) for at, name in enumerate(stubs))
        self._database.executemany(
            "INSERT INTO actions (rowid, name, summary, rest) VALUES (?, ?, ?, ?)", rows
        )
        self._database.execute("COMMIT")

    def find(self, query: str) -> list[str]:
        """The names of all that match, the best first. Only letters and digits reach FTS5, and in quotes."""
        query = query[:_LONGEST_QUERY].strip()
        words = [*dict.fromkeys([*words_in(_spaced(query)), *words_in(_spaced(query.lower()))])]
        telling = [each for each in words if each not in _FILLER] or words
        terms = [f'"{each}"{"*" * (len(each) > 2)}' for each in telling]
        verbs = [
            verb for verb, others in _VERBS.items() if verb not in words and set(others.split()) & {*words}
        ]
        if verbs:  # They only order what the other words found.
            terms.append(f"(({' OR '.join(terms)}) AND name: ({' OR '.join(verbs)}))")
        found = [self._names[at] for (at,) in self._database.execute(_RANKED, [" OR ".join(terms) or '""'])]
        return sorted(
            found, key=lambda name: not f"caps.{name}".endswith(f".{query}") and f"caps.{name}" != query
        )


def best(stubs: Sequence[str]) -> str:
    """The first few of what a search found. Where they are too long, only their outlines."""
    shown = stubs[:SHOWN]
    more = [f"{len(stubs) - len(shown)} more match less well."] if len(shown) < len(stubs) else []
    if len(shown) > 1 and sum(map(len, shown)) > ROOM:
        shown, more = [*map(outline, shown)], [*more, "help(caps.x.y) shows the whole of one."]
    return "\n".join([*shown, *more])


def outline(stub: str) -> str:
    signature, *rest = stub.split("\n", 2)
    if len(signature) > _SHORT_SIGNATURE:
        signature = _cut(re.sub(r"\) -> .*", ") -> ...", signature), _SHORT_SIGNATURE)
    return "\n".join([signature, *(_cut(each, _SHORT_SUMMARY) for each in rest[:1])])


def _cut(text: str, room: int) -> str:
    return text if len(text) <= room else f"{text[:room]}..."


def _columns(name: str, stub: str, area: str) -> tuple[str, str, str]:
    signature, summary, rest = [*stub.split("\n", 2), "", ""][:3]
    arguments = signature.partition("(")[2].partition(") -> ")[0]
    return " ".join([*words_in(_spaced(f"{name} {area}"))]), _spaced(summary), _spaced(f"{arguments} {rest}")


def _spaced(text: str) -> str:
    """Where a script has no spaces, each character counts as a word."""
    return text if text.isascii() else re.sub(_UNSPACED, r" \g<0> ", text.encode(errors="replace").decode())
