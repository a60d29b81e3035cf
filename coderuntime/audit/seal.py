"""A seal lists the head of every log. Kept elsewhere, it shows a cut tail, a rewrite or a missing log."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from coderuntime.audit.display import moment
from coderuntime.audit.filters import stamp
from coderuntime.audit.locating import exists, own_logs
from coderuntime.audit.removals import Head, Removal, removals
from coderuntime.audit.signing import PublicKeys, SigningKey, fault_of
from coderuntime.audit.verify import Verdict, verify_log
from coderuntime.core.errors import AuditError, ConfigError
from coderuntime.core.journal.reader import NOT_JSON, OnDamage
from coderuntime.core.journal.store import DIGEST, Store, StoredLog
from coderuntime.core.text import read_text

_TITLE = re.compile(r"# coderuntime seal [12], taken (\S+), entries: (\d{1,12})")
_SIGNATURE = "# signature "
_ENTRY = re.compile(r"([0-9a-f]{64})\s+(\d{1,18})\s+(\S.*)")
_FILE_NAME = re.compile(r"[\w .()+=@,-]+", re.ASCII)
_UNSIGNED = (
    ", says a record that anyone could have written. Check it with --key-file or --public-key, "
    "or pass --accept-pruned if you expected it"
)


@dataclass(frozen=True, slots=True)
class Seal:
    """`logs` maps each file name to its head, the prune log's among them. Format 2 has a `signature`."""

    taken: str
    logs: dict[str, Head]
    signature: str | None = None

    def signed(self, signer: SigningKey | None) -> "Seal":
        return replace(self, signature=signer.sign(self._text(2).encode())) if signer else self

    def to_text(self) -> str:
        return f"{self._text(2)}{_SIGNATURE}{self.signature}\n" if self.signature else self._text(1)

    def to_json(self) -> str:
        fields = {name: each for name, each in msgspec.to_builtins(self).items() if each is not None}
        return json.dumps({"v": 2 if self.signature else 1, **fields}, indent=2) + "\n"

    def _text(self, version: int) -> str:
        """What is signed is made again from the entries, so that how the file was saved does not count."""
        entries = sorted(self.logs.items()) if version == 2 else self.logs.items()
        title = f"# coderuntime seal {version}, taken {self.taken}, entries: {len(self.logs)}\n"
        return title + "".join(f"{head.digest} {head.records:>7} {name}\n" for name, head in entries)

    @classmethod
    def load(cls, path: Path, public: PublicKeys | None = None) -> "Seal":
        """Read either form. A seal that has lost entries is refused, since it would vouch for less."""
        text = read_text(path).strip()
        try:
            seal = msgspec.json.decode(text, type=cls) if text.startswith("{") else cls._parse(text)
            for name, head in seal.logs.items():
                if not _FILE_NAME.fullmatch(name) or not DIGEST.fullmatch(head.digest) or head.records < 0:
                    raise ValueError(f"bad entry for {name[:80]!r}")
        except NOT_JSON as error:
            raise ConfigError(
                f"{path} is not a seal: {error}. `coderuntime audit seal` prints one."
            ) from None
        if public and not public.accept(seal._text(2).encode(), seal.signature):
            raise AuditError(f"The seal {path} {fault_of(seal.signature)}, so it proves nothing.")
        return seal

    @classmethod
    def _parse(cls, text: str) -> "Seal":
        first, *rest = (line.strip() for line in text.split("\n"))
        if not (title := _TITLE.fullmatch(first)):
            raise ValueError("line 1 is not a seal's title")
        signature = rest.pop().removeprefix(_SIGNATURE) if rest and rest[-1].startswith(_SIGNATURE) else None
        logs = {}
        for number, line in enumerate(rest, 2):
            if entry := _ENTRY.fullmatch(line):
                logs[entry[3]] = Head(int(entry[2]), entry[1])
            elif line:
                raise ValueError(f"line {number} is not a digest, a count and a name")
        if len(logs) != int(title[2]):
            raise ValueError(f"its title counts {title[2]} entries, and it has {len(logs)}")
        return cls(title[1], logs, signature)


def take_seal(logs: Iterable[StoredLog], key: bytes | None, on_damage: OnDamage) -> Seal:
    """Seal the logs. One that does not verify goes to `on_damage`, and is sealed as far as it was read."""
    seal = Seal(stamp(datetime.now(UTC)), {})
    for log in logs:
        if not _FILE_NAME.fullmatch(log.name):
            on_damage(AuditError(f"{log} is not sealed: its name is not that of a session's log."))
            continue
        verdict = verify_entry(log, key)
        seal.logs[log.name] = verdict.head
        if not verdict.ok:
            on_damage(
                AuditError(
                    f"{verdict.session} does not verify, and is sealed only in part: {verdict.finding}."
                )
            )
    return seal


def verify_store(
    store: Store,
    logs: Iterable[StoredLog],
    key: bytes | None,
    seal: Seal | None,
    accept_pruned: bool,
    public: PublicKeys | None = None,
) -> Iterator[Verdict]:
    """Verify a store's logs and its prune log, then account for each sealed log that is gone.

    Whoever can delete a log can also append to the prune log. So a removal passes only if its record is
    signed with the keys given, or if the caller says with `accept_pruned` that removals were expected.
    """
    gone, prune_log, sound = dict(seal.logs if seal else {}), store.prune_log(), True
    for log in (*logs, *own_logs(store)):
        verdict = verify_entry(log, key, gone.get(log.name), accept_pruned, public)
        if verdict.ok or exists(log):  # A prune may be at work.
            sound &= verdict.ok or verdict.status == "unsigned" or log != prune_log
            gone.pop(log.name, None)
            yield verdict
    for name in (log.name for log in own_logs(store) if gone.pop(log.name, None)):
        yield Verdict(name, "missing", False, detail="the seal has it, and it is gone", sealed=True)
    if seal and gone:
        recorded = removals(store, key, {Path(name).stem for name in gone}, public) if sound else {}
        for name in sorted(gone):
            yield _account_for(name, seal, recorded.get(Path(name).stem), bool(key or public), accept_pruned)


def verify_entry(
    log: StoredLog,
    key: bytes | None,
    sealed: Head | None = None,
    accept: bool = False,
    public: PublicKeys | None = None,
) -> Verdict:
    """Verify a session's log or a store's own, whose MACs are checked only when a record is relied on."""
    is_session = log not in own_logs(log.store)
    verdict = verify_log(log, key if is_session else None, sealed, public)
    if not is_session:
        verdict.session = log.name
        if verdict.status == "unfinished":
            verdict.status, verdict.detail = "intact", ""
    elif verdict.status == "pruned" and sealed and not (key or public or accept):
        verdict.ok, verdict.detail = False, verdict.detail + _UNSIGNED
    return verdict


def _account_for(name: str, seal: Seal, removal: Removal | None, keyed: bool, accept: bool) -> Verdict:
    head = seal.logs[name]
    verdict = Verdict(Path(name).stem, "missing", False, head=head, sealed=True)
    if removal is None:
        verdict.detail = "the seal has it, it is gone, and no prune record names it"
    elif keyed and not removal.signed:
        verdict.detail = "the seal has it, it is gone, and its prune record is not signed with this key"
    elif removal.head != head and (removal.head.records <= head.records or removal.ts < seal.taken):
        verdict.detail = "it was pruned, but what was pruned is not what was sealed: it had been altered"
    else:
        verdict.status, verdict.ok, verdict.keyed = "pruned", removal.signed or accept, removal.signed
        verdict.detail = f"removed by {removal.user} at {moment(removal.ts)} UTC" + _UNSIGNED * (
            not verdict.ok
        )
    return verdict
