import tracemalloc

from audit_support import Script

from coderuntime.audit import calls
from coderuntime.audit.filters import Filter
from coderuntime.audit.sessions import summarise
from coderuntime.core.journal.folder import LogFile


def outcomes(log):
    return [(call.start.integer("call"), call.status) for call in Filter().select([LogFile(log)])]


def test_concurrent_calls_come_in_the_order_they_started(tmp_path):
    script = Script(tmp_path).call(status=None).call(status="error").add("call.end", call=1, status="ok")
    assert outcomes(script.finish()) == [(1, "ok"), (2, "error")]


def test_an_unended_call_is_running_and_after_a_crash_unknown(tmp_path):
    script = Script(tmp_path).call(status=None)
    assert (outcomes(script.path), summarise(LogFile(script.path)).state) == ([(1, "running")], "live")
    assert (outcomes(script.stop()), summarise(LogFile(script.path)).unknown) == ([(1, "unknown")], 1)


def test_a_request_is_a_row_before_its_session_resumes(tmp_path):
    script = Script(tmp_path)
    for number in (1, 2, 3):
        script.add("approval.request", call=number, name="fs.write")
    script.add("run.pause", run=1).add("approval.decision", call=2, approved=False, by="lead")
    log = script.add("approval.decision", call=3, approved=True).stop()
    assert outcomes(log) == [(1, "pending"), (2, "denied"), (3, "approved")]
    assert (
        summarise(LogFile(log)).state,
        summarise(LogFile(log)).calls,
        summarise(LogFile(log)).refused,
    ) == ("paused", 3, 1)


def test_a_request_whose_run_has_ended_waits_no_more(tmp_path):
    script = Script(tmp_path)
    for number in (1, 2, 3):
        script.add("approval.request", run=1, call=number, name="fs.write")
    script.add("approval.decision", call=2, approved=False).add("approval.decision", call=3, approved=True)
    log = script.finish()
    assert sorted(outcomes(log)) == [(1, "abandoned"), (2, "denied"), (3, "abandoned")]
    assert not any(call.went_ahead for call in Filter().select([LogFile(log)]))


def test_an_approval_that_expired_unused_is_not_shown_as_given(tmp_path):
    script = Script(tmp_path).add("approval.request", call=1)
    script.add("approval.decision", call=1, approved=True, by="lead")
    script.call(status="denied", decision="ask", approval={"approved": False, "by": None})
    (call,) = Filter().select([LogFile(script.finish())])
    assert call.approval == {"approved": False, "by": None}


def test_a_call_that_hangs_does_not_make_the_reader_keep_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(calls, "_MOST_WAITING", 10)
    script = Script(tmp_path).call(status=None)
    for _ in range(2000):
        script.call()
    log = script.add("call.end", call=1, status="error").finish()
    tracemalloc.start()
    try:
        statuses = [call.status == "ok" for call in Filter().select([LogFile(log)])]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (len(statuses), sum(statuses)) == (2001, 2000)
    assert peak < 500_000
