"""The session's files as native code finds them: what `open`, `stat` and the rest mean for a routed path.

What it reads is remembered for the run, since one query may look at a file dozens of times. What it writes is
deferred, and it sees its own changes meanwhile.
"""

import errno
import os
import posixpath
import sys
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from typing import Any, TypeVar

from coderuntime.core.limits import MIB
from coderuntime.worker import attempts, databases
from coderuntime.worker.attempts import Attempt
from coderuntime.worker.contents import Content, Lent, copy_of
from coderuntime.worker.drafts import Draft
from coderuntime.worker.in_place import InPlace, is_sign
from coderuntime.worker.routing import router
from coderuntime.worker.stores import Facts, PrivateFiles, Store, Workspace, os_error

T = TypeVar("T")
Place = tuple[Store, str]
_ORDINARY = (
    errno.ENOENT,
    errno.EEXIST,
    errno.EISDIR,
    errno.ENOTDIR,
    errno.ENOTEMPTY,
    errno.EINVAL,
    errno.EXDEV,
)
_KEPT_BYTES = 32 * MIB
_TOLD = 5


class NativeFiles:
    def __init__(self) -> None:
        self._known: dict[tuple[str, str], Any] = {}
        self._kept_bytes = 0
        self._refusals: list[tuple[Attempt, Exception]] = []
        self._last_look: tuple[str, Attempt] | None = None
        self._opened: dict[str, InPlace] = {}
        self.used = False
        self.on_use: Callable[[], None] = lambda: None

    def route(self, path: str, reading: bool) -> Place | None:
        """As `router.route`, but the files beside a database that is being changed are private."""
        if (place := router.route(path, reading)) and isinstance(place[0], Workspace):
            owner, ending = databases.split(place[1])
            draft = router.deferred.drafts.get(owner)
            # DuckDB opens its log by name for as long as it has the database, whatever has become of that.
            if databases.DUCK_LOG in ending and owner in self._opened:
                draft = self._opened[owner]
            if isinstance(draft, InPlace) and draft.may_be_database:
                return draft.beside, f"/{ending}"
        return place

    def stat(self, store: Store, path: str) -> Content | Facts:
        if isinstance(store, PrivateFiles):
            return facts if (facts := store.stat(path)).is_folder else store.read(path)
        if draft := router.deferred.drafts.get(path):
            return draft.content
        if path in router.deferred.deleted:
            raise os_error(errno.ENOENT, path)
        router.open_files.sync(store, path)
        if attempts.on_main_thread():
            self._last_look = path, attempts.current()
        try:
            return self._ask(store, Workspace.stat, path)
        except FileNotFoundError:
            if not any(each.startswith(f"{path}/") for each in router.deferred.drafts):
                raise
            return Facts(True)

    def open_to_read(self, store: Store, path: str) -> int:
        router.open_files.sync(store, path)
        for again in (False, True):
            if again:  # Another program has changed it since this run first read it.
                self._forget(path)
            try:
                return self._read(store, path).open_to_read()
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
        assert isinstance(store, Workspace)
        content = self._known["read", path] = store.for_native().read_copy(path)
        return content.open_to_read()

    def open_to_write(self, store: Store, path: str, flags: int) -> int:
        create, empty = bool(flags & os.O_CREAT), bool(flags & os.O_TRUNC)
        exclusive, reads = create and bool(flags & os.O_EXCL), flags & os.O_ACCMODE != os.O_WRONLY
        router.open_files.sync(store, path)
        if isinstance(store, PrivateFiles):
            content = store.open(path, create=create, exclusive=exclusive, empty=empty)
        elif self._is_beside_wal_database(store, path):  # SQLite wants these even if it only reads.
            found = None if path.endswith(databases.INDEX) else self._original(store, path)
            content = copy_of(self._read(store, path)) if found else Content()
        else:
            content = self._draft(store, path, flags, exclusive).content
        return content.open_to_write(append=bool(flags & os.O_APPEND), may_map=reads)

    def closing(self, content: Content, raising: bool) -> None:
        """With `raising`, the code that closes it has an exception on its way."""
        self._opened = {path: each for path, each in self._opened.items() if each.content.writers}
        for draft in reversed(list(router.deferred.drafts.values())):
            if draft.content is content:
                if draft.replaces:
                    draft.attempts.append(attempt := attempts.current())
                    attempt.failed |= raising and not attempt.in_package
                return
        router.temporary.count(content)

    def entries(self, store: Store, path: str) -> dict[str, bool]:
        """A folder's names, and which are folders."""
        if isinstance(store, PrivateFiles):
            names, folders = store.names(path), store.folders(path)
            return {name: name in folders for name in names}
        router.open_files.sync(store, path)
        found, inside = {}, "" if path == "." else f"{path}/"
        with suppress(FileNotFoundError):  # Only deferred files are in it so far.
            for name in self._ask(store, Workspace.names, path):
                if inside + name not in router.deferred.deleted:
                    found[name] = name in self._ask(store, Workspace.folders, path)
        for other in router.deferred.drafts:
            if other.startswith(inside):
                name, deeper, _ = other.removeprefix(inside).partition("/")
                found[name] = bool(deeper)
        return dict(sorted(found.items()))

    def mkdir(self, store: Store, path: str) -> None:
        if self._peek(store, path):
            raise os_error(errno.EEXIST, path)
        store.for_native().mkdir(path)
        # Asking again would make the number of calls depend on the order in which threads came.
        self._forget(path)
        while isinstance(store, Workspace) and path:
            self._known["stat", path], path = Facts(True), posixpath.dirname(path)

    def rmdir(self, store: Store, path: str) -> None:
        if not self.is_folder(store, path):
            raise os_error(errno.ENOTDIR, path)
        if self.entries(store, path):
            raise os_error(errno.ENOTEMPTY, path)
        self._settle(store)
        store.for_native().delete(path)

    def unlink(self, store: Store, path: str) -> None:
        if self.is_folder(store, path):
            raise os_error(errno.EISDIR, path)
        if isinstance(store, PrivateFiles):
            store.delete(path)
        elif not (self._is_beside_wal_database(store, path) or self._take_unwritten(path)):
            router.deferred.drafts.pop(path, None)
            router.deferred.deleted[path] = store.for_native(), attempts.current()
        router.open_files.moved(store, path, None)

    def rename(self, store: Store, path: str, other: Store, target: str, *, exclusive: bool) -> None:
        if store is not other:
            raise os_error(errno.EXDEV, path)
        if exclusive and self._peek(store, target):
            raise os_error(errno.EEXIST, target)
        if not isinstance(store, PrivateFiles) and (written := self._take_unwritten(path)):
            draft = Draft(written.store, target, None)
            draft.content, draft.attempts = written.content, [*written.attempts, attempts.current()]
            draft.replaces = written.replaces or not written.content.writers
            return router.deferred.add(draft)
        self._settle(store)
        store.for_native().move(path, target)
        router.moved(store, path, (store, target))

    def is_folder(self, store: Store, path: str) -> bool:
        return isinstance(found := self.stat(store, path), Facts) and found.is_folder

    def errno_for(self, error: Exception) -> int:
        """All that native code can be told. The rest is kept for the snippet."""
        number = getattr(error, "errno", None) or (errno.EACCES if isinstance(error, PermissionError) else 0)
        if number not in (*_ORDINARY, errno.ECANCELED, errno.EROFS) and all(
            str(error) != str(each) for _, each in self._refusals[-_TOLD:]
        ):
            self._refusals.append((attempts.current(), error.with_traceback(None)))
            self.used = True
        return errno.ENOMEM if isinstance(error, MemoryError) else number or errno.EIO

    def forget_all(self) -> None:
        self._known, self._kept_bytes = {}, 0

    def finish(self, error: BaseException | None) -> None:
        """End a run. If a package's `error` stands for a refusal, raise the refusal."""
        refusals, self._refusals, self.used = self._refusals, [], False
        for attempt, refusal in refusals:
            if error is not None and attempt.raised(error):
                refusal.add_note(f"The package reported that as {type(error).__name__}: {error}")
                raise refusal.with_traceback(error.__traceback__) from None
        for _, refusal in refusals[:_TOLD]:
            print(f"A package was refused a file. {type(refusal).__name__}: {refusal}", file=sys.stderr)

    def begin(self) -> None:
        if self._known or self._refusals or self._kept_bytes:
            self._refusals = []
            self.forget_all()

    def _draft(self, store: Workspace, path: str, flags: int, exclusive: bool) -> Draft:
        own, draft = store.for_native(), router.deferred.drafts.get(path)
        looked, reads = self._last_look, flags & os.O_ACCMODE != os.O_WRONLY
        store.require(path)
        if router.is_outside(store, path):
            own.write(path, Content(), exclusive=True)  # Certain to be refused, so let that happen here.
        if isinstance(draft, InPlace) and (
            why := draft.why_outdated(draft.original and self._original(store, path))
        ):
            router.deferred.spoil(draft, why)
            draft = None
        if exclusive and self._peek(store, path):
            raise os_error(errno.EEXIST, path)
        if not flags & os.O_CREAT and self._peek(store, path) is None:
            raise os_error(errno.ENOENT, path)
        if draft is not None and not flags & os.O_TRUNC:
            return draft
        if flags & os.O_TRUNC or (exclusive and not reads):
            draft = Draft(own, path, None)
            draft.replaces, draft.exclusive = True, exclusive and path not in router.deferred.deleted
        elif path in router.deferred.deleted and not reads:
            draft = Draft(own, path, None)
        elif flags & os.O_APPEND and not reads and not self._peek(store, path):
            draft = Draft(own, path, Content(), appends=True)
        else:
            draft = self._opened[path] = self._in_place(store, path, reads)
        draft.attempts = [attempts.current()]
        if looked and looked[0] == path and not attempts.on_main_thread():
            draft.attempts.append(looked[1])  # A thread may get here only after its call has failed.
        # A package looks before it writes, and needs no leave to read for that.
        self._refusals = [each for each in self._refusals if each[0].site != draft.attempts[0].site]
        router.deferred.read_only.pop(path, None)
        router.deferred.add(draft)
        return draft

    def _in_place(self, store: Workspace, path: str, reads: bool) -> InPlace:
        original = self._original(store, path)
        # A mistyped folder must not give an empty database.
        if original is None and reads and self._peek(store, posixpath.dirname(path) or ".") is None:
            raise os_error(errno.ENOENT, path)
        old = None if original is None or path in router.deferred.deleted else self._read(store, path)
        for ending in databases.endings(old) if old else ():
            if is_sign(self._original(store, path + ending)):  # SQLite then opens it for reading.
                router.deferred.read_only[path] = databases.in_use(path, ending)
                raise databases.in_use(path, ending)
        old = copy_of(old) if isinstance(old, Content) else old
        return InPlace(store.for_native(), path, old, original, router.temporary)

    def _original(self, store: Workspace, path: str) -> Facts | None:
        try:
            return self._ask(store, Workspace.stat, path)
        except FileNotFoundError:
            return None

    def _is_beside_wal_database(self, store: Workspace, path: str) -> bool:
        owner, ending = databases.split(path)
        try:
            return ending in (databases.LOG, databases.INDEX) and ending in databases.endings(
                self._read(store, owner)
            )
        except OSError:
            return False

    def _take_unwritten(self, path: str) -> Draft | None:
        """A draft that the workspace has nothing of, or that the call which began it is now clearing away."""
        if (draft := router.deferred.drafts.get(path)) is None:
            return None
        is_new = isinstance(draft, InPlace) and draft.original is None
        if is_new or (draft.replaces and draft.attempts[0].site == attempts.current().site):
            return router.deferred.drafts.pop(path)
        return None

    def _read(self, store: Store, path: str) -> Content | Lent:
        if isinstance(store, PrivateFiles):
            return store.read(path)
        if draft := router.deferred.drafts.get(path):
            return draft.content
        if path in router.deferred.deleted:
            raise os_error(errno.ENOENT, path)
        if (isinstance(facts := self._known.get(("stat", path)), Facts) and facts.is_folder) or path == ".":
            raise os_error(errno.EISDIR, path)
        return self._ask(store, Workspace.read, path)

    def _peek(self, store: Store, path: str) -> bool | None:
        """True if something is at `path`, None if nothing is, and False if the policy won't say."""
        try:
            return bool(self.stat(store, path))
        except FileNotFoundError:
            return None
        except PermissionError:
            return False

    def _ask(self, store: Workspace, question: Callable[[Workspace, str], T], path: str) -> T:
        self.on_use()
        self.used, key = True, (question.__name__, path)
        if (answer := self._known.get(key)) is None:
            try:
                answer = question(store.for_native(), path)
            except OSError as error:
                # A database asks whether it has a journal, which a rule for the database alone won't say.
                # But in WAL mode, to go on without the log would be to give old answers.
                hidden = isinstance(error, PermissionError) and key[0] == "stat" and databases.split(path)[0]
                absent = hidden and not self._is_beside_wal_database(store, path)
                answer = os_error(errno.ENOENT, path) if absent else copy(error)
            self._kept_bytes += answer.size if isinstance(answer, Content) else 0
            if self._kept_bytes > _KEPT_BYTES:
                self._known = {k: v for k, v in self._known.items() if not isinstance(v, Content)}
                self._kept_bytes = 0
            self._known[key] = answer
        if isinstance(answer, OSError):
            raise copy(answer)  # A traceback on the one that is kept would keep the callers' variables alive.
        return answer

    def _settle(self, store: Store) -> None:
        if isinstance(store, Workspace):
            try:
                router.deferred.settle(in_native_call=True)
            finally:
                self.forget_all()

    def _forget(self, path: str) -> None:
        while True:
            for kind in ("stat", "read", "names", "folders"):
                self._known.pop((kind, path), None)
            if path == (path := posixpath.dirname(path) or "."):
                return


native = NativeFiles()
