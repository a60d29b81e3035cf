"""Run a whole session again from its log alone."""

import threading
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from coderuntime.core.errors import ReplayError
from coderuntime.core.gate.run import Run
from coderuntime.core.isolation.pool import Pool
from coderuntime.core.isolation.sandbox import Sandbox, layers_for
from coderuntime.core.journal.chain import Chain
from coderuntime.core.journal.history import History, LoggedRun
from coderuntime.core.journal.reader import Record, read
from coderuntime.core.journal.storage import SessionStorage, open_place
from coderuntime.core.journal.store import StoredLog
from coderuntime.core.limits import Limits
from coderuntime.core.session.checkpoints import NoCalls
from coderuntime.core.session.driver import Driver
from coderuntime.core.session.playback import check_held
from coderuntime.core.session.replay import check_hash_seed, rerun
from coderuntime.core.threads import Threads
from coderuntime.core.wire.frames import RunHead
from coderuntime.core.wire.values import encode

_DATA = ("matplotlib", "numpy", "openpyxl", "pandas", "pyarrow")


@dataclass(frozen=True, slots=True)
class ReplayReport:
    """`partial` counts the runs that were interrupted or are still open: only their calls were compared."""

    runs: int
    calls: int
    partial: int = 0


def replay(
    log: StoredLog, *, key: bytes | None = None, isolation: str = "kernel", imports: Collection[str] = ()
) -> ReplayReport:
    """Raises `ReplayError`, naming the record, at the first difference.

    Extra modules load before confinement, so a log may name only the `data` extra's and those in `imports`.
    """
    history = History(log, map(Record.unredacted, read(log, chain=Chain(key))))
    storage = partial(SessionStorage, files=log.state_files, cipher=history.start.cipher())
    check_hash_seed(history)
    with history.start.blamed():
        limits, wanted = Limits(**history.start.fields["limits"]), history.start.items("imports", str)
    if unknown := sorted(set(wanted) - {*imports, *_DATA}):
        raise ReplayError(f"The session imported {unknown}. If you trust them, name each with --import.")
    runs = [run for run in history.runs if run.has_code]
    for run in runs:
        check_held(run.start, "code")
    threads, pool = Threads(), Pool(wanted, layers_for(isolation))
    sandbox = Sandbox(pool, limits, history.start.text("timezone") or None)
    sandbox.descriptors.open_stored = partial(open_place, storage_of=storage)
    try:
        for run in runs:
            if run.resumed and sandbox.worker and (lost := run.resumed.items("lost", str)):
                _forget(lost, run, sandbox, threads)
            rerun(run, sandbox, threads, None)
    finally:
        sandbox.stop()
        pool.close()
        threads.close()
    return ReplayReport(len(runs), sum(len(run.calls) for run in runs), sum(not run.is_whole for run in runs))


def _forget(names: list[str], before: LoggedRun, sandbox: Sandbox, threads: Threads) -> None:
    """The session went on without these variables, so its replay must too."""
    code = encode(f"[globals().pop(name, None) for name in {names!r}] and None")
    (run := Run()).begin(sandbox.limits.wall_seconds, 0)
    payload = sandbox.frame(RunHead(0, replayed=-1), code, b"", before.offer.encoded("menu"))
    Driver(NoCalls(), run, sandbox.limits, threads, threading.RLock()).drive(sandbox, payload)
