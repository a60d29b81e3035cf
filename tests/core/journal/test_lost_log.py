"""A log that is removed, moved or replaced while it is open stops its session, and no other."""

import shutil

import pytest
from sessions import EVERYTHING
from stored_logs import read_records

from coderuntime import AuditError, Capability, Runtime
from coderuntime.capabilities import Files


def replace_with_a_copy(log):
    shutil.copy(log, log.with_name("copy")).replace(log)


def rotate(log):
    log.rename(log.with_name("rotated"))
    log.touch()


MISHAPS = {
    "deleted": lambda log: log.unlink(),
    "moved": lambda log: log.rename(log.with_name("moved")),
    "folder deleted": lambda log: shutil.rmtree(log.parent),
    "folder moved": lambda log: log.parent.rename(log.parent.with_name(log.stem)),
    "replaced": replace_with_a_copy,
    "rotated": rotate,
    "emptied": lambda log: log.write_bytes(b""),
}


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with Runtime(policy=EVERYTHING, audit=tmp_path_factory.mktemp("store") / "logs") as made:
        yield made


def api(served, effect, on_first=lambda: None):
    cap = Capability("api", "For tests.")

    @cap.action(effect=effect)
    def get(n: int) -> None:
        served.append(n)
        if n == 0:
            on_first()

    return [cap]


def assert_a_new_session_works(runtime):
    with runtime.session(capabilities=api([], "write")) as session:
        assert session.run("caps.api.get(1)").ok
    assert len(list(read_records(session.log))) == 6


@pytest.mark.parametrize("effect", ["read", "write"])
@pytest.mark.parametrize("mishap", MISHAPS)
def test_nothing_runs_once_the_log_was_lost_between_runs(runtime, mishap, effect):
    served = []
    with runtime.session(capabilities=api(served, effect)) as session:
        assert session.run("caps.api.get(1)").ok
        MISHAPS[mishap](session.log)
        results = [session.run("caps.api.get(2)"), session.call("api.get", {"n": 3}), session.run("4")]
    assert ([each.error.kind for each in results], served) == (["audit"] * 3, [1])
    assert "removed, moved or changed" in results[0].error.message
    assert_a_new_session_works(runtime)


@pytest.mark.parametrize("effect", ["read", "write"])
@pytest.mark.parametrize("mishap", MISHAPS)
def test_no_call_starts_once_the_log_was_lost_during_a_run(runtime, mishap, effect):
    served = []
    code = "for n in range(10):\n    try: caps.api.get(n)\n    except Exception: pass"
    with runtime.session(capabilities=api(served, effect, lambda: MISHAPS[mishap](session.log))) as session:
        assert (session.run(code).error.kind, served) == ("audit", [0])
    assert_a_new_session_works(runtime)


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_run_that_lost_its_log_in_its_last_call_gives_no_value(runtime, mishap):
    with runtime.session(capabilities=api([], "read", lambda: MISHAPS[mishap](session.log))) as session:
        result = session.run("caps.api.get(0); 7")
    assert (result.error.kind, result.value) == ("audit", None)


def test_a_run_that_only_computes_is_stopped_too(runtime):
    with runtime.session(capabilities=api([], "read", lambda: session.log.unlink())) as session:
        assert session.run("caps.api.get(0)\nwhile True: pass").error.kind == "audit"


@pytest.mark.parametrize("mishap", ["deleted", "replaced"])
def test_staged_writes_are_not_committed_without_the_log(runtime, tmp_path, mishap):
    with runtime.session(capabilities=[Files(tmp_path, staged=True)]) as session:
        assert session.run("caps.fs.write('a', 'x')").ok
        MISHAPS[mishap](session.log)
        with pytest.raises(AuditError):
            session.commit()
    assert not (tmp_path / "a").exists()
