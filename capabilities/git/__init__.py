"""`caps.git`: status, history, commits and branches. It shows and changes only what the `fs` rules allow."""

import os
import re
import shutil
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypedDict

from coderuntime import (
    Capability,
    CapabilityError,
    ConfigError,
    Context,
    OutcomeUnknown,
    PermissionDenied,
    Resource,
)
from coderuntime.capabilities import previews
from coderuntime.capabilities.fs.digests import digest
from coderuntime.capabilities.fs.disk import Disk
from coderuntime.capabilities.fs.paths import Root, ancestors, refuse_staged
from coderuntime.capabilities.git import branches
from coderuntime.capabilities.git.checkout import Checkout, Plan, plan_restore, plan_switch
from coderuntime.capabilities.git.plumbing import (
    DIFF,
    Commit,
    Line,
    as_text,
    blamed,
    branch_of,
    changed_files,
    commits,
    empty_tree,
    head_of,
    joined,
    require_resolved,
    require_settled,
    required_filters,
    resolved,
    sections,
    span_of,
    subject,
    tree_with,
)
from coderuntime.capabilities.git.repository import Repository, opened
from coderuntime.capabilities.turns import holding, working

__all__ = ["Git"]

_MOST_COMMITS = _MOST_PATHS = 10_000

Paths = list[str] | str | None
Prepare = Callable[[Repository], Checkout]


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
        super().__init__("git", "The repository, without files that you may not read.")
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
            ("blame", self._blame),
            ("branches", self._branches),
        ):
            brief = "Skips untracked files." if name == "diff" else ""
            self.action(
                handler,
                name=name,
                effect="read",
                errors=(ValueError,),
                names_only=name == "status",
                brief=brief,
            )
        writes = partial(self.action, effect="write", errors=(ValueError,))
        writes(name="commit", preview=self._preview, brief="Includes untracked files.")(self._commit)
        writes(name="branch", resource=_to_branch, brief="")(self._branch)
        checkouts = partial(writes, operations=("fs.write", "fs.delete"), brief="")
        checkouts(name="switch", resource=self._to_switch, preview=self._preview_switch)(self._switch)
        checkouts(name="restore", resource=self._to_restore, preview=self._preview_restore)(self._restore)

    def _join(self, others: Sequence[Capability]) -> None:
        refuse_staged(self.name, self._root.path, others)

    def _status(self, ctx: Context) -> Status:
        """The branch, and the files that are untracked, added, modified, deleted or conflicted."""
        with self._open(ctx) as repository:
            branch = branch_of(repository)
            changed = changed_files(repository)
            files = [Change(path=name, status=changed[name]) for name in changed if self._readable(ctx, name)]
        return Status(branch=branch, files=files, left_out=len(changed) - len(files))

    def _diff(self, ctx: Context, ref: str = "HEAD", paths: Paths = None, staged: bool = False) -> str:
        """The diff of tracked files from `ref` to the working tree (the index if `staged`), or of "a..b"."""
        names = self._names(paths)
        with self._open(ctx) as repository, holding(ctx, self._root.layout, group="git"):
            unborn = ref == "HEAD" and head_of(repository) is None
            span = empty_tree(repository) if unborn else span_of(repository, ref)
            patch = repository.run("diff", *DIFF, *["--cached"] * staged, span, "--", *names)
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
            patch = repository.run("diff", *DIFF, base, commit["commit"], "--", *names)
            shown = self._filtered(ctx, patch, working=False)
        message = commit["message"].replace("\n", "\n    ")
        heading = f"commit {commit['commit']}\nAuthor: {commit['author']}\nDate:   {commit['date']}\n"
        return f"{heading}\n    {message}\n\n{shown}"

    def _blame(self, ctx: Context, path: str, ref: str | None = None) -> list[Line]:
        """Each line of a file, as it is now or at `ref`, with the commit that last changed it, if any."""
        with self._open(ctx) as repository, holding(ctx, self._root.layout, group="git"):
            name = self._root.resolve(path, follow=ref is None)
            self._root.require_reachable(name, ctx.protected)
            ctx.require("fs.read", name)
            lines = blamed(repository, name, None if ref is None else resolved(repository, ref))
            if ref is None and not self._sole(name):
                raise PermissionDenied(
                    f"{name} is a hard link, whose content may be denied. Pass ref='HEAD'."
                )
            return lines

    def _branches(self, ctx: Context) -> list[str]:
        """The names of the branches."""
        return self._branch(ctx)

    def _branch(self, ctx: Context, name: str | None = None, start: str = "HEAD") -> list[str]:
        """The names of the branches. With `name`, first create that one at `start`, without switching."""
        with self._open(ctx) as repository:
            if name is not None:
                branches.require_new(repository, name)
                branches.create(repository, name, commit := resolved(repository, start))
                ctx.note(commit=commit)
            return list(branches.tips(repository))

    def _switch(self, ctx: Context, branch: str, create: bool = False) -> list[str]:
        """Switch to a branch, or with `create` to a new one. Gives the paths that it changed."""
        prepare = partial(self._prepare_switch, ctx, branch, create)
        with self._checking_out(ctx, prepare) as (repository, checkout):
            if create and (head := head_of(repository)):
                branches.create(repository, branch, head)
            return checkout.switch(lambda: branches.enter(repository, branch))

    def _restore(self, ctx: Context, paths: list[str] | str, ref: str = "HEAD") -> list[str]:
        """Put files back as they are at `ref`, which discards their edits. Gives the paths it changed."""
        with self._checking_out(ctx, partial(self._prepare_restore, ctx, paths, ref)) as (_, checkout):
            return checkout.restore()

    def _prepare_switch(self, ctx: Context, branch: str, create: bool, repository: Repository) -> Checkout:
        if create:
            branches.require_new(repository, branch)
            plan = Plan(head_of(repository) or "", {})
        else:
            plan = plan_switch(repository, branches.tip(repository, branch))
            branches.require_free(repository, branch)
        return Checkout(repository, self._disk, ctx, plan, discards=False)

    def _prepare_restore(self, ctx: Context, paths: Paths, ref: str, repository: Repository) -> Checkout:
        if not (places := self._names(paths)):
            raise ValueError("Name the files or folders to restore. '.' is all of them.")
        for place in places:  # Whether a file has changed tells of its content.
            self._root.require_reachable(place, ctx.protected)
            if not (self._root.path / place).is_dir() and ctx.ruling("fs.read", place) == "deny":
                ctx.require("fs.read", place)
        commit = resolved(repository, ref)
        known = os.fsdecode(repository.run("ls-files", "-z", f"--with-tree={commit}", "--", *places)).split(
            "\0"
        )
        if unknown := set(places) - {each for name in known for each in (".", name, *ancestors(name))}:
            raise ValueError(
                f"{min(unknown)} is not tracked, nor in {ref}. To remove it, use caps.fs.delete."
            )
        return Checkout(repository, self._disk, ctx, plan_restore(repository, commit, places), discards=True)

    def _to_switch(self, ctx: Context, branch: str, create: bool) -> list[Resource]:
        prepare = partial(self._prepare_switch, ctx, branch, create)
        return self._with_asked(ctx, "git.switch", _to_branch(branch), prepare)

    def _to_restore(self, ctx: Context, paths: Paths, ref: str) -> list[Resource]:
        places = [Resource(name, kind="path") for name in self._names(paths)]
        return self._with_asked(ctx, "git.restore", places, partial(self._prepare_restore, ctx, paths, ref))

    def _with_asked(self, ctx: Context, action: str, own: list[Resource], prepare: Prepare) -> list[Resource]:
        """With the files that need approval. This comes before the decision, so a denied call runs no git."""
        if own and all(ctx.ruling(action, each.name) in ("allow", "ask") for each in own):
            # The handler meets any error again, by when the policy has agreed that the caller may hear of it.
            with suppress(ValueError, CapabilityError, OSError), self._open(ctx) as repository:
                return own + prepare(repository).to_ask()
        return own

    def _preview_switch(self, ctx: Context, branch: str, create: bool) -> str:
        return self._preview_checkout(ctx, partial(self._prepare_switch, ctx, branch, create))

    def _preview_restore(self, ctx: Context, paths: Paths, ref: str) -> str:
        return self._preview_checkout(ctx, partial(self._prepare_restore, ctx, paths, ref))

    def _preview_checkout(self, ctx: Context, prepare: Prepare) -> str:
        with self._open(ctx) as repository, holding(ctx, self._root.layout, group="git"):
            (checkout := prepare(repository)).check()
            return previews.shown(ctx, checkout.preview())

    @contextmanager
    def _checking_out(self, ctx: Context, prepare: Prepare) -> Iterator[tuple[Repository, Checkout]]:
        """A checkout that has passed its checks, while no other call changes the root."""
        claims = [*self._root.claims(["."]), os.fspath(self._git_dir / "index")]
        with self._open(ctx, claims) as repository, holding(ctx, self._root.layout):
            (checkout := prepare(repository)).check()
            previews.confirm(ctx, "The repository", checkout.preview)
            yield repository, checkout

    def _commit(self, ctx: Context, message: str, paths: Paths = None) -> Committed:
        """Commit every changed and untracked file as it is now, or only those under `paths`."""
        if not message.strip() or "\0" in message:
            raise ValueError("Give a commit message, without NUL characters.")
        with (
            self._open(ctx, [os.fspath(self._git_dir / "index")]) as repository,
            holding(ctx, self._root.layout, group="git"),
        ):
            head = head_of(repository)
            chosen = self._chosen(ctx, repository, paths)
            kept = {n: chosen[n] for n in chosen if self._committable(ctx, n) and ctx.check("fs.read", n)}
            tree, names = tree_with(repository, head, kept)
            # After git has read the files, so that it can't have read anything newer.
            previews.confirm(ctx, "The repository", lambda: self._listing(ctx, repository, chosen))
            left_out = len(chosen) - len(kept)
            if not names:
                raise CapabilityError(f"There is nothing to commit. {_left_out(left_out)}".strip())
            text = (message.strip() + "\n").encode(errors="replace")
            parent = ("-p", head) if head else ()
            commit = as_text(repository.run("commit-tree", tree, *parent, stdin=text)).strip()
            reset = ("reset", "--quiet", commit, "--pathspec-from-file=-", "--pathspec-file-nul")
            repository.run(*reset, stdin=joined(names), env=repository.real_index)
            try:
                note = "commit: " + message.strip()[:200].split("\n")[0]
                repository.run_on_refs("update-ref", "-m", note, "HEAD", commit, head or "")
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
        branch = branch_of(repository)
        head = f"ref: refs/heads/{branch}\n" if branch else f"{head_of(repository)}\n"
        facts = [head.encode(), *(self._content(ctx, name) for name in names)]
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
    def _open(self, ctx: Context, claims: Sequence[str] = ()) -> Iterator[Repository]:
        """The claims come first, since the repository is a copy of HEAD and the index as they are then."""
        with (
            working(ctx),
            holding(ctx, claims),
            opened(self._program, self._root.path, self._git_dir, self._author, ctx) as repository,
        ):
            yield repository

    def _names(self, paths: Paths) -> list[str]:
        paths = [paths] if isinstance(paths, str) else paths or []
        if len(paths) > _MOST_PATHS:
            raise ValueError(f"paths can name at most {_MOST_PATHS:,} files. Name their folders instead.")
        return [self._root.resolve(path, follow=False) for path in paths]

    def _chosen(self, ctx: Context, repository: Repository, paths: Paths) -> dict[str, str]:
        require_settled(repository)
        chosen = changed_files(repository)
        if paths is not None:
            places = set(self._names(paths))
            chosen = {n: chosen[n] for n in chosen if not places.isdisjoint((".", n, *ancestors(n)))}
        require_resolved("conflicted" in chosen.values())
        # Committing past a required filter would store a secret unencrypted, or a large file whole.
        for name, driver in required_filters(repository, chosen).items():
            if self._may_commit(ctx, name):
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


def _to_branch(name: str | None) -> list[Resource]:
    return [] if name is None else [Resource(branches.checked(name), kind="name")]


def _left_out(count: int) -> str:
    files = "1 file" if count == 1 else f"{count} files"
    return f"({files} left out: protected, or not allowed by fs.read)\n" if count else ""
