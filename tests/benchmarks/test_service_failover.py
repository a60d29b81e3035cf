import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("fastapi", reason="the extra `serve` is not installed")

SCRIPT = Path(__file__).parents[2] / "benchmarks/service_failover.py"


def test_when_one_of_two_servers_is_killed_no_task_is_lost_and_no_effect_happens_twice(postgres):
    command = [sys.executable, SCRIPT, "--url", f"{postgres}?lease_seconds=3", "--tasks", "100"]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    rows = dict(line.strip("| ").split(" | ") for line in ran.stdout.splitlines()[5:])
    assert rows["Tasks lost or failed"] == rows["Effects that happened twice"] == "0"
    assert int(rows["Calls that the kill cut short, which raised `OutcomeUnknown`"]) > 0
