"""Kernels and Python builds unlike this machine's."""

import os
import shutil
import subprocess
import sys

import pytest

from coderuntime import kernel
from coderuntime.capabilities.shell import run_confined

RENAME = [
    sys.executable,
    "-S",
    "-c",
    "import os; os.mkdir('d'); open('f', 'w').close(); os.rename('f', 'd/f')",
]


@pytest.fixture
def landlock_1(monkeypatch):
    """Asked for version 1's rights alone, a newer kernel refuses the same renames."""
    fresh_python = kernel.fresh_python
    claim = "import coderuntime.core.isolation.kernel as real; real.landlock_abi = lambda: 1\n"
    monkeypatch.setattr(kernel, "fresh_python", lambda code: fresh_python(claim + code))
    monkeypatch.setattr(kernel, "landlock_abi", lambda: 1)


def test_renames_between_folders_work_on_landlock_1_and_the_rest_stays_closed(root, tmp_path, landlock_1):
    assert run_confined(RENAME, root)["exit_code"] == 0 and (root / "d/f").exists()
    (tmp_path / "canary").write_text("tweet")
    script = "cat ../canary /proc/1/environ; touch ../new || echo refused; [ -w /usr ] || echo read-only"
    assert run_confined(["sh", "-c", script], root)["stdout"] == "refused\nread-only\n"


def test_with_readable_folders_landlock_1_stays_on_and_a_rename_fails_with_the_cause(
    root, tmp_path, landlock_1
):
    (tmp_path / "tools").mkdir()
    done = run_confined(RENAME, root, readable=[tmp_path / "tools"])
    assert "cross-device" in done["stderr"] and "Landlock version 1" in done["stderr"]


@pytest.fixture
def moved_python(tmp_path):
    """A launcher of this Python that starts only if LD_LIBRARY_PATH leads to a library of its own."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    (lib := tmp_path / "lib").mkdir()
    start = f'int execv(); int start(char **v) {{ return execv(v[0] = "{sys.executable}", v); }}'
    main = "int start(char **); int main(int n, char **v) { return start(v); }"
    cc = ["cc", "-std=gnu11", "-w", "-xc", "-", "-o"]
    subprocess.run([*cc, lib / "libmoved.so", "-shared", "-fPIC"], input=start, text=True, check=True)
    subprocess.run([*cc, tmp_path / "python", f"-L{lib}", "-lmoved"], input=main, text=True, check=True)
    (lib / "canary").write_text("tweet")
    return tmp_path / "python"


def test_a_python_that_needs_ld_library_path_starts_the_jail_and_runs_in_it(root, moved_python, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(moved_python))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(lib := moved_python.with_name("lib")))
    code = f"import os; print(os.path.exists({str(lib / 'canary')!r}))"
    done = run_confined(["python", "-S", "-c", code], root, readable=[moved_python])
    assert (done["stdout"], done["stderr"]) == ("False\n", "")


def test_the_jail_loads_no_library_that_a_program_could_have_written(root, monkeypatch):
    (root / "lib").mkdir()
    (root / "lib/libc.so.6").write_text("not a library")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(root / "lib"))
    assert subprocess.run(["true"], env=os.environ, capture_output=True).returncode != 0
    assert run_confined(["true"], root)["exit_code"] == 0
