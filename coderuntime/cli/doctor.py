"""`coderuntime doctor`: what works on this machine, and how to get the rest."""

import os
import platform
import sys
import tempfile
import textwrap
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import psutil
import typer

from coderuntime import __version__
from coderuntime.api.runtime import Runtime
from coderuntime.cli.options import AsJson, Settings, log_flags, make_app
from coderuntime.cli.terminal import print_json
from coderuntime.core.errors import CodeRuntimeError
from coderuntime.core.isolation import kernel
from coderuntime.core.journal.chain import read_key
from coderuntime.core.journal.store import Store
from coderuntime.text import visible

app = make_app()
_SHELL_FIX = (
    "Only caps.shell needs this. In Docker, use a seccomp profile that allows namespaces and mounts. "
    "On Ubuntu 24.04, give Python an AppArmor profile with `userns,`. See docs/deploying.md."
)
_NATIVE_FIX = (
    "Only Parquet, polars, DuckDB and SQLite files need this. Use Linux 5.13 or later on x86-64, with "
    "Landlock, outside gVisor and any other seccomp listener. See docs/data.md."
)


@dataclass(frozen=True, slots=True)
class Checkup:
    name: str
    works: bool
    detail: str
    fix: str = ""


@app.command()
@log_flags
def doctor(settings: Settings, as_json: AsJson = False) -> None:
    """Show which confinement layers work here. Fails unless a confined snippet runs and can be logged."""
    read_key(settings.audit_key_file)  # No run could start without it.
    needed = [_trial_run(), _log_store(settings.store())]
    checks = [*_layers(), _native(), *needed, _trial_program()]
    ok = all(check.works for check in needed)
    machine = (
        f"coderuntime {__version__}, Python {platform.python_version()}, {platform.system()} "
        f"{platform.release()}, {psutil.cpu_count()} CPUs, {psutil.virtual_memory().available >> 20} MB free"
    )
    if as_json:
        print_json({"ok": ok, "machine": machine, "checks": [asdict(check) for check in checks]})
    else:
        print(machine)
        for check in checks:
            print(f"{'ok' if check.works else 'MISSING':<9}{check.name:<11}{visible(check.detail)}")
            if check.fix and not check.works:
                print(textwrap.indent(visible(check.fix), " " * 20))
    raise typer.Exit(0 if ok else 1)


def _layers() -> list[Checkup]:
    if sys.platform != "linux":
        fix = (
            f"Run on Linux, as in {'WSL 2' if sys.platform == 'win32' else 'a virtual machine or container'}."
        )
        names = ("rlimits", "landlock", "seccomp")
        return [Checkup(name, False, f"not on {sys.platform}", fix) for name in names]
    return [
        Checkup("rlimits", True, "memory, open files, processes and file size"),
        _landlock(),
        _seccomp(),
    ]


def _landlock() -> Checkup:
    if abi := kernel.landlock_abi():
        detail = f"version {abi}: workers read only the library files that they need"
        if abi == 1:
            detail += ". Programs given `readable` can't rename between folders: that takes Linux 5.19"
        return Checkup("landlock", True, detail)
    detail = "missing, so workers open no files at all and start with every allowed module loaded"
    fix = "Use Linux 5.13 or later, with `landlock` in the `lsm=` boot parameter. gVisor has no Landlock."
    return Checkup("landlock", False, detail, fix)


def _seccomp() -> Checkup:
    if not kernel.has_seccomp():
        fix = "Use a kernel with CONFIG_SECCOMP_FILTER, and a container profile that allows prctl."
        return Checkup("seccomp", False, "the kernel takes no syscall filter", fix)
    try:
        kernel.libseccomp()
    except OSError as error:
        return Checkup("seccomp", False, "libseccomp is missing", str(error))
    return Checkup("seccomp", True, "no network, processes, signals or writes")


def _native() -> Checkup:
    try:
        with tempfile.TemporaryDirectory() as folder, Runtime(audit=folder) as runtime:
            fact = runtime._shared.pool.facts["native"]
    except (CodeRuntimeError, OSError):
        fact = "no confined worker starts"
    if fact is True:
        return Checkup("native", True, "packages can open files through the gate, and start threads")
    return Checkup("native", False, f"packages get no files or threads of their own: {fact}", _NATIVE_FIX)


def _trial_run() -> Checkup:
    if not (problem := _run_fails("kernel")):
        return Checkup("worker", True, "a trial snippet ran confined")
    if _run_fails("process"):
        return Checkup("worker", False, problem)
    fix = "A trial snippet ran with `--isolation process`. Use that only for code that you trust."
    return Checkup("worker", False, problem, fix)


def _run_fails(isolation: Literal["kernel", "process"]) -> str:
    try:
        with tempfile.TemporaryDirectory() as folder, Runtime(audit=folder, isolation=isolation) as runtime:
            result = runtime.run("sum(range(4))")
    except (CodeRuntimeError, OSError) as error:
        return str(error)
    return "" if result.value == 6 else f"a trial snippet failed: {result.observation}"


def _trial_program() -> Checkup:
    if not kernel.landlock_abi():
        return Checkup(
            "shell", False, "programs can't be confined without Landlock", "Only caps.shell needs this."
        )
    try:
        from coderuntime.capabilities.shell import run_confined

        with tempfile.TemporaryDirectory() as folder:
            done = run_confined([sys.executable, "-S", "-c", ""], folder)
    except (CodeRuntimeError, OSError) as error:
        return Checkup("shell", False, str(error), _SHELL_FIX)
    if done["exit_code"]:
        fix = "Add the folders that this Python loads from to the shell's `readable`."
        return Checkup("shell", False, f"Python failed as a confined program: {done['stderr']}", fix)
    return Checkup("shell", True, "a trial program ran confined")


def _log_store(store: Store) -> Checkup:
    if isinstance(store.where, Path):
        return _log_folder(store.where)
    try:
        store.make()
    except CodeRuntimeError as error:
        return Checkup("log", False, str(error))
    return Checkup("log", True, f"in {store}")


def _log_folder(folder: Path) -> Checkup:
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK):
        return Checkup("log", True, f"in {folder}")
    return Checkup("log", False, f"{folder} can't be written", "Choose another folder with --audit DIR.")
