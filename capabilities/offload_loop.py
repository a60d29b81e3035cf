"""The child's side of `offload`: answer requests until the host closes the pipe."""

import os
import pickle
import resource
import signal
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.machinery import SourceFileLoader

_MEMORY_BYTES = 768 << 20
_QUICK_SECONDS = 0.05
NICENESS = 10


@cache
def _load(job: str) -> dict[str, object]:
    if not os.path.isabs(job):
        return vars(import_module(job))
    names: dict[str, object] = {"__name__": "job"}
    exec(SourceFileLoader("job", job).get_code("job") or "", names)
    return names


def _answer(seconds: float, job: str, function: str, args: tuple[object, ...]) -> bytes:
    """The result, and what was wrong."""
    signal.alarm(int(min(seconds, 1e9)) + 2)  # Ends a runaway job even if the host was killed meanwhile.
    handle = _load(job)[function]
    assert callable(handle)
    # A long job gives way to everyone's quick ones. Only root could take that back afterwards.
    signal.setitimer(signal.ITIMER_PROF, _QUICK_SECONDS)
    try:
        return pickle.dumps((handle(*args), None))
    except (ValueError, RecursionError) as error:
        return pickle.dumps((None, str(error)))
    except MemoryError:
        return pickle.dumps((None, "This takes too much memory. Work on less at a time."))
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.alarm(0)


def _serve() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ceiling = resource.getrlimit(resource.RLIMIT_AS)[1]
    if sys.platform == "linux" and not 0 <= ceiling <= _MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.signal(signal.SIGPROF, lambda number, frame: os.nice(NICENESS))
    with suppress(EOFError):
        while True:
            sys.stdout.buffer.write(_answer(*pickle.load(sys.stdin.buffer)))
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
