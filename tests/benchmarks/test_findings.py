import json
import subprocess
import sys
from pathlib import Path

from audit_support import Script

SCRIPT = Path(__file__).parents[2] / "benchmarks/findings.py"


def test_the_scorer_counts_misses_and_false_alarms(tmp_path):
    for name in ("planted", "innocent"):
        Script(tmp_path, name).call("mail.send", name, "unknown", effect="external").finish()
    incidents = [{"kind": "unknown", "sessions": ["planted"]}, {"kind": "leak", "sessions": ["planted"]}]
    (listed := tmp_path / "incidents.json").write_text(json.dumps(incidents))
    words = ["--logs", tmp_path, "--incidents", listed, "--rounds", "0"]
    ran = subprocess.run([sys.executable, SCRIPT, *words], capture_output=True, text=True)
    assert ["all", "2", "1", "0.50", "2", "1", "0.50"] in map(str.split, ran.stdout.splitlines()), ran.stderr
