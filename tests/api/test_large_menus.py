import gc
import json
import runpy
import shutil
import weakref
from pathlib import Path

import pytest

from coderuntime import Capability, ConfigError, Policy, Runtime
from coderuntime.audit.copying import copy_logs
from coderuntime.audit.erase import erase
from coderuntime.audit.needles import Needles
from coderuntime.audit.removals import Author
from coderuntime.audit.verify import verify_log
from coderuntime.capabilities import Files
from coderuntime.core.gate.menu import Menu
from coderuntime.core.journal.cipher import Secret
from coderuntime.stores.opening import open_store
from coderuntime.worker import areas
from coderuntime.worker.search import Index

SCHEMA = {"properties": {"id": {"type": "string"}}, "required": ["id"]}
ALL = Policy(allow=["*"], deny=["erp.get_invoice_0"])


def erp(done=None):
    names = [f"get_{area}_{n}" for area, count in (("invoice", 150), ("parcel", 100)) for n in range(count)]
    tools = [
        {"name": name, "description": f"Look up the record {name}. " * 3, "parameters": SCHEMA}
        for name in names
    ]
    tools.append(
        {"name": "giveMoneyBack", "description": "Refund a customer's payment.", "parameters": SCHEMA}
    )
    handler = lambda name, args: (done if done is not None else []).append(name) or name  # noqa: E731
    return Capability.from_tools("erp", tools, handler, options={"giveMoneyBack": {"area": "billing"}})


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    done = []
    with Runtime([erp(done)], policy=ALL, audit=tmp_path_factory.mktemp("logs")) as runtime:
        yield runtime, done


def test_the_prompt_and_help_give_an_overview_by_area(shared):
    line = "Areas: invoice (149), parcel (100), billing (1)"
    assert line in shared[0].describe()
    with shared[0].session() as session:
        assert session.run("help(caps.erp)").stdout.startswith(line)
        assert session.run("help(caps.erp, 'parcel')").stdout.count("get_parcel_") == 100
    stated = {f"svc{area}{n}": None for area in ("Alpha", "Beta", "Gamma", "Delta") for n in ("One", "Two")}
    assert areas.overview(stated, 30) == "Areas: alpha, beta and 2 more"


def test_help_finds_an_action_by_words(shared):
    with shared[0].session() as session:
        for call in ("'refunding my payments'", "caps, 'money back'", "caps.erp, 'caps.erp.giveMoneyBack'"):
            assert session.run(f"help({call})").stdout.startswith("caps.erp.giveMoneyBack(id: str)\n  Refund")
        assert session.run("help('get_parcel_7')").stdout.startswith("caps.erp.get_parcel_7(")
        assert session.run("help('zebra')").stdout.startswith("No action matches")


def test_words_are_text_and_never_fts_syntax():
    index = Index({"a.cat": "a.cat()\n  Not near.", "a.dog": "a.dog()\n  查询订单"}, {})
    for query in (
        'cat"',
        "name:cat",
        "cat AND",
        "(cat",
        "-cat",
        "^cat*",
        "cat\0",
        "cat \ud800",
        "NOT",
        "NEAR(",
    ):
        assert index.find(query) == ["a.cat"], query
    assert sorted(index.find("cat NOT dog")) == ["a.cat", "a.dog"]
    assert [index.find(each) for each in ("", '"', "*", "订单")] == [[], [], [], ["a.dog"]]


def test_a_worker_is_told_only_of_the_actions_that_it_uses(shared, monkeypatch):
    (runtime, done), asked, part = shared, [], Menu.part
    monkeypatch.setattr(Menu, "part", lambda menu, name: asked.append(name) or part(menu, name))
    with runtime.session() as session:
        assert session.run("[caps.erp.get_parcel_1(n) for n in 'ab']").value == ["get_parcel_1"] * 2
        assert asked == ["erp.get_parcel_1"]
        done.clear()
        for mistake in ("get_parcel_2(idd='x')", "get_parcels('x')"):
            result = session.run(f"caps.erp.giveMoneyBack('a')\ncaps.erp.{mistake}")
            assert result.error.kind == "invalid_call" and not done
        assert session.run("len(dir(caps.erp))").value == 250
    assert b"Look up" not in part(runtime._shared.menu, "erp.get_invoice_0")


def test_sessions_whose_rules_have_one_shape_share_a_menu(tmp_path):
    by_role = Policy(
        rules=[
            {"decision": "allow", "calls": ["*"], "labels": {"role": "clerk"}, "resources": ["${labels.who}"]}
        ]
    )
    (tmp_path / "root").mkdir()
    with Runtime([erp(), Files(tmp_path / "root")], policy=by_role, audit=tmp_path / "logs") as runtime:

        def menu(who, role="clerk", **rules):
            with runtime.session(labels={"who": who, "role": role}, policy=Policy(**rules)) as session:
                return session._state.menu

        first = menu("a", allow=["erp.get_parcel_*:a"], deny=["fs.read:a"])
        assert (
            menu("b", allow=["erp.get_parcel_*:b"], deny=["fs.read:b"]) is first
            and len(first.actions()) == 100
        )
        assert not menu("a", "guest", allow=["erp.get_parcel_*:a"], deny=["fs.read:a"]).actions()
        assert len(menu("a", allow=["erp.*"], deny=["erp.get_parcel_*"]).actions()) == 151
        with pytest.raises(ConfigError, match="would protect nothing"):
            menu("a", allow=["erp.get_parcel_*:a"], deny=["fs.read:/etc/passwd"])


def test_sessions_whose_own_capabilities_look_alike_share_a_menu_but_not_their_handlers(shared):
    def opened(who, about="Say who.", name="desk", **options):
        own = Capability(name, about)
        own.action(name="who", effect="read")(lambda: who)
        with shared[0].session(capabilities=[own], **options) as session:
            assert session.run(f"caps.{name}.who()").value == who
            menu = session._state.menu
            whole = shared[0]._shared.menu.replacing([own], ALL.narrow(options.get("policy", ALL)))
            for field in (
                "capabilities",
                "entries",
                "offered",
                "sensitive",
                "hooked",
                "protected",
                "outline",
            ):
                assert getattr(menu, field) == getattr(whole, field)
            assert [*session.actions()] == [*whole.actions()] and menu.encoded.data == whole.encoded.data
        return menu.encoded, weakref.ref(own)

    first, kept = opened("ann")
    assert opened("bob")[0] is first
    others = opened("cy", "Tell."), opened("di", name="erp"), opened("ed", policy=Policy(allow=["desk.*"]))
    assert not any(encoded is first for encoded, _ in others)
    gc.collect()
    assert kept() is None


@pytest.mark.parametrize("secret", [None, b"s" * 40], ids=["plain", "encrypted"])
def test_logs_share_a_menu_and_each_outlives_the_others(either_store, secret):
    sealed = {"audit_values": "encrypted", "audit_secret": secret} if secret else {}
    with Runtime([erp()], policy=ALL, audit=either_store, **sealed) as runtime:
        store, fields = open_store(either_store), []
        for name in "abc":
            with runtime.session(id=name) as session:
                assert session.run("help('refund')\nx = caps.erp.get_parcel_1('7')").ok
            fields.append(json.loads(next(store.log(name).lines()))["menu"])
        assert fields[0] == fields[1] == fields[2]
        store.log("a").remove()
        lease = store.log("c").lease()
        digest = fields[0]["$sha256"]
        assert lease.drop_value(digest) > 16_000
        lease.release()
        assert digest not in store.log("c").values() and digest in store.log("b").values()
        with store.log("b").open_value(digest) as file:
            assert (b"Refund" in file.read()) == (secret is None)
        with runtime.resume("b") as session:
            assert session.run("x").value == "get_parcel_1"
        store.log("b").remove()
        if hasattr(store, "database"):
            assert not store.database.execute("SELECT 1 FROM coderuntime_shared WHERE digest = %s", [digest])
        with runtime.session(id="d"):
            assert digest in store.log("d").values()
        store.close()


def test_logs_that_share_a_menu_can_be_copied_and_erased_from(either_store, tmp_path):
    sealed = {"audit_values": "encrypted", "audit_secret": b"s" * 40}
    with Runtime([erp()], policy=ALL, audit=either_store, **sealed) as runtime:
        for name in "ab":
            with runtime.session(id=name) as session:
                assert session.run(f"x = caps.erp.get_parcel_1('canary-{name}')").ok
    store, copy = (open_store(each, Secret.read(b"s" * 40)) for each in (either_store, tmp_path / "copy"))
    assert [each.action for each in copy_logs(store, store.logs(), copy, whole=True)] == ["copied"] * 2

    def erased(logs, text):
        found = erase(logs, Needles([text]), Author(), dry_run=False)
        return sorted((each.session, each.action) for each in found)

    for each in (store, copy):
        assert erased(each.logs(), "canary-a") == [("a", "erased")]
        assert erased([each.log("a")], "Refund a customer") == [("a", "erased")]
        assert erased(each.logs(), "Refund a customer") == [("b", "erased")]
        assert not erased(each.logs(), "Refund a customer")
        assert all(verify_log(log, None).ok for log in each.logs())
    store.close()


def test_a_folder_links_a_menu_but_never_a_damaged_one(shared, tmp_path):
    def opened():
        with shared[0].session() as session:
            session.run("help('refund')\nx = 1")
        digest = json.loads(session.log.read_text().partition("\n")[0])["menu"]["$sha256"]
        return session.log, session.log.with_suffix("") / digest

    (_, first), (log, second) = opened(), opened()
    assert first.samefile(second)
    shutil.copy(log, tmp_path), shutil.copytree(second.parent, tmp_path / log.stem)
    whole = second.read_bytes()
    second.write_bytes(b"damaged")
    assert opened()[1].read_bytes() == whole
    with Runtime([erp()], policy=ALL, audit=tmp_path) as elsewhere, elsewhere.resume(log.stem) as session:
        assert session.run("x").value == 1


def test_help_in_a_released_log_replays_as_it_ran(tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "help", tmp_path / "logs")
    shop = runpy.run_path(str(stored / "make.py"))["SHOP"]
    with (
        Runtime([shop], policy=Policy(allow=["*"]), audit=stored) as runtime,
        runtime.resume("help") as session,
    ):
        assert "2 more match; add words to narrow." in session.run("seen").value
        assert "2 more match less well." in session.run("help('orders refund')").stdout


def test_a_worker_forgets_the_parts_that_it_had_once_the_menu_is_reloaded(tmp_path):
    done = []

    def version(effect, handler):
        (capability := erp()).action(name="settle", effect=effect)(handler)
        return capability

    before, after = version("read", lambda id: id), version("write", lambda id, note="": done.append(note))
    with Runtime([before], policy=ALL, audit=tmp_path) as runtime, runtime.session() as session:
        assert "note" not in session.run("caps.erp.settle(1)\nhelp(caps.erp.settle)").stdout
        runtime.reload(after)
        assert session.run("caps.erp.settle(1)\nmisspelt").error.type == "NameError" and not done
        assert "note" in session.run("help(caps.erp.settle)").stdout
        assert session.run("caps.erp.settle(1, 'a')\ncaps.erp.settle(2, note='b')").ok and done == ["a", "b"]
