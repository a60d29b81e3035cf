"""The host's three requests: save a checkpoint, load one, and check a replay against one.

A checkpoint is a header, then each variable and setting, then the sets' tables and the source lines. They are
separate pickles with one memo, so that shared references survive and a failure names its variable.
"""

import io
import linecache
import math
import pickle
import sys
import time
from collections.abc import Collection
from types import FunctionType, ModuleType
from typing import Any, BinaryIO, NamedTuple

from coderuntime.core.wire import frames
from coderuntime.core.wire.values import dump_json
from coderuntime.worker.channel import Stopped
from coderuntime.worker.checkpoints import sets, settings
from coderuntime.worker.checkpoints.fingerprints import Fingerprint, fingerprint
from coderuntime.worker.checkpoints.known import Known
from coderuntime.worker.checkpoints.pickler import Pickler, Unpickler
from coderuntime.worker.doubts import Doubts
from coderuntime.worker.refusals import is_own
from coderuntime.worker.scratch import scratch
from coderuntime.worker.tape import Tape
from coderuntime.worker.views import Importer

Key = tuple[str, str]
"""Where something is kept, and its name."""

_FORMAT = 1
_VARIABLE, _BUILTIN, _SETTING = "__main__", "builtins", ""
_FIRST = (ModuleType, FunctionType, type, int, float, str, type(None))
_DATA = ("builtins", "numpy", "pandas")
_UNREADABLE = memoryview(b"")  # No fingerprint can see into it.
_MOST_NAMED, _NAME_CHARS = 1000, 100


class _Header(NamedTuple):
    tape: Any
    modules: list[str]
    order: list[str]
    """Of the variables."""
    saved: list[Key]
    digest: bytes | None
    """Of all that is saved, if anything is not."""
    unsaved: dict[Key, bytes | None]
    """Each with its digest. That is empty if no replay is to be trusted, and None if none can be had."""


class _TooLarge(BaseException):
    """Not an `Exception`, which a snippet's `__reduce__` might catch."""


class _Output:
    """In memory while it is small, and then in a scratch file."""

    def __init__(self, most: int, until: float, *, keeps: bool = True) -> None:
        """Only a large one has to be written by the time `until`."""
        self.size, self._most, self._until, self._keeps = 0, most, until, keeps
        self._file: BinaryIO = io.BytesIO()

    def write(self, data: Any) -> None:
        data = data.raw() if type(data) is pickle.PickleBuffer else data
        self.size += len(data)
        if self.size > self._most or (self.size > frames.LARGE_FILE and time.monotonic() > self._until):
            raise _TooLarge
        if self._keeps:
            if self.size >= frames.LARGE_FILE and scratch.inline and isinstance(self._file, io.BytesIO):
                start, self._file = self._file.getvalue(), _scratch_file("r+")
                self._file.truncate(0)
                self._file.write(start)
            self._file.write(data)

    def rehearsal(self, size: int) -> "_Output":
        """One that only counts, from that size on."""
        output = _Output(self._most, self._until, keeps=False)
        output.size = size
        return output

    def close(self) -> bytes:
        """Gives what is not in the scratch file."""
        with self._file as file:
            return file.getvalue() if isinstance(file, io.BytesIO) else b""


class Keeper:
    """Made in the fork server, when all else is ready."""

    def __init__(self, importer: Importer, tape: Tape, doubts: Doubts, ours: dict[str, Any]) -> None:
        self._importer, self._tape, self._doubts = importer, tape, doubts
        main = importer.views[_VARIABLE]
        self._known = Known(importer, {**ours, "main": main, "variables": vars(main)})
        self._settings = settings.all_settings(importer)
        self._original = {_VARIABLE: dict(vars(main)), _BUILTIN: importer.originals[_BUILTIN]}
        self._at: tuple[Key, int] | None = None
        """What is being saved, and its `id`."""
        self._stuck: set[tuple[Key, int]] = set()

    def do(self, job: frames.Job, data: bytes) -> bytes:
        """Gives a `Report`, and on the next line the checkpoint, if there is one and it is small."""
        with self._tape.set_aside() as position:
            if job.kind == "save":
                with settings.counters_kept():
                    report, data = self._save(job, position)
            else:
                with io.BytesIO(data) if data else _scratch_file("r") as file:
                    report, data = self._restore(job, file, position), b""
        report.lost = [
            name[:_NAME_CHARS].encode(errors="replace").decode() for name in report.lost[:_MOST_NAMED]
        ]
        return dump_json(report) + b"\n" + data

    def _save(self, job: frames.Job, position: list[Any]) -> tuple[frames.Report, bytes]:
        if job.again and self._at:
            self._stuck.add(self._at)
        found, unsaved = self._gather()
        until = math.inf if job.insists else time.monotonic() + job.seconds
        while True:
            output, saved = _Output(job.most, until), {key: found[key] for key in found if key not in unsaved}
            try:
                failed = self._write(
                    output, self._header(position, found, saved, unsaved), saved, job.insists
                )
            except _TooLarge:
                return frames.Report(), b""
            finally:
                data = output.close()
            if not failed:
                self._doubts.settle()
                return frames.Report(output.size, _names(unsaved)), data
            unsaved += failed

    def _gather(self) -> tuple[dict[Key, Any], list[Key]]:
        """What there is to save, and what is known beforehand to fail."""
        found: dict[Key, Any] = {}
        for scope, original in self._original.items():
            new, _ = settings.changes(self._table(scope), original) or ({}, [])
            found |= {(scope, name): value for name, value in new.items()}
        unsaved = [key for key, value in found.items() if (key, id(value)) in self._stuck]
        for name, setting in self._settings.items():
            try:
                if setting.module in sys.modules and (value := setting.read()) is not None:
                    found[_SETTING, name] = value
            except Exception:
                found[_SETTING, name] = _UNREADABLE
                unsaved.append((_SETTING, name))
        return dict(sorted(found.items(), key=lambda item: _rank(*item))), unsaved

    def _header(self, tape: Any, found: dict[Key, Any], saved: dict[Key, Any], unsaved: list[Key]) -> _Header:
        digests: dict[Key, bytes | None] = {}
        for key in unsaved:
            self._at = key, id(found[key])
            seen = None if self._at in self._stuck else self._fingerprint([found[key]])
            is_doubted = not (seen and seen.is_complete) and self._doubts.ever_touched(key[1])
            digests[key] = b"" if is_doubted else seen.digest if seen else None
        digest = self._fingerprint(saved.values()).digest if unsaved else b""
        return _Header(
            tape, [*self._importer.originals], [*self._table(_VARIABLE)], [*saved], digest, digests
        )

    def _write(self, output: _Output, header: _Header, values: dict[Key, Any], insists: bool) -> list[Key]:
        """Gives those that can't be saved. If there are any, the output is of no use."""
        pickle.dump((_FORMAT, *header), output)
        pickler, failed = Pickler(output, self._known), list[Key]()
        for key, value in values.items():
            self._at, size = (key, id(value)), output.size
            try:
                pickler.dump(value)
            except (Stopped, KeyboardInterrupt):
                raise
            except BaseException as error:
                if isinstance(error, _TooLarge) and not insists:
                    raise
                failed.append(key)
                output = output.rehearsal(size)
                pickler = Pickler(output, self._known)
        self._at = None
        if not failed:
            layouts = [(each, sets.layout_of(each)) for each in [*pickler.sets.values()]]
            pickler.dump((layouts, _sources(pickler.files)))
        return failed

    def _restore(self, job: frames.Job, file: BinaryIO, position: list[Any]) -> frames.Report:
        version, *fields = pickle.load(file)
        if version != _FORMAT:
            raise pickle.UnpicklingError("another version of coderuntime made it")
        header = _Header(*fields)
        position[:] = header.tape
        kept = self._replayed_alike(header) if job.kind == "mend" else set()
        if kept is None:
            lost = []
        else:
            lost = [key for key in header.unsaved if key not in kept] + self._load(header, file, kept, job)
        variables = self._table(_VARIABLE)
        remade = [name for scope, name in header.unsaved if scope == _VARIABLE and name in variables]
        unchecked = (
            name
            for name in self._doubts.review.names.intersection(remade)
            if not self._fingerprint([variables[name]]).is_complete
        )
        self._doubts.settle(loaded=True, unchecked=unchecked)
        return frames.Report(0, _names(lost))

    def _replayed_alike(self, header: _Header) -> set[Key] | None:
        """The unsaved values that can stay beside the saved ones. None if the replay got everything right."""
        with settings.counters_kept():
            found, _ = self._gather()
        unseen = {key for key, digest in header.unsaved.items() if digest is None}
        seen = {key: self._fingerprint([found[key]]) for key in header.unsaved.keys() & found.keys() - unseen}
        alike = {key for key in seen if seen[key].digest == header.unsaved[key]}
        saved = self._fingerprint([found.get(key) for key in header.saved])
        if (
            saved.digest
            and saved.digest == header.digest
            and found.keys() == {*header.saved, *header.unsaved}
            and alike | unseen == header.unsaved.keys()
        ):
            return None
        return {key for key in alike if seen[key].parts.keys().isdisjoint(saved.parts)}

    def _load(self, header: _Header, file: BinaryIO, kept: Collection[Key], job: frames.Job) -> list[Key]:
        """If it `insists`, it keeps what came before a failure, and gives the rest."""
        for scope, original in self._original.items():
            table = self._table(scope)
            for name in [name for name in table if name not in original and (scope, name) not in kept]:
                del table[name]
        for name in header.modules:
            self._importer.load(name)
        unpickler, waiting = Unpickler(file, self._known), header.saved[::-1]
        try:
            while waiting:
                value, (scope, name) = unpickler.load(), waiting[-1]
                if scope == _SETTING:
                    __import__(self._settings[name].module)
                    self._settings[name].write(value)
                else:
                    self._table(scope)[name] = value
                waiting.pop()
            layouts, sources = unpickler.load()
            for members, layout in layouts:
                sets.lay_out(members, layout)
            linecache.cache.update(sources)
        except BaseException:
            if not job.insists:
                raise
        variables = self._table(_VARIABLE)
        for name in filter(variables.__contains__, header.order):
            variables[name] = variables.pop(name)
        return waiting[::-1]

    def _table(self, scope: str) -> dict[str, Any]:
        module: ModuleType = self._importer.views[scope]
        return vars(module)

    def _fingerprint(self, values: Any) -> Fingerprint:
        return fingerprint(values, self._known)


def _rank(key: Key, value: Any) -> int:
    """Code that runs while a value is loaded may need the first. The last may run such code, and fail."""
    if key[0] == _SETTING:
        return 1
    if issubclass(kind := type(value), _FIRST):
        return 0
    return 2 if kind.__module__ in _DATA else 3 + is_own(sys.modules.get(kind.__module__))


def _names(keys: list[Key]) -> list[str]:
    return sorted(str(name) for _, name in keys)


def _sources(files: set[str]) -> dict[str, Any]:
    """The lines of snippets, which unlike a file's have no time of change."""
    entries = ((file, linecache.cache.get(file, ())) for file in sorted(files))
    return {file: entry for file, entry in entries if len(entry) == 4 and entry[1] is None}


def _scratch_file(mode: str) -> BinaryIO:
    raw = io.FileIO(scratch.open(frames.CHECKPOINT, mode), mode)
    return io.BufferedReader(raw) if mode == "r" else io.BufferedWriter(raw)
