"""`caps.git`: status, diffs, history and commits, limited to the files that `fs.read` allows."""

import os
import re
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypedDict

from coderuntime import Capability, CapabilityError, ConfigError, Context, OutcomeUnknown
from coderuntime.capabilities import previews
from coderuntime.capabilities.fs.digests import digest
from coderuntime.capabilities.fs.disk import Disk
from coderuntime.capabilities.fs.paths import Root, ancestors, refuse_staged
from coderuntime.capabilities.git_plumbing import (
    Commit,
    as_text,
    changed_files,
    commits,
    empty_tree,
    head_of,
    joined,
    resolved,
    sections,
    span_of,
    subject,
    tree_with,
)
from coderuntime.capabilities.git_repository import Repository, opened
from coderuntime.capabilities.turns import holding, working

__all__ = ["Git"]

# Without rename detection each section is about one file, and so can be kept or left out whole.
_DIFF = ("--patch", "--no-renames", "--no-ext-diff", "--no-textconv", "--ignore-submodules=all", "--no-color")
_UNFINISHED = ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-merge", "rebase-apply")
_TRUE = ("true", "yes", "on", "1")
_MOST_COMMITS = _MOST_PATHS = 10_000
_FALLBACK_AUTHOR = {"user.name": "coderuntime", "user.email": "coderuntime@localhost"}

Paths = list[str] | str | None


class Change(TypedDict):
    path: str
    status: str


class Status(TypedDict):
    branch: str | None
    files: list[Change]
    left_out: int


class Committed(TypedDict):
    commit: str
    files: list[str]
    left_out: int


class Git(Capability):
    """`caps.git`: the repository whose top folder is `root`. `author` is "Name <email>" for commits."""

    def __init__(
        self, root: str | os.PathLike[str], *, author: str | None = None, hard_links: bool = False
    ) -> None:
        super().__init__("git", "The workspace's git repository. Files that you may not read are left out.")
        self._root = Root(root)
        self.root, self._disk = self._root.path, Disk(self._root)
        program, git_dir = shutil.which("git"), self._root.git_dir
        if program is None:
            raise ConfigError("The git capability needs the program git. Install it, or put it on PATH.")
        if git_dir is None or not (git_dir / "HEAD").is_file():
            raise ConfigError(f"{self.root} is not the top folder of a git repository. Run `git init` there.")
        named = re.fullmatch(r"([^<>\n]+?) *<([^<>\n]+)>", str(author))
        if author is not None and named is None:
            raise ConfigError(f"The git setting author must look like 'Name <email>', not {author!r}.")
        self._author = (named[1], named[2]) if named else None
        self._program, self._git_dir, self._hard_links = os.path.abspath(program), git_dir, hard_links is True
        self.on_join(self._join)
        for name, handler in (
            ("status", self._status),
            ("diff", self._diff),
            ("log", self._log),
            ("show", self._show),
        ):
            self.action(name=name, effect="read", errors=(ValueError,), names_only=name == "status")(handler)
        self.action(name="commit", effect="write", errors=(ValueError,), preview=self._preview)(self._commit)

    def _join(self, others: Sequence[Capability]) -> None:
        refuse_staged(self.name, self._root.path, others)

    def _status(self, ctx: Context) -> Status:
        """The branch, and the files that are untracked, added, modified, deleted or conflicted."""
        with self._open(ctx) as repository:
            branch = as_text(repository.run("branch", "--show-current")).strip()
            changed = changed_files(repository)
            files = [Change(path=name, status=changed[name]) for name in changed if self._readable(ctx, name)]
        return Status(branch=branch or None, files=files, left_out=len(changed) - len(files))

    def _diff(self, ctx: Context, ref: str = "HEAD", paths: Paths = None, staged: bool = False) -> str:
        """The diff of tracked files from `ref` to the working tree (the index if `staged`), or of "a..b"."""
        names = self._names(paths)
        with self._open(ctx) as repository, holding(ctx, self._root.layout, group="git"):
            unborn = ref == "HEAD" and head_of(repository) is None
            span = empty_tree(repository) if unborn else span_of(repository, ref)
            patch = repository.run("diff", *_DIFF, *["--cached"] * staged, span, "--", *names)
            return self._filtered(ctx, patch, working=".." not in span and not staged)

    def _log(self, ctx: Context, ref: str = "HEAD", paths: Paths = None, limit: int = 20) -> list[Commit]:
        """The latest commits of `ref` or "a..b", newest first; only those that touch `paths`, if given."""
        if not 0 < limit <= _MOST_COMMITS:
            raise ValueError(f"limit must be from 1 to {_MOST_COMMITS:,}.")
        names = self._names(paths)
        for name in names:
            self._root.require_reachable(name, ctx.protected)
            ctx.require("fs.read", name + "/" if (self._root.path / name).is_dir() else name)
        with self._open(ctx) as repository:
            if ref == "HEAD" and head_of(repository) is None:
                return []
            return commits(repository, span_of(repository, ref), limit, names)

    def _show(self, ctx: Context, ref: str = "HEAD", paths: Paths = None) -> str:
        """One commit's author, date, message and diff."""
        names = self._names(paths)
        with self._open(ctx) as repository:
            commit = commits(repository, resolved(repository, ref), 1, [])[0]
            parents = as_text(repository.run("rev-parse", commit["commit"] + "^@")).split()
            base = parents[0] if parents else empty_tree(repository)
            patch = repository.run("diff", *_DIFF, base, commit["commit"], "--", *names)
            shown = self._filtered(ctx, patch, working=False)
        message = commit["message"].replace("\n", "\n    ")
        heading = f"commit {commit['commit']}\nAuthor: {commit['author']}\nDate:   {commit['date']}\n"
        return f"{heading}\n    {message}\n\n{shown}"

    def _commit(self, ctx: Context, message: str, paths: Paths = None) -> Committed:
        """Commit every changed and untracked file as it is now, or only those under `paths`."""
        if not message.strip() or "\0" in message:
            raise ValueError("Give a commit message, without NUL characters.")
        with (
            self._open(ctx) as repository,
            holding(ctx, [os.fspath(self._git_dir / "index")]),
            holding(ctx, self._root.layout, group="git"),
        ):
            if any((self._git_dir / marker).exists() for marker in _UNFINISHED):
                raise CapabilityError("A merge, rebase or cherry-pick is under way. A person must finish it.")
            head = head_of(repository)
            chosen = self._chosen(ctx, repository, paths)
            kept = {n: chosen[n] for n in chosen if self._committable(ctx, n) and ctx.check("fs.read", n)}
            tree, names = tree_with(repository, head, kept)
            # After git has read the files, so that it can't have read anything newer.
            previews.confirm(ctx, "The repository", lambda: self._listing(ctx, repository, chosen))
            left_out = len(chosen) - len(kept)
            if not names:
                raise CapabilityError(f"There is nothing to commit. {_left_out(left_out)}".strip())
            identity = self._identity(repository)
            text = (message.strip() + "\n").encode(errors="replace")
            parent = ("-p", head) if head else ()
            commit = as_text(repository.run("commit-tree", tree, *parent, stdin=text, env=identity)).strip()
            real_index = {"GIT_INDEX_FILE": os.fspath(self._git_dir / "index")}
            reset = ("reset", "--quiet", commit, "--pathspec-from-file=-", "--pathspec-file-nul")
            repository.run(*reset, stdin=joined(names), env=real_index)
            try:
                repository.update_head(
                    commit, head or "", "commit: " + message.strip()[:200].split("\n")[0], identity
                )
            except CapabilityError as error:
                raise OutcomeUnknown(
                    f"{error} The files are staged; see log for whether HEAD moved."
                ) from None
        ctx.note(commit=commit, parent=head)
        return Committed(commit=commit, files=names, left_out=left_out)

    def _may_commit(self, ctx: Context, name: str) -> bool:
        return self._committable(ctx, name) and ctx.ruling("fs.read", name) == "allow"

    def _preview(self, ctx: Context, paths: Paths) -> str:
        with self._open(ctx) as repository:
            return previews.shown(ctx, self._listing(ctx, repository, self._chosen(ctx, repository, paths)))

    def _listing(self, ctx: Context, repository: Repository, chosen: dict[str, str]) -> str:
        names = [name for name in chosen if self._may_commit(ctx, name)]
        facts = [(repository.scratch / "HEAD").read_bytes(), *(self._content(ctx, name) for name in names)]
        listed = "".join(f"{chosen[name]}: {name!r}\n" for name in names)
        return listed + _left_out(len(chosen) - len(names)) + previews.change_notice(ctx, facts)

    def _content(self, ctx: Context, name: str) -> object:
        """What git would store for a file."""
        info = self._disk.info(name)
        if info is not None and info.kind == "link":
            return os.readlink(self._root.path / name)
        if info is None or info.kind != "file":
            return None
        with self._disk.open(name, any_links=True) as stream:
            return (info.mode or 0) & stat.S_IXUSR, digest(stream, ctx.cancelled)

    @contextmanager
    def _open(self, ctx: Context) -> Iterator[Repository]:
        with working(ctx), opened(self._program, self._root.path, self._git_dir, ctx) as repository:
            yield repository

    def _names(self, paths: Paths) -> list[str]:
        paths = [paths] if isinstance(paths, str) else paths or []
        if len(paths) > _MOST_PATHS:
            raise ValueError(f"paths can name at most {_MOST_PATHS:,} files. Name their folders instead.")
        return [self._root.resolve(path, follow=False) for path in paths]

    def _chosen(self, ctx: Context, repository: Repository, paths: Paths) -> dict[str, str]:
        chosen = changed_files(repository)
        if paths is not None:
            places = set(self._names(paths))
            chosen = {n: chosen[n] for n in chosen if not places.isdisjoint((".", n, *ancestors(n)))}
        if "conflicted" in chosen.values():
            raise CapabilityError("There are conflicted files. A person must resolve them first.")
        # Committing past a required filter would store a secret unencrypted, or a large file whole.
        fields = repository.run("check-attr", "-z", "--stdin", "filter", stdin=joined(chosen)).split(b"\0")
        for name, driver in zip(map(os.fsdecode, fields[::3]), map(as_text, fields[2::3]), strict=False):
            required = repository.settings.get(f"filter.{driver}.required", "").lower() in _TRUE
            if required and self._may_commit(ctx, name):
                raise CapabilityError(
                    f"{name} needs the git filter {driver}, which can't run here. Use paths=."
                )
        return chosen

    def _readable(self, ctx: Context, name: str) -> bool:
        return self._root.reachable(name, ctx.protected) and ctx.check("fs.read", name.removesuffix("/"))

    def _committable(self, ctx: Context, name: str) -> bool:
        """A final slash marks a repository inside this one."""
        return (
            not name.endswith("/")
            and self._root.reachable(name, ctx.protected, writing=True)
            and self._sole(name)
        )

    def _sole(self, name: str) -> bool:
        """False for a hard link, whose content may be that of a denied file."""
        try:
            info = self._disk.info(name)
        except OSError:
            return False
        return self._hard_links or info is None or not info.hard_linked

    def _filtered(self, ctx: Context, patch: bytes, *, working: bool) -> str:
        kept, dropped = [], set()
        for section in sections(patch):
            header = section.partition(b"\n")[0]
            name = subject(header)
            if name is not None and self._readable(ctx, name) and (not working or self._sole(name)):
                kept.append(section)
            else:
                dropped.add(header)
        return as_text(b"".join(kept)) + _left_out(len(dropped))

    def _identity(self, repository: Repository) -> dict[str, str]:
        configured = (repository.settings.get(key) or usual for key, usual in _FALLBACK_AUTHOR.items())
        name, email = self._author or configured
        return {
            f"GIT_{who}_{what}": value
            for who in ("AUTHOR", "COMMITTER")
            for what, value in (("NAME", name), ("EMAIL", email))
        }


def _left_out(count: int) -> str:
    files = "1 file" if count == 1 else f"{count} files"
    return f"({files} left out: protected, or not allowed by fs.read)\n" if count else ""
