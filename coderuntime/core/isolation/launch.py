"""Start a fork server. This module imports little, so that the CLI can do so before it loads the rest."""

import os
import socket
import struct
import subprocess
import sys
from collections.abc import Sequence

REQUEST = struct.Struct("<q")
# Fixed, so that sets iterate alike in a replay. A snippet that floods its own hash tables only times out.
HASH_SEED = 1
_ENVIRONMENT = {
    "PYTHONHASHSEED": str(HASH_SEED),
    "PYTHONUTF8": "1",
    "TZ": "UTC",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "MPLBACKEND": "Agg",
}
_INHERITED = ("LD_LIBRARY_PATH", "PYTHONHOME", "OPENBLAS_CORETYPE")  # Without these some Pythons don't run.
# The package is loaded by location: in an editable install its parent folder is the user's checkout.
_BOOT = """
import gc, sys
gc.disable()
from importlib.util import module_from_spec, spec_from_file_location
sys.path += [entry for entry in {path!r} if entry not in sys.path]
spec = spec_from_file_location("coderuntime", {package!r})
sys.modules["coderuntime"] = module_from_spec(spec)
spec.loader.exec_module(sys.modules["coderuntime"])
from coderuntime.core.isolation.server import main
main(*{arguments!r})
"""

Launched = tuple["subprocess.Popen[bytes]", socket.socket]
_prestarted: dict[tuple[object, ...], Launched] = {}


def prestart(imports: Sequence[str] = ()) -> None:
    """Boot a server now, for the next `Runtime` that has these imports and kernel isolation."""
    _prestarted[os.getpid(), tuple(imports), None, True] = launch(imports, None, True)


def launch(imports: Sequence[str], layers: tuple[str, ...] | None, language: bool) -> Launched:
    if ready := _prestarted.pop((os.getpid(), tuple(imports), layers, language), None):
        return ready
    ours, theirs = socket.socketpair()
    with theirs:
        boot = _BOOT.format(
            path=_search_path(),
            package=sys.modules["coderuntime"].__file__,
            arguments=(theirs.fileno(), os.getpid(), [*imports], layers and [*layers], language),
        )
        try:
            process = subprocess.Popen(
                # `site` is slow, and only extra imports can need its .pth files.
                [sys.executable, "-Ps" if imports else "-PsS", "-c", boot],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd="/",
                env=_ENVIRONMENT | {name: os.environ[name] for name in _INHERITED if name in os.environ},
                start_new_session=True,  # Ctrl-C is for the application to handle.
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
