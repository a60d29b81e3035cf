"""Listing and making branches, and moving HEAD to one."""

import os
import re

from coderuntime import CapabilityError
from coderuntime.capabilities.git.plumbing import as_text, branch_of, head_of
from coderuntime.capabilities.git.repository import Repository

_HEADS = "refs/heads/"
# What git-check-ref-format refuses, and what would pass for an option, for HEAD or for another kind of ref.
_MALFORMED = re.compile(
    r"[\0-\x20\x7f~^:?*\[\\\ud800-\udfff]|\.\.|@\{|//|(^|/)\.|\.lock(/|$)|^[-/]|[/.]$|^refs/|^(@|HEAD)?$"
)


def checked(name: str) -> str:
    if len(name) > 200 or _MALFORMED.search(name):
        raise ValueError(f"{name[:80]!r} can't be the name of a branch. Give one such as 'fix/totals'.")
    return name


def tips(repository: Repository) -> dict[str, str]:
    """Each branch's commit."""
    listing = repository.run("for-each-ref", "--format=%(refname:lstrip=2) %(objectname)", _HEADS)
    return {
        name: commit
        for name, _, commit in (line.partition(" ") for line in as_text(listing).split("\n")[:-1])
    }


def tip(repository: Repository, name: str) -> str:
    if name not in (known := tips(repository)):
        some = ", ".join(list(known)[:20]) or "none"
        raise ValueError(f"There is no branch {name!r}. Pass create=True to make it. There are: {some}.")
    return known[name]


def require_new(repository: Repository, name: str) -> None:
    for other in tips(repository):
        if f"{name}/".startswith(f"{other}/") or other.startswith(f"{name}/"):
            raise ValueError(f"There is a branch {other!r} already. Switch to it, or choose another name.")


def require_free(repository: Repository, name: str) -> None:
    """A commit in one of two worktrees on a branch would look, in the other, like changes that undo it."""
    if name != branch_of(repository) and name in _checked_out(repository):
        raise CapabilityError(f"The branch {name!r} is checked out in another worktree. Make a new branch.")


def _checked_out(repository: Repository) -> list[str]:
    shape = "--format=%(if)%(worktreepath)%(then)%(refname:lstrip=2)%(end)"
    return os.fsdecode(repository.run_on_refs("for-each-ref", shape, _HEADS)).split("\n")


def create(repository: Repository, name: str, commit: str) -> None:
    repository.run_on_refs("update-ref", "-m", f"branch: Created from {commit}", _HEADS + name, commit, "")


def enter(repository: Repository, name: str) -> None:
    # Git reads these very words to find the branch that `git switch -` means.
    note = f"checkout: moving from {branch_of(repository) or head_of(repository)} to {name}"
    repository.run_on_refs("symbolic-ref", "-m", note, "HEAD", _HEADS + name)
