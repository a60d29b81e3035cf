"""Review a job from its log alone: what was changed, what was refused, and whether the log is sound.

python examples/reviewer.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from coderuntime import Approval, Policy, Runtime
from coderuntime.capabilities import Files

SNIPPET = """\
caps.fs.write("reports/week.md", "All quiet.\\n")
caps.fs.write("reports/payroll.md", "Raises for everyone.\\n")
"""


def approver(request):
    return Approval("payroll" not in request.resources[0], by="duty-manager")


def audit(question, *words):
    """Run the command that a reviewer would type."""
    print(f"\n# {question}\n$ coderuntime audit {' '.join(words)}", flush=True)
    return subprocess.run([sys.executable, "-m", "coderuntime", "audit", *words], cwd=scratch).returncode


with tempfile.TemporaryDirectory() as scratch:
    logs, work = Path(scratch, "logs"), Path(scratch, "work")
    work.mkdir()
    with (
        Runtime([Files(work)], policy=Policy(ask=["fs.write"]), approver=approver, audit=logs) as runtime,
        runtime.session(labels={"customer": "c42"}) as session,
    ):
        session.run(SNIPPET)

    audit("What ran for this customer?", "list", "logs", "--label", "customer=c42")
    audit("Who wrote this file, and who allowed it?", "calls", "logs", "--resource", "reports/week.md")
    audit("What was refused?", "calls", "logs", "--decision", "deny")
    audit("Keep the head of each log somewhere else.", "seal", "logs", "-o", "seal.txt")
    before = audit("Was anything altered?", "verify", "logs", "--seal", "seal.txt")

    session.log.write_bytes(session.log.read_bytes().replace(b"duty-manager", b"someone-else", 1))
    after = audit("And once the approver's name is edited?", "verify", "logs", "--seal", "seal.txt")
    sys.exit(0 if (before, after) == (0, 1) else 1)
