"""Schemathesis sends what the OpenAPI document allows, and much that it doesn't, to a real server."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
from service.serving import ALICE, CLIENT

pytestmark = pytest.mark.stress
LONG = bool(os.environ.get("CODERUNTIME_STRESS"))
# What is left of `all` presumes that any body which fits the schema is accepted. A rule's text need not be.
CHECKS = ["--checks", "all", "--exclude-checks", "positive_data_acceptance"]


@pytest.mark.skipif(not find_spec("schemathesis"), reason="schemathesis is not installed")
@pytest.mark.skipif(not (LONG or os.environ.get("CI")), reason="slow: set CI=true, or use `make stress`")
@pytest.mark.parametrize("role", ["client", "approver"] if LONG else ["client"])
def test_every_answer_fits_the_document_and_none_is_a_server_error(staging, tmp_path, role):
    task_id = staging.run("caps.fs.write('a.html', 'x')")["task_id"]
    known = "\n".join(f'"path.{name}" = "{task_id}"' for name in ("task_id", "session_id"))
    (tmp_path / "schemathesis.toml").write_text(f"[parameters]\n{known}\n")
    effort = (
        ["--max-examples", "200"] if LONG else ["--max-examples", "5", "--seed", "1", "--phases", "fuzzing"]
    )
    token = {"client": CLIENT, "approver": ALICE}[role]
    command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run"]
    done = subprocess.run(
        [*command, f"{staging.url}/openapi.json", "-H", f"Authorization: Bearer {token}", *CHECKS, *effort],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert staging.run("1")["status"] == "done"
