"""guards.py, on a few quick guards. `make stress` runs it on all of them."""

import subprocess
import sys
from pathlib import Path

import pytest
from guard_list import GUARDS

TESTS = Path(__file__).parent
WHERE, TEXT, _, TEST = GUARDS["14 receipt is durable"]


def python(*argv):
    done = subprocess.run([sys.executable, *argv], cwd=TESTS, capture_output=True, text=True)
    return done.returncode, (done.stdout + done.stderr).splitlines()


def check(**guards):
    return python("-c", f"import guards; raise SystemExit(guards.check({guards!r}, []))")


@pytest.mark.slow
def test_guards_that_are_switched_off_are_noticed_and_the_source_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))  # So that there is no Chromium.
    before = {path: path.read_bytes() for path in TESTS.parent.glob("coderuntime/core/*/*.py")}
    code, lines = python("guards.py", "14 receipt", "20 escaping in reports")
    assert (code, lines[-1]) == (0, "2 noticed, 1 not tried"), lines
    assert lines[1].startswith(f"noticed    14 receipt is durable: {TEST}[not synced]")
    assert "Chromium" in lines[2] or "playwright" in lines[2]
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.slow
def test_a_switch_that_no_test_notices_or_that_breaks_the_import_fails_the_check():
    code, lines = check(harmless=(WHERE, TEXT, f"False or {TEXT}", TEST), typo=(WHERE, TEXT, "if if", TEST))
    assert (code, lines[-1]) == (1, "1 UNNOTICED, 1 BROKEN"), lines


def test_a_guard_that_no_longer_fits_the_source_fails_the_check():
    code, lines = check(
        gone=(WHERE, "no such text", "", TEST),
        twice=(WHERE, "import", "", TEST),
        untested=(WHERE, TEXT, "", "test_that_is_gone"),
    )
    assert (code, [line.partition(":")[0] for line in lines[:3]]) == (1, ["gone", "twice", "untested"])
