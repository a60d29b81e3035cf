"""Many sessions under random faults, in a host of their own: nothing leaks, and every log verifies."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.stress
SESSIONS = 10_000 if os.environ.get("CODERUNTIME_STRESS") else 250 if os.environ.get("CI") else 100


@pytest.mark.slow
def test_random_kills_cancels_a_full_disk_and_no_descriptors(tmp_path):
    argv = [sys.executable, Path(__file__).parents[2] / "soak.py", tmp_path, str(SESSIONS)]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    report = json.loads(done.stdout)
    print(report)
    assert report["runs"] == 10 * SESSIONS
    assert {"ok", "crashed", "cancelled", "audit"} <= report["endings"].keys()
    assert (report["wrong answers"], report["unlogged effects"], report["repeated effects"]) == (0, 0, 0)
    assert report["left over"] == {"processes": 0, "threads": 0, "descriptors": 0}
    assert report["blocks gained"] < 5_000
    verify = [sys.executable, "-m", "coderuntime", "audit", "verify", tmp_path / "logs"]
    verified = subprocess.run(verify, capture_output=True, text=True)
    assert verified.returncode == 0, verified.stdout[-3000:]
