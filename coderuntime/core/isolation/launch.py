"""Start a fork server. This module imports little, so that the CLI can do so before it loads the rest."""

import os
import socket
import struct
import subprocess
import sys
from collections.abc import Sequence

from coderuntime.core.errors import ConfinementError

REQUEST = struct.Struct("<q")
# Fixed, so that sets iterate alike in a replay. A snippet that floods its own hash tables only times out.
HASH_SEED = 1
_ENVIRONMENT = {"PYTHONHASHSEED": str(HASH_SEED), "PYTHONUTF8": "1", "TZ": "UTC"}
# Or each thread's first `malloc` would take 64 MB of the address space, and open a file to count the cores.
_ENVIRONMENT["MALLOC_ARENA_MAX"] = "1"
_INHERITED = ("LD_LIBRARY_PATH", "PYTHONHOME", "OPENBLAS_CORETYPE")  # Without these some Pythons don't run.
# The package is loaded by location: in an editable install its parent folder is the user's checkout.
_BOOT = """
import sys
from importlib.util import module_from_spec, spec_from_file_location
spec = spec_from_file_location("coderuntime", {package!r})
sys.modules["coderuntime"] = module_from_spec(spec)
spec.loader.exec_module(sys.modules["coderuntime"])
"""

Launched = tuple["subprocess.Popen[bytes]", socket.socket]
_prestarted: dict[tuple[object, ...], Launched] = {}


def prestart(imports: Sequence[str] = ()) -> None:
    """Boot a server now, for the next `Runtime` that has these imports and kernel isolation."""
    _prestarted[os.getpid(), tuple(imports), None, True] = launch(imports, None, True)


def fresh_python(code: str) -> tuple[list[str], dict[str, str]]:
    """The command and environment that run `code` in a new Python, which can import this package."""
    boot = _BOOT.format(package=sys.modules["coderuntime"].__file__)
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    return [sys.executable, "-Ps", "-S", "-c", boot + code], _ENVIRONMENT | inherited


def refuse_windows() -> None:
    """Raise `ConfinementError` where there is no fork, and so no worker."""
    if sys.platform == "win32" or not hasattr(os, "register_at_fork"):
        raise ConfinementError(
            "Snippets can't run on Windows itself. Install WSL 2 (`wsl --install`) and run coderuntime "
            "inside it. The `coderuntime audit` commands that only read logs work here."
        )


def launch(imports: Sequence[str], layers: tuple[str, ...] | None, language: bool) -> Launched:
    refuse_windows()
    if ready := _prestarted.pop((os.getpid(), tuple(imports), layers, language), None):
        return ready
    arguments = (os.getpid(), [*imports], layers and [*layers], language)
    argv, environment = fresh_python(
        f"import gc; gc.disable(); sys.path += [at for at in {_search_path()!r} if at not in sys.path]\n"
        f"from {__package__}.server import main; main(*{arguments!r})"
    )
    if imports:  # `site` is slow, and only extra imports can need its .pth files.
        argv.remove("-S")
        environment["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"  # Halves the time to fill large tables.
    else:  # Or each worker would look up libc's functions anew. A package's library may lack some.
        environment["LD_BIND_NOW"] = "1"
    ours, theirs = socket.socketpair()
    with theirs:
        try:
            process = subprocess.Popen(
                argv,
                stdin=theirs.fileno(),  # Under its own number, it could lie past those that a worker closes.
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=environment,
                start_new_session=True,  # Ctrl-C is for the application. The workers share this group.
            )
        except BaseException:
            ours.close()
            raise
    return process, ours


def _search_path() -> list[str]:
    """Ours, with the script's and the working folder last: a snippet may be able to write there."""
    entries = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    doubtful = {os.getcwd(), *(() if sys.flags.safe_path else entries[:1])}
    return sorted(entries, key=lambda entry: entry in doubtful)
