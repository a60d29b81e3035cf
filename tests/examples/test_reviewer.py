import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "reviewer.py"


@pytest.mark.slow
def test_the_reviewer_finds_the_write_the_refusal_and_the_edit(monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    done = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"1:1 +fs.write +reports/week.md +ok +approved by duty-manager", done.stdout)
    assert re.search(r"1:2 +fs.write +reports/payroll.md +denied +refused by duty-manager", done.stdout)
    assert re.search(r"tampered +line 4: it was edited", done.stdout)
