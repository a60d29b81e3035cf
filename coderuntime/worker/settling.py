"""When unfinished work on files is brought to an end: before the snippet's next call, and with its run."""

from coderuntime.worker import attempts, duck
from coderuntime.worker.caps import Calls
from coderuntime.worker.native import native
from coderuntime.worker.routing import WORKSPACE, router
from coderuntime.worker.scratch import scratch
from coderuntime.worker.stores import READS

_SEE_FILES = ("fs.", "db.", "git.", "shell.")


def install(calls: Calls) -> None:
    def before(name: str) -> None:
        try:
            # A file that stays open is sent whole each time, so not for a call that can't see it.
            if not router.deferred.settle(open_too=name.startswith(_SEE_FILES)) and name in READS:
                return
        except Exception:
            native.forget_all()
            raise
        native.forget_all()

    def watch() -> None:
        calls.before = before

    # Most sessions never get here, and their calls pay nothing.
    router.deferred.on_use = native.on_use = watch


def finish(error: BaseException | None) -> None:
    """End a run that was not stopped. Raises what went wrong with a file, if the snippet has not seen it."""
    try:
        if scratch.overflowed:
            scratch.require_room()
        attempts.conclude()
        if router.open_files.used:
            router.open_files.finish()
        if error is not None:
            router.deferred.explain(error)
        if router.deferred:
            router.deferred.finish(error)
        if native.used:
            native.finish(error)
        router.failures.raise_unseen()
    except BaseException:
        router.failures.clear()
        raise
    finally:
        if scratch.dropped:
            scratch.report_dropped()


def begin(after_stop: bool) -> None:
    """Forget what the last run learned, and if it was stopped, what it left unwritten."""
    native.begin()
    if not after_stop:
        return
    router.open_files.abandon()
    router.deferred.abandon(lambda path: duck.close(f"{WORKSPACE}/{path}"))
    scratch.overflowed = False
    router.failures.clear()
