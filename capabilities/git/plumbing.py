"""The git commands behind `caps.git`, and the reading of their output."""

import os
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import pairwise
from typing import NamedTuple, TypedDict

from coderuntime import CapabilityError
from coderuntime.capabilities.fs.paths import SCRATCH_PREFIX
from coderuntime.capabilities.git.repository import Repository

# Without rename detection each section is about one file, and so can be kept or left out whole.
DIFF = ("--patch", "--no-renames", "--no-ext-diff", "--no-textconv", "--ignore-submodules=all", "--no-color")
_UNFINISHED = ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-merge", "rebase-apply")
# No leading dash, and no colon: `HEAD:.env` would name a file's content.
_REVISION = re.compile(r"[\w@][\w./@{}~^+-]{0,255}")


class Commit(TypedDict):
    commit: str
    author: str
    date: str
    message: str


class Line(TypedDict):
    line: int
    commit: str | None
    author: str
    date: str
    text: str


class Entry(NamedTuple):
    """A file as one side of a comparison has it. `mode` is empty if it has none, `is_new` if the other."""

    mode: str
    id: str
    is_new: bool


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


def branch_of(repository: Repository) -> str | None:
    return as_text(repository.run("branch", "--show-current")).strip() or None


def require_settled(repository: Repository) -> None:
    # With reftable, the marker of a cherry-pick or a revert is a ref and not a file.
    refs = repository.run("cat-file", "--batch-check", stdin=b"CHERRY_PICK_HEAD\nREVERT_HEAD\n")
    if b" commit " in refs or any((repository.git_dir / marker).exists() for marker in _UNFINISHED):
        raise CapabilityError("A merge, rebase or cherry-pick is under way. A person must finish it.")


def require_resolved(conflicted: object) -> None:
    if conflicted:
        raise CapabilityError("There are conflicted files. A person must resolve them first.")


def required_filters(
    repository: Repository, names: Iterable[str], commit: str | None = None
) -> dict[str, str]:
    """The filter that each name can't do without, by the working tree's attributes or those of `commit`."""
    options, index = ["-z", "--stdin", "filter"], {}
    if commit:
        options, index = (
            ["--cached", *options],
            {"GIT_INDEX_FILE": os.fspath(repository.scratch / "attr-index")},
        )
        repository.run("read-tree", commit, env=index)
    fields = repository.run("check-attr", *options, stdin=joined(names), env=index).split(b"\0")
    drivers = zip(map(os.fsdecode, fields[::3]), map(as_text, fields[2::3]), strict=False)
    return {name: driver for name, driver in drivers if repository.is_set(f"filter.{driver}.required")}


def differences(repository: Repository, *sides: str) -> dict[str, Entry]:
    """The files that differ, as the second side has them."""
    options = ("--raw", "-z", "--no-abbrev", "--no-renames", "--ignore-submodules=dirty")
    fields = os.fsdecode(repository.run("diff", *options, *sides)).split("\0")
    found = {}
    for facts, name in zip(fields[::2], fields[1::2], strict=False):
        _, mode, _, id_, status = facts.split()
        found[name] = Entry("" if status == "D" else mode, id_, status == "A")
    return found


def blamed(repository: Repository, name: str, commit: str | None) -> list[Line]:
    """The lines of the file in `commit`, or else on disk."""
    output = repository.run("blame", "--porcelain", "--no-textconv", *filter(None, [commit]), "--", name)
    if b"\0" in output:
        raise ValueError(f"{name} is binary or UTF-16, so git finds no lines in it. Use log(paths=).")
    lines: list[Line] = []
    known: dict[str, dict[str, str]] = {}  # A commit is described only where it first appears.
    id_ = ""
    for row in as_text(output).split("\n")[:-1]:
        key, _, value = row.partition(" ")
        if row.startswith("\t"):
            facts, text = known[id_], row[1:].removesuffix("\r").removeprefix("" if lines else "\ufeff")
            author = f"{facts['author']} {facts['author-mail']}"
            date = facts.get("date") or facts.setdefault(
                "date", _date(facts["author-time"], facts["author-tz"])
            )
            found = id_ if id_.strip("0") else None
            lines.append(Line(line=len(lines) + 1, commit=found, author=author, date=date, text=text))
            id_ = ""
        elif id_:
            known[id_][key] = value
        else:
            known.setdefault(id_ := key, {})
    return lines


def _date(seconds: str, offset: str) -> str:
    try:
        zone = datetime.strptime(offset, "%z").tzinfo
    except ValueError:  # Old repositories have offsets such as +051800.
        zone = UTC
    return datetime.fromtimestamp(int(seconds), zone).isoformat()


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
