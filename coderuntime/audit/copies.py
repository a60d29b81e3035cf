"""Find each copy of some text in what a store keeps for one session."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from coderuntime.audit.needles import Needles
from coderuntime.core.journal import common
from coderuntime.core.journal.cipher import Cipher, WrongSecret
from coderuntime.core.journal.reader import Record, read
from coderuntime.core.journal.storage import SessionStorage
from coderuntime.core.journal.store import StoredLog

# What the host makes up for a record. A number could turn up in any of these by chance.
_BOOKKEEPING = frozenset({
    "v", "seq", "ts", "prev", "mac", "event", "request", "signatures", "secret", "seed", "tape", "limits",
    "duration_ms", "wall_ms", "cpu_ms", "erased", "signature", "signed_at", "head",
})  # fmt: skip
_STAGED_NAMES = "/staged.jsonl"


@dataclass(slots=True)
class Copies:
    """Each dict says whether the item itself holds the text. One that doesn't goes with one that does."""

    encrypted: bool = False
    values: dict[str, bool] = field(default_factory=dict)
    checkpoints: dict[str, bool] = field(default_factory=dict)
    files: dict[str | Path, bool] = field(default_factory=dict)
    """By its name in the store, or by its path if a capability put it in `state_dir` itself."""
    in_chain: dict[str, int] = field(default_factory=dict)
    """The fields that have it in clear, each with its first such line."""

    @property
    def apart(self) -> bool:
        """Whether any copy is outside the chain."""
        return any(any(each.values()) for each in (self.values, self.checkpoints, self.files))


def find_copies(log: StoredLog, needles: Needles) -> Copies:
    """Raises AuditError or OSError if any part can't be searched."""
    copies, cipher, stored = Copies(), None, set(log.values())
    named: list[list[str]] = []
    for record in read(log):
        if record.event == "session.start":
            copies.encrypted = (cipher := record.cipher()) is not None
        for name, value in record.fields.items():
            if record.is_encrypted(name):
                named.append([str(value[key]) for key in ("$sha256", "whole") if key in value])
            elif type(value) is dict and value.get("$type") == "blob":
                if (data := record.blob(name)) is not None:
                    copies.checkpoints[value["value"]] = needles.in_bytes(data)
            elif name not in copies.in_chain and _in_clear(record, name, needles):
                copies.in_chain[name] = record.line
    if cipher is not None and (secret := log.store.secret):
        ciphers = cipher, secret.cipher(common.PURPOSE)
        sound = {digest for forms in named for digest in forms}
        # A crash can leave values that no record names, so it is the store's list that counts.
        for digest in sorted(stored - copies.checkpoints.keys()):
            if needles.in_json(_decrypted(log, digest, ciphers, digest in sound)):
                copies.values[digest] = True
        for forms in named:  # A redacted value and its original are one value.
            if any(map(copies.values.get, forms)):
                copies.values |= {
                    each: False for each in forms if each in stored and each not in copies.values
                }
    copies.files = dict(_files(log, cipher, needles))
    return copies


def _in_clear(record: Record, name: str, needles: Needles) -> bool:
    if name in _BOOKKEEPING or record.is_digest(name):
        return False
    return needles.in_tree(record.json(name))


def _decrypted(log: StoredLog, digest: str, ciphers: tuple[Cipher, Cipher], is_named: bool) -> bytes:
    """`ciphers` are the session's own, and that of the values that logs share."""
    try:
        with log.open_value(digest) as file:
            data = file.read()
        with suppress(WrongSecret):
            return ciphers[0].decrypt(data)
        return ciphers[1].decrypt(data)
    except FileNotFoundError:  # A live session has dropped it.
        return b""
    except WrongSecret:
        if is_named:
            raise
        return b""  # A long field in clear, or a checkpoint whose nonce was never logged.


def _files(log: StoredLog, cipher: Cipher | None, needles: Needles) -> Iterator[tuple[str | Path, bool]]:
    names = sorted(log.state_files().names())
    holding = {name for name in names if _file_holds(log, name, cipher, needles)}
    # Where the name of a staged file is the text, nothing else says which content is that file's.
    folders = tuple(name.partition("/")[0] + "/" for name in holding if name.endswith(_STAGED_NAMES))
    yield from ((name, name in holding) for name in names if name in holding or name.startswith(folders))
    for path in filter(Path.is_file, log.state_folder.rglob("*")):
        if (name := path.relative_to(log.state_folder).as_posix()) not in names:
            with path.open("rb") as file:
                if needles.in_text(name) or needles.in_file(file):
                    yield path, True


def _file_holds(log: StoredLog, name: str, cipher: Cipher | None, needles: Needles) -> bool:
    capability, _, leaf = name.partition("/")
    if not capability.isidentifier():  # The policy's own key, which is random.
        return False
    if not leaf.endswith(".blob") and needles.in_text(leaf):
        return True
    with suppress(ValueError), SessionStorage(capability, log.state_files, cipher).open(leaf) as file:
        if file.read(1):
            file.seek(0)
            return needles.in_file(file)
    with log.state_files().open(name) as file:  # It was written past `ctx.storage`, so it is in clear.
        return needles.in_file(file)
