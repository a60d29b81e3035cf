import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks/tenants.py"


def benchmark(*words):
    command = [sys.executable, SCRIPT, "--seconds", "0.3", "--value-mb", "1", *words]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.slow
def test_the_chosen_rows_are_measured_in_both_tables():
    """The figures depend on the machine, so this checks only that each is there."""
    ran = benchmark("slow searches", "one large result")
    assert ran.returncode == 0, ran.stderr
    lines = [line.strip("| ").split(" | ") for line in ran.stdout.splitlines() if line.startswith("| ")]
    stall, growth = (dict(zip(*pair, strict=True)) for pair in (lines[:2], lines[2:]))
    assert (stall["Heavy tenant"], stall["Small call"]) == ("slow searches", "search")
    assert 0 < float(stall["Median ratio"].replace(",", "")) <= float(stall["Worst ratio"].replace(",", ""))
    assert (growth["Run"], growth["Ended"]) == ("one large result", "ok")
    assert float(growth["Times `value_bytes`"]) > 0


def test_a_word_that_names_no_row_gets_the_list_of_rows():
    ran = benchmark("serches")
    assert ran.returncode == 2 and "slow searches" in ran.stderr
