"""A session outlives a change to the actions that it called, or the error says what changed."""

import enum
from typing import Annotated

import pytest
from inline_command import command

from coderuntime import Capability, Policy, ReplayError, Runtime

POLICY = Policy(allow=["crm.*"], ask=["crm.refund"])
paid = []


class Speed(enum.Enum):
    SLOW = "slow"


def find(id: int, *, limit: int = 5) -> int:
    return id


def refund(id: int, amount: int = 10) -> int:
    paid.append(amount)
    return amount


def crm(find=find, refund=refund, finding="read", **options):
    capability = Capability("crm", "Customers.")
    if find is not None:
        capability.action(name="find", effect=finding)(find)
    capability.action(name="refund", **options)(refund)
    return capability


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with Runtime([crm()], policy=POLICY, audit=tmp_path_factory.mktemp("logs"), approver="pause") as runtime:
        yield runtime


@pytest.fixture
def approved(runtime):
    """The id of a session whose refund was approved before the deploy."""
    paid.clear()
    runtime.reload(crm())
    with runtime.session() as session:
        session.run("id_ = caps.crm.find(7)")
        [request] = session.run("caps.crm.refund(id_)").pending
    runtime.decide(session.id, request.id, True)
    return session.id


def reworded(id: Annotated[int, "The customer."], *, limit: int = 5) -> int:
    """Other words."""


def longer(
    id: int, archived: bool = False, *, first: str = "", limit: int = 5, speed: Speed = Speed.SLOW
) -> int: ...
def retyped(id: str, *, limit: int = 5) -> int: ...
def stricter(id: int, shop: str, *, limit: int = 5) -> int: ...
def redefaulted(id: int, *, limit: int = 6) -> int: ...
def shifted(archived: bool = False, id: int = 0, *, limit: int = 5) -> int: ...


@pytest.mark.parametrize("newer", [reworded, longer])
def test_a_compatible_change_keeps_the_session_and_its_approval(runtime, approved, newer):
    capability = crm(newer)
    capability.action(name="another")(retyped)
    runtime.reload(capability)
    with runtime.resume(approved) as session:
        assert (session.proceed().value, paid) == (10, [10])


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"find": retyped}, r"It was .*find\(id: int, .* and is .*find\(id: str, "),
        ({"find": stricter}, r"and is .*shop: str"),
        ({"find": redefaulted}, r"limit: int = 5.* and is .*limit: int = 6"),
        ({"find": shifted}, r"and is .*find\(archived"),
        ({"finding": "write"}, "had the effect read, and now has write"),
        ({"find": None}, "is not among the capabilities"),
    ],
)
def test_an_incompatible_change_is_named_and_the_operator_can_go_on(runtime, approved, change, said):
    runtime.reload(crm(**change))
    with pytest.raises(ReplayError, match=rf"crm\.find, .*{said}.*accept_changes=True"):
        runtime.resume(approved)
    with runtime.resume(approved, accept_changes=True) as session:
        assert (session.proceed().value, session.run("id_").value, paid) == (10, 7, [10])
    runtime.resume(approved).close()  # Once is enough.


def dearer(id: int, amount: int = 500) -> int:
    return refund(id, amount)


def with_fee(id: int, amount: int = 10, fee: int = 1) -> int:
    return refund(id, amount + fee)


@pytest.mark.parametrize(
    ("change", "amount"),
    [
        ({"refund": dearer}, 500),
        ({"refund": with_fee}, 11),
        ({"resource": "id"}, 10),
        ({"effect": "read"}, 10),
    ],
)
def test_an_approval_does_not_carry_over_to_a_call_that_means_something_else(
    runtime, approved, change, amount
):
    runtime.reload(crm(**change))
    runtime.resume(approved, accept_changes=True).close()  # The log now has the new signatures too.
    with runtime.resume(approved) as session:
        [again] = session.proceed().pending
        assert not paid
        runtime.decide(approved, again.id, True)
        assert (session.proceed().value, paid) == (amount, [amount])


def test_a_parameter_that_is_declared_as_added_keeps_the_approval(runtime, approved):
    runtime.reload(crm(refund=with_fee, added="fee"))
    with runtime.resume(approved) as session:
        assert session.proceed().value == 11


def test_a_conversation_can_accept_changes(runtime):
    runtime.reload(crm())
    with runtime.conversation("c1") as session:
        session.run("x = caps.crm.find(3)")
    with Runtime([crm(retyped)], policy=POLICY, audit=runtime.audit) as deployed:
        with pytest.raises(ReplayError, match="accept_changes"), deployed.conversation("c1"):
            pass
        with deployed.conversation("c1", accept_changes=True) as session:
            assert session.run("x").value == 3


def test_the_command_line_can_accept_changes(runtime, approved, tmp_path):
    source = (
        "from coderuntime import Capability\ncrm = Capability('crm', 'Customers.')\n"
        "@crm.action()\ndef refund(id: int, amount: int = 10) -> int: return 99\n"
    )
    (tmp_path / "newer.py").write_text(source)
    argv = [
        "resume",
        approved,
        "--audit",
        runtime.audit,
        "--capability",
        tmp_path / "newer.py",
        "--ask",
        "crm.refund",
    ]
    refused, accepted = command(*argv), command(*argv, "--accept-changes")
    assert refused.status != 0 and "crm.find" in refused.err and "--accept-changes" in refused.err
    assert (accepted.status, accepted.out.strip()) == (0, "99")
