"""A yes covers what the approver was shown, and nothing that has changed since."""

import itertools

import pytest
from audit_support import rechain
from sessions import records
from stored_logs import replay

from coderuntime import Approval, Capability, Policy, Runtime
from coderuntime.capabilities import Files

CHANGES = {
    "write": "caps.fs.write('notes', 'new\\n')",
    "open": "with open('notes', 'w') as file: file.write('new\\n')",
    "edit": "caps.fs.edit('notes', 'base', 'new')",
    "delete": "caps.fs.delete('notes')",
    "move onto": "caps.fs.move('other', 'notes')",
}


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    policy = Policy(allow=["*"], ask=["fs.write", "fs.delete", "shop.*"])
    with Runtime(policy=policy, audit=tmp_path_factory.mktemp("logs"), approver="pause") as made:
        yield made


@pytest.fixture
def notes(tmp_path):
    (tmp_path / "other").write_text("other\n")
    (tmp_path / "notes").write_text("base\n")
    return tmp_path / "notes"


def shop(prices, bought):
    """Each preview shows the next of `prices`, or raises it."""
    cap, prices = Capability("shop", "Prices that move."), iter(prices)

    def price() -> str:
        if isinstance(now := next(prices), Exception):
            raise now
        return f"costs {now}"

    @cap.action(preview=price)
    def buy() -> None:
        bought.append(True)

    return [cap]


def answer(runtime, session, result, approved=True):
    runtime.decide(session.id, result.pending[0].id, Approval(approved, "ada"))
    return session.proceed()


@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_changed_during_a_pause_is_asked_about_again(runtime, notes, change):
    with runtime.session(capabilities=[Files(notes.parent)]) as session:
        first = session.run(CHANGES[change])
        notes.write_text("base\nby hand\n")
        second = answer(runtime, session, first)
        assert (second.status, notes.read_text()) == ("paused", "base\nby hand\n")
        assert first.pending[0].preview != second.pending[0].preview
        assert "by hand" in second.pending[0].preview or change == "move onto"
        assert [each for each in runtime.pending() if each.session_id == session.id] == second.pending
        assert answer(runtime, session, second).ok
    assert not notes.exists() or "base" not in notes.read_text()
    assert records(session.log, "call.start")[-1]["approval"]["id"] == second.pending[0].id
    assert replay(session.log).calls >= 1


@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_changed_while_the_approver_thought_is_asked_about_again(runtime, notes, change):
    shown = []

    def approver(request):
        shown.append(request.preview)
        notes.write_text("base\nby hand\n")
        return len(shown) == 1

    result = runtime.run(CHANGES[change], capabilities=[Files(notes.parent)], approver=approver)
    assert (result.error.kind, len(set(shown)), notes.read_text()) == ("denied", 2, "base\nby hand\n")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (None, b"made by hand\n"),
        (None, b""),
        (b"\0\1\2", b"\0\1\3"),
        (b"base\n", b"base\r\n"),
        (b"line\n" * 50_000 + b"a\n", b"line\n" * 50_000 + b"b\n"),
        (b"key = CANARY-one\n", b"key = CANARY-two\n"),
    ],
    ids=["created", "created empty", "binary", "line ends", "past a long diff", "in a secret"],
)
def test_a_change_that_a_diff_hardly_shows_is_not_erased(runtime, tmp_path, before, after):
    if before is not None:
        (tmp_path / "notes").write_bytes(before)
    with runtime.session(capabilities=[Files(tmp_path)]) as session:
        session.conceal("CANARY-one", "CANARY-two")
        first = session.run(CHANGES["write"])
        (tmp_path / "notes").write_bytes(after)
        assert (answer(runtime, session, first).ok, (tmp_path / "notes").read_bytes()) == (False, after)


def test_a_file_that_changed_while_a_later_item_of_a_map_was_asked_about_is_not_erased(runtime, notes):
    def approver(request):
        if request.resources == ("other",):
            notes.write_text("by hand\n")
        return "by hand" not in request.preview

    code = "caps.fs.write.map([('notes', 'new'), ('other', 'new')])"
    runtime.run(code, capabilities=[Files(notes.parent)], approver=approver)
    assert [notes.read_text(), notes.with_name("other").read_text()] == ["by hand\n", "new"]


def test_any_preview_is_checked_again_after_the_later_items_of_a_map_were_asked_about(runtime):
    cap, prices, paid = Capability("shop", "Prices that move."), {"a": 5, "b": 5}, {}

    @cap.action(preview=lambda item: f"costs {prices[item]}")
    def buy(item: str) -> None:
        paid[item] = prices[item]

    def approver(request):
        if request.args["item"] == "b":
            prices["a"] = 500
        return request.preview == "costs 5"

    runtime.run("caps.shop.buy.map('ab')", capabilities=[cap], approver=approver)
    assert set(paid.values()) == {5}


def test_other_arguments_with_the_same_checksum_are_asked_about_again(runtime):
    """A replay compares only a CRC-32, which a snippet can match. Editing its code stands in for that."""
    cap, paid = Capability("shop", "Payments."), []

    @cap.action
    def pay(account: str) -> None:
        paid.append(account)

    def swap(records):
        return [each | {"code": "caps.shop.pay('buckeroo')"} if "code" in each else each for each in records]

    with runtime.session(capabilities=[cap]) as session:
        first = session.run("caps.shop.pay('plumless')")
        rechain(session.log, swap)
        second = answer(runtime, session, first)
    assert ([each.args for each in second.pending], paid) == ([{"account": "buckeroo"}], [])


def test_a_preview_that_is_the_same_is_asked_about_once(runtime):
    bought, shown = [], []
    result = runtime.run(
        "caps.shop.buy()",
        capabilities=shop(itertools.repeat(5), bought),
        approver=lambda request: not shown.append(request.preview),
    )
    assert (result.ok, shown, bought) == (True, ["costs 5"], [True])


def test_a_preview_that_keeps_changing_is_refused_in_the_end(runtime):
    bought = []
    with runtime.session(capabilities=shop(itertools.count(), bought), approver=lambda _: True) as session:
        error = session.run("caps.shop.buy()").error
    assert (error.kind, "changed after each of 3 approvals" in error.message, bought) == ("denied", True, [])
    assert [each["approved"] for each in records(session.log, "approval.decision")] == [True] * 3 + [False]


def test_a_preview_that_keeps_changing_pauses_a_session_three_times_at_most(runtime):
    bought = []
    with runtime.session(capabilities=shop(itertools.count(), bought)) as session:
        result = session.run("caps.shop.buy()")
        for price in (1, 2):
            result = answer(runtime, session, result)
            assert ([each.preview for each in result.pending], bought) == ([f"costs {price}"], [])
        assert (answer(runtime, session, result).error.kind, bought) == ("denied", [])


def test_an_unanswered_request_gives_way_to_one_with_the_true_preview(runtime):
    bought = []
    with runtime.session(capabilities=shop([5, 9, 9], bought)) as session:
        session.run("caps.shop.buy()")
        again = session.proceed()
        assert [each.preview for each in runtime.pending() if each.session_id == session.id] == ["costs 9"]
        assert (answer(runtime, session, again).ok, bought) == (True, [True])


def test_a_refusal_stands_although_the_preview_has_changed(runtime):
    bought = []
    with runtime.session(capabilities=shop(itertools.count(), bought)) as session:
        result = answer(runtime, session, session.run("caps.shop.buy()"), False)
    assert ("ada refused" in result.error.message, bought) == (True, [])
    assert len(records(session.log, "approval.request")) == 1


@pytest.mark.parametrize("approver", ["pause", lambda _: True], ids=["pause", "callback"])
def test_a_preview_that_fails_after_the_yes_stops_the_call(runtime, approver):
    bought = []
    with runtime.session(
        capabilities=shop([5, RuntimeError("CANARY")], bought), approver=approver
    ) as session:
        result = session.run("caps.shop.buy()")
        result = answer(runtime, session, result) if result.pending else result
    assert (result.error.kind, "CANARY" in result.observation, bought) == ("denied", False, [])
    assert [each["status"] for each in records(session.log, "call.end")] == ["denied"]
    assert replay(session.log).calls == 1
