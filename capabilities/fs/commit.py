"""Put staged changes on the disk, all or nothing.

New content is first written under scratch names, and old content is only renamed aside, so that every step
can be undone. The plan is saved beforehand: after a crash, `recover` undoes or finishes what was begun.
"""

import json
import os
from contextlib import suppress
from typing import NamedTuple

from coderuntime import CapabilityError, OutcomeUnknown
from coderuntime.capabilities.fs.disk import Disk, create, rename_to_new, require_own
from coderuntime.capabilities.fs.journal import FOLDER, Journal, StagedEntry, loss
from coderuntime.capabilities.fs.paths import ancestors, join, scratch_name, split
from coderuntime.capabilities.fs.streams import read_blocks, verified

# The plan's file name says how far the commit got.
_PREPARING, _APPLYING, _SETTLED = _PHASES = ("commit.preparing", "commit.applying", "commit.settled")
_NAMED = 10


class Rename(NamedTuple):
    """Rename `name` aside to `scratch`, or `scratch` into place. `content` is what is being renamed."""

    aside: bool
    name: str
    scratch: str
    content: str


def on_disk(disk: Disk, name: str) -> str | None:
    """What is there, in the terms of a StagedEntry."""
    info = disk.info(name)
    if info is None or info.kind != "file":
        return info and (FOLDER if info.kind == "dir" else info.kind)
    return disk.digest(name, any_links=True)


def commit(disk: Disk, journal: Journal) -> None:
    if lost := journal.lost():
        raise CapabilityError(f"Nothing was committed. {loss(lost)}")
    changed = [name for name in journal.entries if _changed(disk, journal.entries, name)]
    kept = journal.attributes.keys() - journal.entries.keys()
    if changed := changed + [
        name for name in kept if not _is_as_staged(disk, name, journal.attributes[name])
    ]:
        raise _conflict(sorted(changed))
    steps = _plan(disk, journal.entries)
    journal.ready = False
    try:
        journal.storage.write(_PREPARING, [json.dumps(steps).encode()])
        stamps = {step: _prepare(disk, journal, step) for step in steps if not step.aside}
        _advance(disk, journal, steps, _PREPARING, _APPLYING)
        for step in steps:
            _apply(disk, step)
            if stamped := stamps.get(step):
                disk.keep_digest(step.name, stamped, step.content)
        _advance(disk, journal, steps, _APPLYING, _SETTLED)
    except BaseException as error:
        recover(disk, journal)
        if isinstance(error, OSError):
            raise CapabilityError(f"Nothing was committed: {error}") from None
        raise
    recover(disk, journal)


def recover(disk: Disk, journal: Journal) -> None:
    """Undo a commit that did not reach its last rename, and tidy up after any."""
    storage = journal.storage
    if (phase := next(filter(_PHASES.__contains__, storage.names()), None)) is None:
        return
    try:
        with storage.open(phase) as plan:
            steps = [Rename(*fields) for fields in json.load(plan)]
    except ValueError:
        if phase != _PREPARING:
            raise CapabilityError(f"The plan of an unfinished commit, {phase}, is damaged.") from None
        steps = []  # Torn while it was being saved, which is before anything else happens.
    if phase == _APPLYING:
        try:
            for step in reversed(steps):
                _undo(disk, step)
        except OSError as error:
            raise OutcomeUnknown(
                f"A commit failed and could not be undone: {error}. No content is lost. "
                "Remove the cause, and the next use of this session's files undoes it."
            ) from None
        phase = _PREPARING  # Without its scratch files, undoing again would misfire.
        storage.rename(_APPLYING, phase)
    failures = []
    if phase == _SETTLED:
        journal.refresh()
        failures = _set_attributes(disk, journal)
        journal.clear()
    for step in steps:
        with suppress(OSError):
            disk.remove(step.scratch)
    storage.remove(phase)
    if failures:
        raise OutcomeUnknown(f"The files were committed, but not every mode and time: {failures[0]}")


def _set_attributes(disk: Disk, journal: Journal) -> list[OSError]:
    """Safe to repeat. A folder comes after what it holds, to which its new mode may bar the way."""
    failures = []
    for name, entry in sorted(journal.attributes.items(), reverse=True):
        try:
            disk.set_attributes(name, entry.attributes)
        except OSError as error:
            failures.append(error)
    return failures


def _is_as_staged(disk: Disk, name: str, entry: StagedEntry) -> bool:
    """For a name that gets only a new mode or times. Those were reviewed for the content that it had."""
    try:
        require_own(name, disk.status(name))
        return disk.root.resolve(name, follow=False) == name and on_disk(disk, name) == entry.before
    except OSError:
        return False


def _conflict(names: list[str]) -> CapabilityError:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return CapabilityError(
        f"Nothing was committed: {', '.join(names[:_NAMED])}{more} changed on disk after being staged. "
        "Discard the staged changes and make them again."
    )


def _changed(disk: Disk, entries: dict[str, StagedEntry], name: str) -> bool:
    entry, folder = entries[name], split(name)[0]
    try:
        if disk.root.resolve(name, follow=False) != name:
            return True
        now = on_disk(disk, name)
        if now == FOLDER == entry.after:
            return False
        if now == FOLDER and any(join(name, leaf) not in entries for leaf in disk.children(name)):
            return True
        return now != entry.before or (folder not in entries and on_disk(disk, folder) != FOLDER)
    except OSError:
        return True


def _plan(disk: Disk, entries: dict[str, StagedEntry]) -> list[Rename]:
    """Folders go aside after what they hold, and come into place before it."""
    going: list[Rename] = []
    coming: list[Rename] = []
    for name, entry in sorted(entries.items()):
        if entry.after == FOLDER == on_disk(disk, name):
            continue
        # The nearest folder that stays put, which is also on the same file system.
        home = next((folder for folder in reversed(ancestors(name)) if folder not in entries), ".")
        if entry.before is not None:
            replaced = entry.before != FOLDER and entry.after is not None
            (coming if replaced else going).append(
                Rename(True, name, join(home, scratch_name()), entry.before)
            )
        if entry.after is not None:
            coming.append(Rename(False, name, join(home, scratch_name()), entry.after))
    return going[::-1] + coming


def _prepare(disk: Disk, journal: Journal, step: Rename) -> os.stat_result | None:
    entry, (home, leaf) = journal.entries[step.name], split(step.scratch)
    with disk.root.folder(home, about=step.name) as folder:
        if step.content == FOLDER:
            os.mkdir(leaf, 0o777 if entry.mode is None else entry.mode | 0o700, dir_fd=folder)
            return None
        damaged = CapabilityError(f"Nothing was committed: the staged copy of {step.name} is damaged.")
        with journal.open(step.name) as stream:
            blocks = verified(read_blocks(stream), step.content, damaged)
            # A private file is so from the start. Its owner must be able to read it until all is settled.
            mode = entry.mode if entry.new_mode is None else entry.new_mode | 0o600
            return create(folder, leaf, blocks, mode=mode, owner=disk.status(step.name))


def _advance(disk: Disk, journal: Journal, steps: list[Rename], old: str, new: str) -> None:
    """The plan must not get to the disk ahead of the work that its name vouches for."""
    for folder in {split(name)[0] for step in steps for name in (step.name, step.scratch)}:
        with suppress(OSError):
            descriptor = os.open(disk.root.path / folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
    journal.storage.rename(old, new)


def _apply(disk: Disk, step: Rename) -> None:
    if not step.aside:
        _put(disk, step.scratch, step.name)
        return
    disk.move(step.name, step.scratch)
    # Checked again now that no one else can reach it by name.
    if on_disk(disk, step.scratch) != step.content or (
        step.content == FOLDER and disk.children(step.scratch)
    ):
        raise _conflict([step.name])


def _put(disk: Disk, scratch: str, name: str) -> None:
    with disk.root.parent(scratch) as (old, old_leaf), disk.root.parent(name) as (new, leaf):
        rename_to_new(old, old_leaf, new, leaf)


def _undo(disk: Disk, step: Rename) -> None:
    """Safe to repeat, and leaves alone whatever someone else has written since."""
    scratch, there = disk.status(step.scratch), disk.status(step.name)
    if step.aside:
        if scratch is not None and there is None:
            _put(disk, step.scratch, step.name)
    elif there is not None and scratch is not None:
        if os.path.samestat(scratch, there):  # Stopped between the link and the unlink of a rename.
            disk.remove(step.name)
    elif on_disk(disk, step.name) == step.content and not (
        step.content == FOLDER and disk.children(step.name)
    ):
        disk.move(step.name, step.scratch)
