"""`coderuntime doctor`: what works on this machine, and how to get the rest."""

import os
import platform
import tempfile
import textwrap
from dataclasses import asdict
from pathlib import Path

import psutil
import typer

from coderuntime import __version__
from coderuntime.api.runtime import Runtime
from coderuntime.cli.options import AsJson, Settings, log_flags, make_app
from coderuntime.cli.terminal import print_json
from coderuntime.core.errors import CodeRuntimeError
from coderuntime.core.isolation.probe import Layer, layers
from coderuntime.core.text import visible

app = make_app()


@app.command()
@log_flags
def doctor(settings: Settings, as_json: AsJson = False) -> None:
    """Show which confinement layers work here. Fails unless a confined snippet runs and can be logged."""
    needed = [_trial_run(), _log_folder(settings.audit)]
    checks = [*layers(), *needed]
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


def _trial_run() -> Layer:
    fix = "Get the missing layers. `--isolation process` runs without them, but does not hold hostile code."
    try:
        with tempfile.TemporaryDirectory() as folder, Runtime(audit=folder) as runtime:
            result = runtime.run("sum(range(4))")
    except (CodeRuntimeError, OSError) as error:
        return Layer("worker", False, str(error), fix)
    if result.value != 6:
        return Layer("worker", False, f"a trial snippet failed: {result.observation}", fix)
    return Layer("worker", True, "a trial snippet ran confined")


def _log_folder(folder: Path) -> Layer:
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK):
        return Layer("log", True, f"in {folder}")
    return Layer("log", False, f"{folder} can't be written", "Choose another folder with --audit DIR.")
