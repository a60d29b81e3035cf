"""A seal lists the head of every log. Kept elsewhere, it shows a cut tail, a rewrite or a missing log."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from coderuntime.audit.display import moment
from coderuntime.audit.filters import stamp
from coderuntime.audit.prune import PRUNE_LOG, Removal, removals
from coderuntime.audit.reader import DIGEST, NOT_JSON
from coderuntime.audit.verify import Head, Verdict, verify_log
from coderuntime.core.errors import ConfigError
from coderuntime.core.text import read_text

__all__ = ["Seal", "take_seal", "verify_folder"]

_TITLE = re.compile(r"# coderuntime seal 1, taken (\S+), entries: (\d{1,12})")
_ENTRY = re.compile(r"([0-9a-f]{64})\s+(\d{1,18})\s+(\S.*)")
_FILE_NAME = re.compile(r"[\w .()+=@,-]+", re.ASCII)


@dataclass(frozen=True, slots=True)
class Seal:
    """`logs` maps each file name to its head, the prune log's among them."""

    taken: str
    logs: dict[str, Head]

    def to_text(self) -> str:
        title = f"# coderuntime seal 1, taken {self.taken}, entries: {len(self.logs)}\n"
        return title + "".join(
            f"{head.digest} {head.records:>7} {name}\n" for name, head in self.logs.items()
        )

    def to_json(self) -> str:
        return json.dumps({"v": 1, **msgspec.to_builtins(self)}, indent=2) + "\n"

    @classmethod
    def load(cls, path: Path) -> "Seal":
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
        return seal

    @classmethod
    def _parse(cls, text: str) -> "Seal":
        first, *rest = (line.strip() for line in text.split("\n"))
        if not (title := _TITLE.fullmatch(first)):
            raise ValueError("line 1 is not a seal's title")
        logs = {}
        for number, line in enumerate(rest, 2):
            if entry := _ENTRY.fullmatch(line):
                logs[entry[3]] = Head(int(entry[2]), entry[1])
            elif line:
                raise ValueError(f"line {number} is not a digest, a count and a name")
        if len(logs) != int(title[2]):
            raise ValueError(f"its title counts {title[2]} entries, and it has {len(logs)}")
        return cls(title[1], logs)


def take_seal(logs: Iterable[Path], key: bytes | None, on_failure: Callable[[Verdict], None]) -> Seal:
    """Seal the logs. One that does not verify goes to `on_failure`, and is sealed as far as it was read."""
    seal = Seal(stamp(datetime.now(UTC)), {})
    for log in logs:
        if not _FILE_NAME.fullmatch(log.name):
            on_failure(
                Verdict(log.stem, "unreadable", False, detail="its name is not that of a session's log")
            )
            continue
        verdict = _verify_prune_log(log, None) if log.name == PRUNE_LOG else verify_log(log, key)
        if not verdict.ok:
            on_failure(verdict)
        seal.logs[log.name] = verdict.head
    return seal


def verify_folder(
    folder: Path, logs: list[Path], key: bytes | None, seal: Seal | None, *, accept_pruned: bool = False
) -> Iterator[Verdict]:
    """Verify a folder's logs and its prune log, then account for each sealed log that is gone.

    Whoever can delete a log can also append to the prune log. So a removal passes only if its record is
    signed with the key, or if the caller says with `accept_pruned` that removals were expected.
    """
    sealed = seal.logs if seal else {}
    for log in logs:
        yield verify_log(log, key, sealed.get(log.name))
    gone = sorted(sealed.keys() - {log.name for log in logs} - {PRUNE_LOG})
    recorded: dict[str, Removal] = {}
    if (folder / PRUNE_LOG).exists():
        verdict = _verify_prune_log(folder / PRUNE_LOG, sealed.get(PRUNE_LOG))
        yield verdict
        if verdict.ok and gone:
            recorded = removals(folder, key, {Path(name).stem for name in gone})
    elif PRUNE_LOG in sealed:
        yield Verdict(PRUNE_LOG, "missing", False, detail="the seal has it, and it is gone", sealed=True)
    for name in gone:
        assert seal is not None
        yield _account_for(name, seal, recorded.get(Path(name).stem), key is not None, accept_pruned)


def _verify_prune_log(path: Path, sealed: Head | None) -> Verdict:
    # Each record's MAC is checked when that record is relied on: a folder may have gained its key late.
    verdict = verify_log(path, None, sealed)
    verdict.session = PRUNE_LOG
    if verdict.status == "unfinished":
        verdict.status, verdict.detail = "intact", ""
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
        verdict.detail = f"removed by {removal.user} at {moment(removal.ts)} UTC"
        if not verdict.ok:
            verdict.detail += (
                ", says a record that anyone could have written. Check it with --key-file, "
                "or pass --accept-pruned if you expected it"
            )
    return verdict
