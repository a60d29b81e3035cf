"""A handler takes the log's word that its intent is written, and does not count on the order of the steps."""

import pytest
from sessions import EVERYTHING, kit

from coderuntime.core.journal.writer import LogWriter, Receipt


@pytest.mark.parametrize(
    "spoil",
    [lambda given: Receipt(given.records - 1, True), lambda given: Receipt(given.records, False)],
    ids=["from before the intent", "not synced"],
)
def test_no_handler_runs_on_a_receipt_that_does_not_cover_it(make_runtime, monkeypatch, spoil):
    commit = LogWriter.commit
    with make_runtime([kit(effects := [])], policy=EVERYTHING).session() as session:
        assert session.call("kit.act", {"what": "before"}).ok
        monkeypatch.setattr(LogWriter, "commit", lambda log, **options: spoil(commit(log, **options)))
        result = session.call("kit.act", {"what": "after"})
    assert ("AuditError" in result.error.message, effects) == (True, ["before"])
