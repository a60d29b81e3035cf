import subprocess
import sys

import pytest

from coderuntime import CallRecord, Capability, Context, Policy, Result
from coderuntime.testing import assert_called, assert_denied, assert_not_called, assert_ok


def refund(order, status):
    return CallRecord(1, "shop.refund", {"order": order}, (order,), "external", 1, "allow", status=status)


RESULT = Result("ok", value=3, calls=[refund("a", "ok"), refund("b", "denied"), refund("c", "error")])


def test_assertions_pass_on_what_happened():
    assert assert_ok(RESULT) == 3
    assert assert_called(RESULT, "shop.refund", {"order": "a"}, times=1) is RESULT.calls[0]
    assert_called([RESULT, RESULT], "shop.refund", times=2)
    assert_called(RESULT.calls, "shop.refund", resource="c", status="error")
    assert_denied(RESULT, "shop.refund", resource="b")
    assert_not_called(RESULT, "shop.refund", {"order": "b"})


@pytest.mark.parametrize(
    ("assertion", "options"),
    [
        (assert_called, {"resource": "b"}),
        (assert_called, {"times": 2}),
        (assert_called, {"times": 0}),
        (assert_denied, {}),  # Another refund went ahead.
        (assert_denied, {"resource": "never tried"}),
        (assert_not_called, {"resource": "c"}),  # It failed, but the handler ran.
    ],
)
def test_a_failed_assertion_lists_the_recorded_calls(assertion, options):
    with pytest.raises(AssertionError, match=r"denied: shop\.refund\(order='b'\) on b"):
        assertion(RESULT, "shop.refund", **options)


def test_a_failed_run_is_reported_with_its_observation():
    with pytest.raises(AssertionError, match="line 1: boom"):
        assert_ok(Result("error", observation="line 1: boom"))


@pytest.mark.parametrize(
    ("name", "args"), [("refund", None), ("shop.*", None), ("shop.refund", {"ordr": "a"})]
)
def test_an_assertion_that_could_never_fail_is_an_error(name, args):
    with pytest.raises(ValueError, match=r"capability\.action|'ordr'"):
        assert_not_called(RESULT, name, args)


def test_the_fixture_allows_the_capability_unless_given_a_policy(capability_session):
    me = Capability("me")

    @me.action(effect="read")
    def who(ctx: Context) -> str:
        return f"{ctx.context} of {ctx.labels['team']}"

    session = capability_session(me, labels={"team": "web"}, context="the caller")
    assert assert_ok(session.run("caps.me.who()")) == "the caller of web"
    assert_denied(capability_session(me, policy=Policy()).run("caps.me.who()"), "me.who")


def test_the_module_needs_no_pytest_and_loads_nothing_else_of_ours():
    program = (
        "import sys; sys.modules['pytest'] = None; import coderuntime.testing\n"
        "print(sorted(name for name in sys.modules if name.startswith('coderuntime')))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed == "['coderuntime', 'coderuntime.testing']\n"
