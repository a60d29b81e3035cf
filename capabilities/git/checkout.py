"""Putting a commit's files in the working tree. Every change is planned and checked before git makes any."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from coderuntime import CapabilityError, Context, OutcomeUnknown, PermissionDenied, Resource
from coderuntime.capabilities import previews
from coderuntime.capabilities.fs import diff
from coderuntime.capabilities.fs.changes import WITHHELD, entries
from coderuntime.capabilities.fs.disk import Disk, Info
from coderuntime.capabilities.fs.paths import ancestors, join, split
from coderuntime.capabilities.git.plumbing import (
    DIFF,
    Entry,
    as_text,
    changed_files,
    differences,
    empty_tree,
    head_of,
    joined,
    require_resolved,
    require_settled,
    required_filters,
    sections,
    subject,
)
from coderuntime.capabilities.git.repository import Repository

_LINK, _SUBMODULE = "120000", "160000"
_LOGGED_CHARS, _PREVIEWED_CHARS = 20_000, 200_000


class Plan(NamedTuple):
    """What each name is to get from `commit`. An entry without a mode removes the file."""

    commit: str
    changes: dict[str, Entry]

    def needs(self) -> list[Resource]:
        return [Resource(name, "fs.write" if new.mode else "fs.delete") for name, new in self.changes.items()]


def plan_switch(repository: Repository, commit: str) -> Plan:
    return Plan(commit, differences(repository, head_of(repository) or empty_tree(repository), commit))


def plan_restore(repository: Repository, commit: str, places: list[str]) -> Plan:
    staged = differences(repository, "-R", "--cached", commit, "--", *places)
    return Plan(commit, dict(sorted((staged | differences(repository, "-R", commit, "--", *places)).items())))


class Checkout:
    """One call's plan, carried out under the `fs` rules."""

    def __init__(
        self, repository: Repository, disk: Disk, ctx: Context, plan: Plan, *, discards: bool
    ) -> None:
        """`discards` is for a restore, which is meant to drop what is uncommitted. A switch must not."""
        self._repository, self._disk, self._root, self._ctx = repository, disk, disk.root, ctx
        self._plan, self._changes, self._discards = plan, plan.changes, discards

    def to_ask(self) -> list[Resource]:
        """The changes that need approval. As resources of the call, they get one approval together."""
        asked = (n for n in self._plan.needs() if self._ctx.ruling(str(n.operation), n.name) == "ask")
        return [need for need in asked if self._may_read(need.name, "ask")]

    def check(self) -> None:
        """Raise unless every change is permitted and loses nothing that it should not."""
        require_settled(self._repository)
        if not self._changes:
            return
        require_resolved(self._repository.run("ls-files", "--unmerged"))
        if self._repository.is_set("core.sparsecheckout"):
            raise CapabilityError("This is a sparse checkout, whose files a person must switch or restore.")
        asked = set(self._ctx.resources).intersection(self.to_ask())
        for need in self._plan.needs():
            with self._naming(need.name):
                if {"", ".", ".."} & set(need.name.split("/")):
                    raise PermissionDenied(f"{need.name} is not a path inside the root.")
                self._root.require_removable(need.name, self._ctx.protected)
                if need not in asked:
                    self._ctx.require(str(need.operation), need.name)
        uncommitted = {} if self._discards else changed_files(self._repository)
        filters = required_filters(self._repository, self._changes, self._plan.commit)
        for name, new in self._changes.items():
            with self._naming(name):
                if name in uncommitted:
                    raise _in_the_way(name, "has changes that are not committed. Commit or restore it first")
                if new.mode and name in filters:
                    raise CapabilityError(
                        f"{name} needs the git filter {filters[name]}, which can't run here."
                    )
                if new.mode:
                    self._require_room(name, new)
                if new.mode == _LINK:
                    self._require_inward(name, new)
        self._require_contents()

    def preview(self) -> str:
        shown = [name for name in self._changes if self._may_read(name, "ask")]
        verbs = {name: "write" if self._changes[name].mode else "delete" for name in shown}
        text = "".join(f"{verbs[name]}: {name!r}\n" for name in shown)
        if hidden := len(self._changes) - len(shown):
            text += f"(and {hidden} more, which fs.read does not allow)\n"
        patches = self._patches()
        for name in shown:
            text += patches.get(name, "") if len(text) < _PREVIEWED_CHARS else ""
        facts = self._plan, [self._digest(name) for name in self._changes]
        return text + previews.change_notice(self._ctx, facts)

    def switch(self, move_head: Callable[[], object]) -> list[str]:
        run, index = self._repository.run, self._repository.real_index
        merge = ("-m", "-u", head_of(self._repository) or empty_tree(self._repository), self._plan.commit)
        if self._changes:
            run("update-index", "-q", "--ignore-submodules", "--refresh", env=index)
            # Git's own check also finds a change to a file that is marked as unchanged.
            try:
                run("read-tree", "--dry-run", *merge, env=index)
            except CapabilityError:
                raise _in_the_way("A file", "has changes that status does not show, or git is busy") from None
        with self._recorded():
            if self._changes:
                run("read-tree", *merge, env=index)
            move_head()
        return self._shown()

    def restore(self) -> list[str]:
        run, index = self._repository.run, self._repository.real_index
        # Removals first, so that a file can take the name of a folder, and the other way round.
        ordered = sorted(self._changes.items(), key=lambda item: bool(item[1].mode))
        lines = (f"{new.mode or 0} {new.id}\t{name}" for name, new in ordered)
        before = self._before()
        run("update-index", "-z", "--index-info", stdin=joined(lines), env=index)
        with self._recorded(before):
            for name, new in ordered:
                if not new.mode and (info := self._info(name)) and info.kind != "dir":
                    self._remove(name)
            written = joined(name for name, new in ordered if new.mode)
            run("checkout-index", "--force", "--index", "-z", "--stdin", stdin=written, env=index)
        return self._shown()

    def _remove(self, name: str) -> None:
        """With the folders that this leaves empty, as git does."""
        self._disk.remove(name)
        with suppress(OSError):
            for folder in reversed(ancestors(name)):
                self._root.require_removable(folder, self._ctx.protected)
                self._disk.remove(folder)

    def _shown(self) -> list[str]:
        return [name for name in self._changes if self._ctx.check("fs.read", name)]

    def _may_read(self, name: str, also: str = "") -> bool:
        reachable = self._root.reachable(name, self._ctx.protected)
        return reachable and self._ctx.ruling("fs.read", name) in ("allow", also)

    @contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        """A refusal names a file only to those who may read it."""
        try:
            yield
        except (OSError, CapabilityError) as error:
            if self._may_read(name):
                raise
            why = "may not be changed" if isinstance(error, PermissionError) else "is in the way"
            kind = PermissionDenied if isinstance(error, PermissionError) else CapabilityError
            raise kind(f"Nothing was changed: a file that you may not read {why}.") from None

    def _info(self, name: str) -> Info | None:
        """Nothing is under a link or a file."""
        return None if self._blocker(name) else self._disk.info(name)

    def _blocker(self, name: str) -> str | None:
        return next((up for up in ancestors(name) if (i := self._disk.info(up)) and i.kind != "dir"), None)

    def _goes(self, name: str) -> bool:
        return name in self._changes and not self._changes[name].mode

    def _require_room(self, name: str, new: Entry) -> None:
        """Git would clear the way without a word, if what is in it is ignored."""
        if blocker := self._blocker(name):
            if not self._goes(blocker):
                raise _in_the_way(name, "needs a folder where there is a file. Move that first")
            return
        if (info := self._disk.info(name)) is None:
            return
        if self._root.resolve(name, follow=False) != name:
            raise _in_the_way(name, "is spelled otherwise on this disk")
        if info.kind == "dir":
            held = (each for each, kind in entries(self._disk, name, self._ctx) if kind != "dir")
            if new.mode != _SUBMODULE and not all(map(self._goes, held)):
                raise _in_the_way(name, "is a folder with files that would be lost. Move it first")
        elif new.is_new and not self._discards:
            raise _in_the_way(name, "is here but not committed, and would be replaced. Move it first")
        elif info.kind == "file":
            try:
                self._disk.require_writable(name)
            except PermissionError:
                raise _in_the_way(name, "is read-only") from None

    def _require_inward(self, name: str, link: Entry) -> None:
        target = os.fsdecode(self._repository.run("cat-file", "blob", link.id))
        try:
            leads_to = self._root.resolve(target if target.startswith("/") else join(split(name)[0], target))
            self._root.require_reachable(leads_to, self._ctx.protected, writing=True)
        except (PermissionDenied, ValueError):
            raise PermissionDenied(
                f"{name} would be a link out of the root, or to a protected path."
            ) from None

    def _require_contents(self) -> None:
        ids = "".join(f"{new.id}\n" for new in self._changes.values() if new.mode not in ("", _SUBMODULE))
        if b" missing" in self._repository.run("cat-file", "--batch-check", stdin=ids.encode()):
            raise CapabilityError(
                "Nothing was changed: this clone lacks some of the files, and can't fetch them."
            )

    def _digest(self, name: str) -> str | None:
        info = self._info(name)
        return self._disk.digest(name, any_links=True) if info and info.kind == "file" else None

    def _patches(self) -> dict[str, str]:
        """What a restore would drop, which is nowhere else. What a switch replaces is in the history."""
        patch = b""
        if self._discards and self._changes:
            with suppress(CapabilityError):  # It is too large.
                sides = ("-R", "--src-prefix=b/", "--dst-prefix=a/", self._plan.commit)
                places = {name.partition("/")[0] for name in self._changes}
                patch = self._repository.run("diff", *DIFF, *sides, "--", *places)
        found = {}
        for section in sections(patch):
            name = subject(section.partition(b"\n")[0])
            if name in self._changes and not ((info := self._info(name)) and info.hard_linked):
                fits = len(section) <= _LOGGED_CHARS
                found[name] = as_text(section) if fits else diff.notice(name, "too large to show")
        return found

    def _before(self) -> list[dict[str, Any]]:
        records: list[dict[str, Any]] = [{"path": n, "before": self._digest(n)} for n in self._changes]
        patches = self._patches() if self._ctx.keeps_values else {}
        for record in records if self._ctx.keeps_values else ():
            name, usual = record["path"], f"as in the commit {self._plan.commit[:12]}"
            readable = self._may_read(name)
            record["diff"] = (readable and patches.get(name)) or diff.notice(
                name, usual if readable else WITHHELD
            )
        return records

    @contextmanager
    def _recorded(self, before: list[dict[str, Any]] | None = None) -> Iterator[None]:
        records = self._before() if before is None else before
        try:
            yield
        except (CapabilityError, OSError):  # Git's own words may name a file that is denied.
            raise OutcomeUnknown("git stopped part of the way. See status for what has changed.") from None
        finally:
            files = [record | {"after": self._digest(record["path"])} for record in records]
            self._ctx.note(
                commit=self._plan.commit, files=[each for each in files if each["before"] or each["after"]]
            )


def _in_the_way(name: str, why: str) -> CapabilityError:
    return CapabilityError(f"Nothing was changed. {name} {why}.")
