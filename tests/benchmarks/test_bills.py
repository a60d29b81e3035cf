import runpy
from pathlib import Path


def test_code_mode_meets_its_goals_beside_json_mode():
    """These are counts of characters and requests, so they are the same on any machine."""
    bills = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/bills.py"))
    goals = bills["goals"](bills["bills"]())
    assert len(goals) == 4
    assert [(name, figure) for name, figure, most in goals if figure > most] == []
