"""The git commands behind `caps.git`, and the reading of their output."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import TypedDict

from coderuntime.capabilities.fs.paths import SCRATCH_PREFIX
from coderuntime.capabilities.git_repository import Repository

# No leading dash, and no colon: `HEAD:.env` would name a file's content.
_REVISION = re.compile(r"[\w@][\w./@{}~^+-]{0,255}")


class Commit(TypedDict):
    commit: str
    author: str
    date: str
    message: str


def as_text(output: bytes) -> str:
    return output.decode(errors="backslashreplace")


def joined(names: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(name) + b"\0" for name in names)


def sections(patch: bytes) -> Iterator[bytes]:
    """A patch, file by file. A regular expression would hold the GIL for all of a large one."""
    starts = {0, len(patch)}
    for opening in (b"\ndiff --", b"\n* Unmerged path "):
        at = 0
        while at := patch.find(opening, at) + 1:
            starts.add(at)
    return (patch[start:end] for start, end in pairwise(sorted(starts)))


def subject(header: bytes) -> str | None:
    """The file that `diff --git a/NAME b/NAME` is about. Odd names are quoted as in C."""
    if not header.startswith(b"diff --git "):
        return None
    both = header.removeprefix(b"diff --git ")
    first = both[: len(both) // 2]
    if first.startswith(b'"'):
        first = first[1:-1].decode("unicode_escape").encode("latin-1")
    return os.fsdecode(first[2:])


def resolved(repository: Repository, ref: str) -> str:
    if not _REVISION.fullmatch(ref) or ".." in ref:
        raise ValueError(f"{ref[:80]!r} is not a revision. Give a branch, tag or commit, such as 'HEAD~1'.")
    found = as_text(repository.run("cat-file", "--batch-check", stdin=f"{ref}^{{commit}}\n".encode())).split()
    if len(found) != 3 or found[1] != "commit":
        raise ValueError(f"There is no commit {ref!r}. To name files, use paths=.")
    return found[0]


def span_of(repository: Repository, ref: str) -> str:
    """`ref`, or both ends of a range, as full commit ids, which can't be taken for options or files."""
    start, dots, end = ref.partition("..." if "..." in ref else "..")
    if not dots:
        return resolved(repository, ref)
    return resolved(repository, start or "HEAD") + dots + resolved(repository, end or "HEAD")


def head_of(repository: Repository) -> str | None:
    try:
        return resolved(repository, "HEAD")
    except ValueError:
        return None


def empty_tree(repository: Repository) -> str:
    return as_text(repository.run("hash-object", "-t", "tree", "--stdin")).strip()


def commits(repository: Repository, span: str, limit: int, names: list[str]) -> list[Commit]:
    shape = "--format=%H%x00%an <%ae>%x00%aI%x00%B"
    fields = as_text(repository.run("log", "-z", shape, f"--max-count={limit}", span, "--", *names)).split(
        "\0"
    )
    rows = (fields[at : at + 4] for at in range(0, len(fields) - 3, 4))
    return [Commit(commit=id_, author=by, date=date, message=text.strip()) for id_, by, date, text in rows]


def changed_files(repository: Repository) -> dict[str, str]:
    options = ("--porcelain", "-z", "--no-renames", "--untracked-files=all", "--ignore-submodules=all")
    changed = {}
    for line in os.fsdecode(repository.run("status", *options)).split("\0")[:-1]:
        if line[3:].rpartition("/")[2].startswith(SCRATCH_PREFIX):  # A write that is under way.
            continue
        code = "U" if line[:2] in ("AA", "DD") else line[:2]
        words = {"U": "conflicted", "?": "untracked", "D": "deleted", "A": "added"}
        changed[line[3:]] = next((word for letter, word in words.items() if letter in code), "modified")
    return dict(sorted(changed.items()))


def tree_with(repository: Repository, head: str | None, changes: dict[str, str]) -> tuple[str, list[str]]:
    """HEAD's tree with only these changes made, whatever else is staged; and the files that differ."""
    index = {"GIT_INDEX_FILE": os.fspath(repository.scratch / "commit-index")}
    base = head or empty_tree(repository)
    repository.run("read-tree", base, env=index)
    # Deletions first, so that a file can take the name of a folder, and the other way round.
    for option, deleted in (("--force-remove", True), ("--add", False)):
        if names := joined(name for name in changes if (changes[name] == "deleted") == deleted):
            repository.run("update-index", option, "-z", "--stdin", stdin=names, env=index)
    tree = as_text(repository.run("write-tree", env=index)).strip()
    differing = repository.run("diff-tree", "-r", "-z", "--name-only", "--no-renames", base, tree)
    return tree, os.fsdecode(differing).split("\0")[:-1]
