import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, *args):
    done = subprocess.run([sys.executable, EXAMPLES / name, *args], capture_output=True, text=True)
    assert done.returncode == 0 and "UserWarning" not in done.stderr, done.stdout + done.stderr
    return done.stdout


def test_the_demos_report_agrees_with_an_independent_count(tmp_path):
    printed, workspace = run("demo.py", tmp_path), tmp_path / "workspace"
    counts = {
        str(path.relative_to(workspace)): sum(b"timeout" in line for line in path.read_bytes().split(b"\n"))
        for path in workspace.glob("src/**/*.py")
    }
    rows = [line.split("|") for line in (workspace / "reports/timeouts.md").read_text().splitlines()[6:]]
    assert {row[1].strip(): int(row[2]) for row in rows} == {path: n for path, n in counts.items() if n}
    assert sum(counts.values()) > 100 and f"{sum(counts.values())} hits are still here" in printed
    assert "PermissionDenied" in printed and "made-up-for-the-demo" not in printed


def test_the_embedding_example_keeps_customers_apart_and_asks_about_the_large_refund():
    printed = run("embed.py")
    assert "c42: ['ok', 'ok', 'denied']\nrefunded 30 for o1\n" in printed
    assert "c43: ['ok', 'ok']\nrefunded 80 for o3\n" in printed
