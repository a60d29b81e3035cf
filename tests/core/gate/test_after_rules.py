"""Which calls switch on a rule with `after`, and how rules read each kind of resource: live and resumed."""

import time

import pytest
from sessions import EVERYTHING

from coderuntime import Capability, CapabilityError, Context, Deny, Hook, Policy, Resource, Runtime
from coderuntime.capabilities import Files

SENT = []


def withhold(call, result):
    return Deny("not for the model") if result == "withheld" else None


def refuse(call):
    return Deny("no") if call.args.get("how") == "refused by a hook" else None


def vault():
    cap = Capability("vault", "Secrets.")

    def resolve(how: str) -> str:
        if how == "unresolved":
            raise CapabilityError("there is no such thing")
        return how

    @cap.action(effect="read", resource=resolve, errors=(KeyError,))
    def get(ctx: Context, how: str) -> object:
        errors = {"fails": CapabilityError("CANARY"), "declared": KeyError("CANARY"), "bug": OSError()}
        if how in errors:
            raise errors[how]
        if how == "denied on the way":
            ctx.require("vault.get", "refused")
        return object() if how == "cannot cross" else how

    @cap.action(effect="read", timeout=0.2)
    def slow(ctx: Context) -> None:
        ctx.cancelled.wait(10)
        time.sleep(0.01)

    @cap.action(effect="read", names_only=True)
    def names() -> list[str]:
        return ["key"]

    return cap


def mail():
    cap = Capability("mail", "Letters.")

    @cap.action
    def send() -> None:
        SENT.append(True)

    return cap


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    (root / "secrets").mkdir()
    (root / "secrets" / "key").write_text("x = 1\n")
    (root / "secrets" / "binary").write_bytes(b"\xff\xfe\xfd")
    (root / "a.py").write_text("x = 1\n")
    with Runtime(
        [vault(), mail(), Files(root)],
        policy=EVERYTHING | Policy(deny=["vault.get:refused"], ask=["vault.get:unapproved"]),
        hooks=[Hook(before=refuse, after=withhold)],
        audit=tmp_path_factory.mktemp("logs"),
    ) as made:
        yield made


def can_send(runtime, code, decision, after):
    """Whether mail goes out after `code`. The live session and resumed ones must agree."""
    others = ["vault.*", "fs.*"] if decision == "allow" else ["*"]
    policy = Policy(allow=others, rules=[{"decision": decision, "calls": ["mail.*"], "after": [after]}])
    SENT.clear()
    with runtime.session(policy=policy) as session:
        assert session.run(code).calls
        results = [session.call("mail.send")]
    for variables in (True, False):
        with runtime.resume(session.id, variables=variables) as session:
            results.append(session.call("mail.send"))
    assert ([each.error and each.error.kind for each in results], len(SENT)) in (
        ([None] * 3, 3),
        (["denied"] * 3, 0),
    )
    return bool(SENT)


FAILED = ["fails", "declared", "bug", "denied on the way"]
UNSEEN = ["withheld", "cannot cross"]
REFUSED = ["refused", "unapproved", "refused by a hook", "unresolved", 7]


@pytest.mark.parametrize("decision", ["deny", "ask"])
@pytest.mark.parametrize("how", ["works", *FAILED, *UNSEEN])
def test_a_call_that_reached_its_handler_switches_on_a_restriction(runtime, how, decision):
    assert not can_send(runtime, f"caps.vault.get({how!r})", decision, "vault.get")


@pytest.mark.parametrize("how", REFUSED)
def test_a_call_that_never_reached_its_handler_switches_on_nothing(runtime, how):
    assert can_send(runtime, f"caps.vault.get({how!r})", "deny", "vault.get")
    assert not can_send(runtime, f"caps.vault.get({how!r})", "allow", "vault.get")


@pytest.mark.parametrize("how", ["works", *FAILED])
def test_an_allow_rule_waits_for_a_success(runtime, how):
    assert can_send(runtime, f"caps.vault.get({how!r})", "allow", "vault.get") == (how == "works")


@pytest.mark.parametrize("decision", ["deny", "allow"])
def test_a_call_that_timed_out_restricts_and_does_not_permit(runtime, decision):
    assert not can_send(runtime, "caps.vault.slow()", decision, "vault.slow")


def test_an_action_that_shows_only_names_counts_only_where_the_rule_names_it(runtime):
    assert can_send(runtime, "caps.vault.names()", "deny", "vault.*")
    assert not can_send(runtime, "caps.vault.names()", "allow", "vault.*")
    assert not can_send(runtime, "caps.vault.names()", "deny", "vault.names")


@pytest.mark.parametrize(
    "code",
    [
        "caps.fs.list('.')",
        "caps.fs.list('secrets')",
        "caps.fs.glob('**/*')",
        "caps.fs.glob('secrets/key')",
        "caps.fs.search('x', '**/*.py')",
        "caps.fs.read('a.py')",
        "import os; os.listdir('secrets')",
        "import os; list(os.walk('.'))",
        "from pathlib import Path; list(Path('.').rglob('*'))",
    ],
)
def test_listing_names_is_not_reading(runtime, code):
    assert can_send(runtime, code, "deny", "fs.read:secrets/**")


@pytest.mark.parametrize(
    "code",
    [
        "caps.fs.read('secrets/key')",
        "caps.fs.read('secrets/binary')",
        "caps.fs.read.map(['a.py', 'secrets/../secrets/key'])",
        "open('secrets/key').read()",
        "caps.fs.search('x', '**/*')",
        "caps.fs.search('absent', 'secrets/*')",
        "caps.fs.search('x', 'secrets/key')",
    ],
)
def test_reading_or_searching_content_is(runtime, code):
    assert not can_send(runtime, code, "deny", "fs.read:secrets/**")


def store(kind):
    cap = Capability("store", "Things of one kind.")

    def resolve(name: str) -> Resource:
        return Resource(name, kind=kind)

    @cap.action(effect="read", resource=resolve)
    def get(ctx: Context, name: str, also: str = "") -> None:
        if also:
            ctx.require("store.get", also)

    return [cap]


@pytest.mark.parametrize(
    ("kind", "pattern", "matching", "other"),
    [
        ("command", "git push", "/usr/bin/git -C . push origin", "git status"),
        ("url", "https://a.test/admin", "HTTPS://A.test:443/x/../admin", "https://a.test/open"),
        (None, "https://a.test/admin", "HTTPS://A.test:443/x/../admin", "https://a.test/open"),
        ("name", "*:/a.test/*", "queue://a.test/x", "queue://b.test/x"),
        ("path", "secrets/**", "open/../secrets/key", "open/key"),
    ],
)
def test_a_resources_kind_says_how_rules_checks_and_counts_read_it(runtime, kind, pattern, matching, other):
    def kinds(session, *calls):
        results = [session.call("store.get", {"name": name, "also": also}) for name, also in calls]
        return [each.error and each.error.kind for each in results]

    caps = store(kind)
    with runtime.session(capabilities=caps, policy=EVERYTHING | Policy(deny=[f"store.get:{pattern}"])) as one:
        assert kinds(one, (other, other), (matching, ""), (other, matching)) == [None, "denied", "denied"]
    rules = [
        {"decision": "allow", "calls": ["store.get"], "resources": [pattern], "max_calls": 1},
        {"decision": "deny", "calls": ["mail.*"], "after": [f"store.get:{pattern}"]},
    ]
    for first in ((matching, ""), (other, matching)):
        with runtime.session(capabilities=caps, policy=Policy(allow=["*"], rules=rules)) as session:
            assert (kinds(session, (other, "")), session.call("mail.send").ok) == ([None], True)
            assert kinds(session, first) == [None]
        with runtime.resume(session.id, capabilities=caps) as session:
            assert kinds(session, (other, ""), (matching, ""), (other, matching)) == [
                None,
                "denied",
                "denied",
            ]
            assert session.call("mail.send").error.kind == "denied"


@pytest.mark.parametrize(("kind", "opens"), [("path", True), ("name", False), (None, False)])
def test_only_a_path_is_opened_as_a_folder_on_the_way_to_what_is_allowed(runtime, kind, opens):
    with runtime.session(capabilities=store(kind), policy=Policy(allow=["store.get:a/b/*"])) as session:
        assert session.call("store.get", {"name": "a/"}).ok == opens
        assert session.call("store.get", {"name": "c/"}).error.kind == "denied"
