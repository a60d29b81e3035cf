"""`audit verify`, `audit seal` and `audit keygen`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from coderuntime.audit.display import count, dump, shown
from coderuntime.audit.locating import exists, own_logs
from coderuntime.audit.seal import Seal, take_seal, verify_entry, verify_store
from coderuntime.audit.signing import PublicKeys, SigningKey, make_pair
from coderuntime.audit.verify import Verdict
from coderuntime.cli.audit.options import Output, SignKey, Target, writing
from coderuntime.cli.audit.printing import Column, Damage, print_table, print_wrapped, tell
from coderuntime.cli.logs import log_named, logs_of
from coderuntime.cli.options import AsJson
from coderuntime.config import Settings
from coderuntime.core.errors import AuditError, ConfigError
from coderuntime.core.journal.chain import read_key
from coderuntime.stores.url import DatabaseUrl, is_url

_VERDICT_COLUMNS = (
    Column("SESSION"),
    Column("RECORDS", right=True),
    Column("STATUS", toned=True),
    Column("DETAIL", least=50, folds=True),
)
_MOST_LISTED_INTACT = 20


def verify(
    settings: Settings,
    log: Target = None,
    seal: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Compare with what `audit seal` printed earlier.")
    ] = None,
    public_key: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Require the seal and each removal to be signed by one of these."),
    ] = None,
    accept_pruned: Annotated[
        bool, typer.Option("--accept-pruned", help="Pass sealed logs whose prune record is unsigned.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Was anything altered or removed? Names the first bad line of each log.

    A bare chain shows edits. A rewritten chain takes --key-file, and a cut tail or a deleted log --seal.
    """
    key, public = read_key(settings.audit_key_file), PublicKeys.read(public_key)
    if public and accept_pruned:
        raise ConfigError("--public-key requires each removal to be signed. Drop it, or --accept-pruned.")
    sealed = Seal.load(seal, public) if seal else None
    verdicts = _verdicts(log, settings, key, sealed, accept_pruned, public)
    if not verdicts:
        raise AuditError(f"There is no log in {logs_of(log, settings).store}, so nothing was verified.")
    failed = sum(not verdict.ok for verdict in verdicts)
    limits = list(_limits(verdicts, key is not None, sealed is not None))
    if sealed and sealed.signature and not public:
        limits.append("The seal's signature was not checked. Give --public-key.")
    if as_json:
        print(dump({"ok": not failed, "logs": list(map(asdict, verdicts)), "limits": limits}))
    else:
        brief = len(verdicts) > _MOST_LISTED_INTACT
        listed = [each for each in verdicts if not (brief and each.status == "intact")]
        print_table(_VERDICT_COLUMNS, map(_verdict_row, sorted(listed, key=lambda each: not each.ok)))
        tally = ", ".join(
            f"{n:,} {status}" for status, n in Counter(v.status for v in verdicts).most_common()
        )
        outcome = f"FAILED: {failed:,} of {count(len(verdicts), 'log')}" if failed else "OK"
        print(end="\n" * bool(listed))
        for line in (f"{outcome} ({tally}).", *limits):
            print_wrapped(line)
    if failed:
        raise typer.Exit(1)


def seal(
    settings: Settings,
    log: Target = None,
    output: Output = None,
    sign_key: SignKey = None,
    as_json: AsJson = False,
) -> None:
    """Print the head of every log. Keep it where the logs' host can't write, for `verify --seal`."""
    (store, logs, whole), damage = logs_of(log, settings), Damage()
    if whole:
        logs = [*logs, *filter(exists, own_logs(store))]

    signer = SigningKey.read(sign_key)
    taken = take_seal(logs, read_key(settings.audit_key_file), damage).signed(signer)
    with writing(output, logs) as out:
        out.write(taken.to_json() if as_json else taken.to_text())
    damage.exit()


def keygen(name: Annotated[Path, typer.Argument(metavar="NAME", help="The private key's file.")]) -> None:
    """Make an Ed25519 pair: NAME for --sign-key, and NAME.pub for whoever verifies."""
    public = make_pair(name)
    tell(f"Wrote {name} and {public}. Keep the first away from the hosts that run sessions.")


def _verdicts(
    target: str | None,
    settings: Settings,
    key: bytes | None,
    sealed: Seal | None,
    accept_pruned: bool,
    public: PublicKeys | None,
) -> list[Verdict]:
    try:
        store, logs, whole = logs_of(target, settings)
    except ConfigError:
        # What is gone is the very thing that a seal is for.
        given = Path(DatabaseUrl.parse(target).entry if is_url(target) else target or "")
        entries = (
            {n: head for n, head in sealed.logs.items() if given.name in (n, Path(n).stem)} if sealed else {}
        )
        if sealed is None or not entries:
            raise
        store = settings.store() if given.name == target else log_named(target or "", settings).store
        return list(verify_store(store, [], key, Seal(sealed.taken, entries), accept_pruned, public))
    if whole:
        return list(verify_store(store, logs, key, sealed, accept_pruned, public))
    name = logs[0].name
    if sealed and name not in sealed.logs:
        raise ConfigError(f"The seal has no entry for {name}. Is it newer than the seal, or renamed?")
    return [verify_entry(logs[0], key, sealed.logs[name] if sealed else None, accept_pruned, public)]


def _limits(verdicts: list[Verdict], keyed: bool, sealed: bool) -> Iterable[str]:
    """What this verification could not have seen."""
    if not keyed and not sealed:
        yield (
            "A bare chain shows edits, but not a changed last line, a wholesale rewrite, a cut tail or a "
            "deleted log. A key (--key-file) shows the first two, and a seal kept elsewhere (--seal) all."
        )
    elif not sealed:
        yield "A key does not show a cut tail or a deleted log. A seal kept elsewhere does (--seal)."
    else:
        newer = sum(not each.sealed for each in verdicts if "." not in each.session)  # Sessions only.
        since = "A seal covers what had been written when it was taken"
        yield since + (f", and has no entry for {count(newer, 'log')} here." if newer else ".")
    if not keyed and (unchecked := sum(verdict.keyed for verdict in verdicts)):
        yield f"The MACs in {count(unchecked, 'log')} were not checked. Give --key-file."
    if erased := sum(verdict.unexplained > 0 for verdict in verdicts):
        yield f"Encrypted values are erased or missing in {count(erased, 'log')}. The chain does not say why."


def _verdict_row(verdict: Verdict) -> list[str]:
    return [
        shown(verdict.session),
        f"{verdict.head.records:,}" * verdict.ok,
        verdict.status,
        shown(verdict.finding),
    ]
