import pytest
from sessions import kit, records

from coderuntime import Capability, Context, Policy, ReplayError, Runtime

SECRET = 'hunter2-"é"'
SEEN = []
POLICY = Policy(allow=["*"], ask=["kit.act:risky"])
vault = Capability("vault")


@vault.action(sensitive=["password"], resource="user")
def login(user: str, password: str, fail: bool = False) -> str:
    SEEN.append(password)
    if fail:
        raise RuntimeError(f"bad password {password!r}")
    return f"welcome {user}"


@vault.action(effect="read", sensitive=["return"])
def fetch() -> dict:
    return {"key": SECRET}


@vault.action
def leak(ctx: Context) -> None:
    raise RuntimeError(ctx.context["token"])


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    with Runtime([vault, kit()], policy=POLICY, audit=logs, approver="pause") as made:
        yield made


def stored(session):
    files = [session.log, *session.log.with_suffix("").glob("*")]
    return b"".join(path.read_bytes() for path in files).decode()


@pytest.mark.parametrize(
    "code",
    [
        f"caps.vault.login('ada', {SECRET!r})",
        f"word = {SECRET!r}\nsame = word\nprint(same)\nawait caps.vault.login(password=same, user='ada')",
        f"```python\ncaps.vault.login.map([{{'user': 'ada', 'password': {SECRET!r}}}])\n```",
        "caps.vault.login('ada', given)",
        "caps.vault.login('ada', given, fail=True)",
        "caps.vault.login('ada', given + 'x' * 40_000)",
        f"caps.vault.login('ada', pasword={SECRET!r})",
        f"caps.vault.login('ada', {SECRET!r}",
        "key = caps.vault.fetch()['key']\nprint(key * 5000)\ncaps.kit.act(key)\nraise ValueError(key)",
        "caps.vault.fetch()",
        "caps.vault.leak()",
    ],
    ids=range(11),
)
def test_sensitive_values_reach_neither_the_log_nor_its_files(runtime, code):
    with runtime.session(context={"token": SECRET}) as session:
        session.run(code, inputs={"given": SECRET} if "given" in code else None)
    assert "hunter2" not in stored(session)
    assert "[redacted]" in stored(session)


def test_the_handler_and_the_snippet_still_get_the_real_values(runtime):
    with runtime.session() as session:
        assert session.run("caps.vault.login('ada', caps.vault.fetch()['key'])").value == "welcome ada"
        assert session.call("vault.login", {"user": "bob", "password": SECRET + "2"}).ok
    assert SEEN[-2:] == [SECRET, SECRET + "2"] and "hunter2" not in stored(session)
    assert records(session.log, "call.start")[1]["args"] == {
        "user": "ada",
        "password": "[redacted]",
        "fail": False,
    }


def test_a_session_with_a_gap_denies_instead_of_pausing_and_cannot_resume(runtime):
    with runtime.session() as session:
        result = session.run("caps.vault.fetch()\ncaps.kit.act('risky')")
    assert result.error.kind == "denied" and "could not be replayed" in result.error.message
    with pytest.raises(ReplayError, match=r"record 3 .* is redacted"):
        runtime.resume(session.id)


def test_a_log_of_digests_holds_no_values_and_never_pauses(make_runtime):
    runtime = make_runtime([kit()], policy=POLICY, audit_values="digests", approver="pause")
    with runtime.session() as session:
        assert session.run("print(v)\ncaps.kit.echo(v * 9000)[:9]", inputs={"v": "marigold"}).ok
        assert session.run("caps.kit.nap('marigold')").error.kind == "invalid_call"
        assert "digests only" in session.run("caps.kit.act('risky')").error.message
    assert "marigold" not in stored(session)
    assert records(session.log, "run.start")[0]["code"]["$type"] == "digest"
