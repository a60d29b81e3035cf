"""Logs that format 1 stored still replay and resume."""

import pytest
from audit_scenarios import POLICY, capabilities, workspace
from audit_support import FIXTURES, KEY, copy_fixtures
from stored_logs import replay


@pytest.mark.parametrize(("name", "calls"), [("refunds", 8), ("paused", 1), ("staged", 1)])
def test_a_stored_log_replays(name, calls):
    assert replay(FIXTURES / f"{name}.jsonl", key=KEY).calls == calls


def test_a_stored_log_resumes_with_its_variables(tmp_path, make_runtime):
    (tmp_path / "stored").mkdir()
    logs, work = copy_fixtures(tmp_path / "stored"), workspace(tmp_path / "work")
    runtime = make_runtime(capabilities(work), policy=POLICY, audit=logs, audit_key=KEY)
    with runtime.resume("refunds") as session:
        assert session.run("rows, amount").value == ("id,plan\n42,gold\n", 950)
