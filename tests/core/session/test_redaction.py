from datetime import date
from decimal import Decimal
from types import SimpleNamespace

import pytest
from sessions import kit, records

from coderuntime import Capability, Context, Policy, ReplayError, Runtime
from coderuntime.core.journal.scrubber import Scrubber, scrub_value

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
        f"def enter(word): caps.vault.login('ada', word)\nenter({SECRET!r})",
        f"def enter(word={SECRET!r}): caps.vault.login('ada', word)\nenter()",
    ],
    ids=range(13),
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


def test_a_password_cannot_blank_a_calls_name_or_make_a_resume_forget_it(runtime):
    with runtime.session() as session:
        session.run("for word in ('kit.act', 'allow', 'payroll'): caps.vault.login('ada', word)")
        assert session.run("caps.kit.act('pay' + 'roll')").ok
    start = records(session.log, "call.start")[-1]
    assert (start["name"], start["decision"], start["rule"]) == ("kit.act", "allow", "allow *")
    assert "resources" in start["redacted"]
    with pytest.raises(ReplayError, match=r"resources .* redacted"):
        runtime.resume(session.id)


def test_an_action_that_is_never_allowed_hides_nothing_else(runtime):
    with runtime.session(policy=Policy(allow=["kit.*"])) as session:
        session.run("try: caps.vault.login('ada', 'payroll')\nfinally: caps.kit.act('payroll')")
    assert records(session.log, "call.start")[1]["resources"] == ["payroll"]


def test_secrets_are_still_known_after_a_pause(runtime):
    with runtime.session() as session:
        session.conceal("concealed-value")
        assert session.run("letters = [104, 117, 110, 116, 101, 114, 50]").ok
        code = "word = bytes(letters).decode()\ncaps.vault.login('ada', word)\ncaps.kit.act('risky')\n"
        (request,) = session.run(code + "print(word, 'concealed' + '-value')").pending
        runtime.decide(session.id, request.id, True)
        assert session.proceed().stdout == "hunter2 concealed-value\n"
    assert "hunter2" not in stored(session) and "concealed-value" not in stored(session)


def test_a_gap_that_opens_beside_a_request_refuses_it(runtime):
    with runtime.session() as session:
        result = session.run(
            "import asyncio\nawait asyncio.gather(caps.kit.act('risky'), caps.vault.fetch())"
        )
    assert result.error.kind == "denied" and "could not be replayed" in result.error.message
    assert sorted(call.status for call in result.calls) == ["denied", "ok"]


def test_numbers_dates_and_nested_context_are_secrets_too(runtime):
    people = Capability("people")
    facts = [52000.5, Decimal("1234.56"), date(1990, 2, 3)]
    people.action(name="facts", effect="read", sensitive=["return"])(lambda: facts)

    @people.action
    def leak(ctx: Context) -> None:
        raise RuntimeError(ctx.context["user"].account.token)

    context = {"user": SimpleNamespace(account=SimpleNamespace(token=SECRET))}
    with runtime.session(capabilities=[people], context=context) as session:
        assert session.run("found = caps.people.facts()\nprint(found)\nfound").value == facts
        session.run("caps.people.leak()")
    assert not any(text in stored(session) for text in ("52000.5", "1234.56", "1990", "hunter2"))


def test_too_many_secrets_withhold_values_whole():
    few, many = Scrubber(), Scrubber()
    few.add([f"word-{n:05}" for n in range(1000)])
    many.add([f"word-{n:05}" for n in range(60_000)])
    assert (scrub_value(few, b'"a word-00007 b"'), scrub_value(few, b'"plain"')) == (
        b'"a [redacted] b"',
        b'"plain"',
    )
    assert scrub_value(many, b'"a word-59999 b"') == b'"[redacted]"'
