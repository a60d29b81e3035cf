"""A request's context reaches handlers, and nothing else."""

import base64
import hashlib
import json

import pytest
from service.serving import ALICE, until
from service.tenants import Team, token

from coderuntime import CapabilityError, Context
from coderuntime.core.journal.cipher import Secret
from coderuntime.service.tokens import Tokens

KEY = "sk-live-canary-5521"
GIVEN = {"context": {"key": KEY}}
PAUSE = "caps.shop.refund('x')\ncaps.shop.use()"


class Bank(Team):
    """`used` lists the contexts that caps.shop.use got, each with its client."""

    def _shop(self):
        shop, self.used = super()._shop(), []

        @shop.action
        def use(ctx: Context, fail: bool = False) -> None:
            self.used.append(ctx.context and (ctx.context.client, ctx.context["key"]))
            if fail:
                raise CapabilityError(f"the bank refused {ctx.context['key']}")

        return shop

    def stored(self, table):
        return [each["context"] for each in self.service.store.database.read(f"SELECT context FROM {table}")]


@pytest.fixture(scope="module")
def shared(tmp_path_factory, new_database):
    with Bank(tmp_path_factory.mktemp("bank"), new_database(), model=True) as bank:
        yield bank


@pytest.fixture
def bank(shared):
    shared.used.clear()
    return shared


def test_a_tasks_context_replaces_its_sessions_for_that_task_alone(bank):
    acme = bank.of("acme")
    session = acme.session(**GIVEN)
    for own in ({}, {"context": {"key": "own", "client": "zeta"}}, {}):
        assert acme.run("caps.shop.use()", session_id=session, **own)["status"] == "done"
    plain = bank.session()
    for own in (GIVEN, {}):
        bank.run("caps.shop.use()", session_id=plain, **own)
    assert bank.used == [("acme", KEY), ("acme", "own"), ("acme", KEY), (None, KEY), None]
    until(lambda: not any(bank.stored("tasks")))
    assert sum(map(bool, bank.stored("sessions"))) == 1
    acme.client.post(f"/api/sessions/{session}/close")
    until(lambda: not any(bank.stored("sessions")))


def test_a_context_outlasts_a_pause_and_is_dropped_when_its_task_has_ended(bank):
    acme = bank.of("acme")
    going_on, cancelled = (acme.run(PAUSE, **GIVEN) for _ in range(2))
    bank.service.store.drop_contexts()
    bank.decide(going_on), acme.cancel(cancelled["task_id"])
    assert acme.wait(going_on["task_id"])["status"] == "done" and bank.used == [("acme", KEY)]
    until(lambda: not any(bank.stored("sessions")))


def test_an_agents_calls_get_it_too_after_a_pause(bank):
    task = bank.of("acme").run(task=f"Do it.\n{PAUSE}", **GIVEN)
    bank.decide(task)
    assert bank.of("acme").wait(task["task_id"])["status"] == "done" and bank.used == [("acme", KEY)]


def test_a_context_is_in_no_reply_log_or_row(bank, capfd):
    acme, body = bank.of("acme"), {"code": "caps.shop.use(fail=True)", **GIVEN}
    posts = [
        acme.client.post("/api/tasks", json=body | more, headers={"Idempotency-Key": "k"})
        for more in (
            {},
            {},
            {"context": {"key": "another"}},
            {"context": [KEY]},
            {"context": {KEY: "x" * 20000}},
        )
    ]
    assert [each.status_code for each in posts] == [201, 201, 409, 422, 422]
    task = acme.wait(posts[0].json()["task_id"])
    assert "the bank refused" in task["result"]["error"]["message"] and bank.used == [("acme", KEY)]
    paused, database = acme.run(PAUSE, **GIVEN), bank.service.store.database
    held = bank.stored("sessions")
    assert any(held)
    seen = [
        *(each.text for each in posts),
        *(acme.client.get(f"/api/tasks/{task['task_id']}{end}").text for end in ("", "/events", "/report")),
        *bank.log(task["session_id"]).lines(),
        *(database.read(f"SELECT * FROM {table}") for table in ("tasks", "sessions")),
        *(base64.b64decode(each) for each in held if each),
        *(path.read_bytes() for path in bank.logs.rglob("*") if path.is_file()),
        *capfd.readouterr(),
    ]
    assert KEY not in repr(seen)
    assert hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest() not in repr(seen)
    acme.cancel(paused["task_id"])


def test_a_long_number_is_kept_out_of_an_error_too(bank):
    task = bank.of("acme").run("caps.shop.use(fail=True)", context={"key": 4111111111111111})
    assert task["result"]["error"]["message"] == "the bank refused [redacted]"
    assert "4111111111111111" not in repr(list(bank.log(task["session_id"]).lines()))


@pytest.mark.parametrize("context", [{"a": [0] * 1000}, json.loads('{"a":' * 20 + "0" + "}" * 20)])
def test_a_context_past_its_limits_is_refused(bank, context):
    refused = bank.client.post("/api/sessions", json={"context": context})
    assert (refused.status_code, "A context may have" in refused.text) == (422, True)


def with_tokens(*held):
    return {"tokens": Tokens(None, [("alice", ALICE)], [("acme", token(each)) for each in held])}


def test_a_context_outlasts_a_restart_and_without_its_key_the_task_does_not_run(tmp_path):
    keyed = {"json": {"code": "1", **GIVEN}, "headers": {"Idempotency-Key": "k"}}
    with Bank(tmp_path, **with_tokens("acme")) as bank:
        kept, lost, cancelled = (bank.of("acme").run(PAUSE, **GIVEN) for _ in range(3))
        first = bank.of("acme").client.post("/api/tasks", **keyed).raise_for_status().json()
    with Bank(tmp_path, **with_tokens("new", "acme")) as bank:
        assert bank.of("new").client.post("/api/tasks", **keyed).json() == first
        bank.decide(kept)
        assert bank.of("new").wait(kept["task_id"])["status"] == "done" and bank.used == [("acme", KEY)]
    with Bank(tmp_path, **with_tokens("new")) as bank:
        bank.decide(lost)
        assert "context can't be read" in bank.of("new").wait(lost["task_id"])["error"]
        assert bank.of("new").cancel(cancelled["task_id"]).json()["status"] == "cancelled"
        assert bank.used == bank.effects == []


def test_a_context_is_kept_for_staged_changes_which_without_it_can_only_be_discarded(tmp_path):
    with Bank(tmp_path, staged=True, **with_tokens("acme")) as bank:
        path = f"/api/sessions/{bank.of('acme').run('caps.fs.write(str(1), str(2))', **GIVEN)['session_id']}"
        bank.service.store.drop_contexts()
    with Bank(tmp_path, staged=True, **with_tokens("new")) as bank:
        seen = {"digest": bank.alice.get(f"{path}/changes").json()["digest"]}
        assert "context can't be read" in bank.alice.post(f"{path}/commit", json=seen).text
        assert bank.alice.post(f"{path}/discard").is_success and not any(bank.root.iterdir())
        until(lambda: not any(bank.stored("sessions")))


def test_with_a_secret_a_context_outlasts_a_change_of_token(tmp_path):
    with Bank(tmp_path, secret=Secret.read(b"s" * 32), **with_tokens("acme")) as bank:
        session = bank.of("acme").session(**GIVEN)
    with Bank(tmp_path, secret=Secret.read(b"s" * 32), **with_tokens("new")) as bank:
        bank.of("new").run("caps.shop.use()", session_id=session)
        assert bank.used == [("acme", KEY)]
