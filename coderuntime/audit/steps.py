"""One step of a timeline.

Every text in a step is masked and visible already, so a renderer has only its own markup to escape.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from coderuntime.audit.display import as_text, literal, prose, shown

Tone = Literal["plain", "ok", "warn", "bad"]
Get = Callable[[str], Any]

# Code is what a reviewer came to read, so it is shown whole up to the default limit on its size.
_CODE_CHARS = 1 << 20
DIFF_CHARS = 200_000
TEXT_CHARS = 20_000


@dataclass(frozen=True, slots=True)
class Fact:
    """A labelled text under a step. A `minor` one is shown only on request."""

    label: str
    text: str
    style: Literal["text", "code", "diff"] = "text"
    minor: bool = False


@dataclass(slots=True)
class LogStep:
    """`record` is the step's line in the log, `line` its line in the run's code, `link` another session."""

    record: int
    ts: str
    event: str
    title: str
    subject: str = ""
    status: str = ""
    tone: Tone = "plain"
    note: str = ""
    run: int | None = None
    line: int | None = None
    took: str = ""
    link: str = ""
    facts: list[Fact] = field(default_factory=list)

    def add(self, label: str, tree: Any, limit: int = TEXT_CHARS, *, minor: bool = False) -> None:
        if tree not in (None, "", [], {}):
            self.facts.append(Fact(label, prose(tree, limit).rstrip("\n"), minor=minor))

    def add_code(self, code: Any) -> None:
        # Python ends a line at a bare carriage return too, and line numbers must agree with it.
        text = as_text(code)
        if text is None:
            self.add("code", code)
        else:
            self.facts.append(Fact("code", prose(re.sub(r"\r\n?", "\n", text), _CODE_CHARS).rstrip(), "code"))

    def add_files(self, files: list[dict[str, Any]]) -> None:
        for file in files:
            before, after = file.get("before"), file.get("after")
            change = "deleted" if after is None else "created" if before is None else "changed"
            digests = " → ".join(str(each or "none")[:12] for each in (before, after))
            change += " (staged)" * bool(file.get("staged"))
            text = f"{brief(file.get('path'))} {change}, {brief(digests)}"
            self.facts.append(Fact("file", text))
            if diff := file.get("diff"):
                self.facts.append(Fact("diff", prose(diff, DIFF_CHARS).rstrip("\n"), "diff"))


def brief(tree: Any) -> str:
    text = as_text(tree)
    return literal(tree, 300) if text is None else shown(text, 300)
