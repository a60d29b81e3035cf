"""The observation of a run that failed says what had already happened."""

import threading

import pytest
from sessions import EVERYTHING, kit

from coderuntime import CallRecord, Capability, Limits, Policy
from coderuntime.api.effects import effects


def record(name, *resources, status="ok", **args):
    return CallRecord(1, name, args, resources, "external", 1, "allow", status=status)


def test_a_failed_run_lists_its_effects_but_not_its_reads_or_refusals(make_runtime):
    runtime = make_runtime([kit()], policy=Policy(allow=["*"], deny=["kit.act:no"]))
    result = runtime.run("caps.kit.echo(1)\nfor n in range(30): caps.kit.act(f'c{n}')\ncaps.kit.act('no')")
    assert result.observation.splitlines()[-2:] == [
        "These calls took effect before the run stopped. Don't repeat them:",
        "  kit.act, 30 calls: c0, c1, c2, ..., c27, c28, c29",
    ]
    assert "PermissionDenied" in result.observation
    assert "took effect" not in runtime.run("caps.kit.echo(1)\n1 / 0").observation
    assert runtime.run("caps.kit.act('a')").observation == "31"


@pytest.mark.parametrize("kind", ["timeout", "cancelled"])
def test_a_stopped_run_lists_what_happened_and_what_is_unknown(make_runtime, kind):
    cap, released = kit(), threading.Event()

    @cap.action(resource="account")
    def pay(account: str) -> None:
        if kind == "cancelled":
            session.cancel()
        released.wait(30)

    limits = Limits(wall_seconds=1 if kind == "timeout" else 30)
    with make_runtime([cap], policy=EVERYTHING, limits=limits).session() as session:
        result = session.run("caps.kit.act('a')\ncaps.kit.pay('acct-7')")
        released.set()
    assert result.error.kind == kind
    assert result.observation.splitlines()[-4:] == [
        "These calls took effect before the run stopped. Don't repeat them:",
        "  kit.act, 1 call: a",
        "These calls may have taken effect. Check before you repeat them:",
        "  kit.pay, 1 call: acct-7",
    ]


def test_the_list_survives_a_flood_of_output_and_a_resume(make_runtime):
    runtime = make_runtime([kit()], policy=EVERYTHING)
    with runtime.session() as session:
        live = session.run("caps.kit.act('a')\nprint('x' * 100_000)\nraise ValueError('y' * 100_000)")
    with runtime.resume(session.id) as resumed:
        for result in (live, resumed.proceed()):
            assert result.observation.endswith("kit.act, 1 call: a")
            assert len(result.observation) <= Limits().observation_chars


def test_a_sensitive_argument_is_not_shown(make_runtime):
    cap = Capability("vault")

    @cap.action(sensitive=["secret"])
    def put(secret: str) -> None:
        pass

    observation = (
        make_runtime([cap], policy=EVERYTHING).run("caps.vault.put('hunter' + '2')\n1 / 0").observation
    )
    assert "vault.put, 1 call" in observation
    assert "hunter2" not in observation


def test_the_list_is_short_whatever_the_run_did():
    one = [record("mail.send", to=n) for n in range(10_000)]
    assert effects(one, 2000).endswith(
        "mail.send, 10,000 calls: to=0, to=1, to=2, ..., to=9997, to=9998, to=9999"
    )
    many = [record(f"api.op{n % 1000}", "https://example.com/a?key=" + "k" * 5000) for n in range(10_000)]
    text = effects([*many, record("pay.charge", status="unknown")], 2000)
    assert len(text) <= 2000
    assert "9,380 calls of 938 other actions" in text
    assert text.endswith("pay.charge, 1 call")
    assert effects(many[:1], 2000).endswith(": https://example.com/a?...")


def test_a_resource_can_not_add_lines_of_its_own():
    assert effects([record("fs.write", "a\n  pay.charge\x1b[2J")], 2000).endswith(r"a\n  pay.charge\x1b[2J")


def test_a_handler_that_raised_may_have_acted(make_runtime):
    cap = kit()

    @cap.action(resource="account")
    def pay(account: str) -> None:
        raise ConnectionError("no receipt")

    runtime = make_runtime([cap], policy=EVERYTHING)
    with runtime.session() as session:
        assert "effect" not in session.run("caps.kit.pay([])").observation
        live = session.run("caps.kit.pay('acct-7')")
    with runtime.resume(session.id) as resumed:
        for result in (live, resumed.proceed()):
            assert result.observation.splitlines()[-2:] == [
                "These calls may have taken effect. Check before you repeat them:",
                "  kit.pay, 1 call: acct-7",
            ]
