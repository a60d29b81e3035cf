"""A replay names each variable that it may have made differently, however the code came by the difference."""

from importlib.util import find_spec

import pytest
from sessions import kit

from coderuntime import Limits, Policy, Runtime

NO_CHECKPOINTS = Limits(checkpoint_mb=0)
CLOCK = "''.join(['select get_cur', 'rent_timestamp()::text'])"
COMMIT = """from dataclasses import dataclass
@dataclass
class Commit:
    id: int
    hash: str
commits = [Commit(1, 'c0ffee')]"""
DUCKDB = pytest.mark.skipif(not find_spec("duckdb"), reason="needs duckdb")


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    imports = [name for name in ("duckdb", "numpy", "idna") if find_spec(name)]
    options = {"policy": Policy(ask=["kit.act"]), "approver": "pause"}
    with Runtime([kit()], imports=imports, audit=tmp_path_factory.mktemp("logs"), **options) as made:
        yield made


def recovery_after(runtime, *snippets, limits=NO_CHECKPOINTS):
    with runtime.session(limits=limits) as session:
        for code in snippets:
            assert (result := session.run(code)).ok, result.observation
    with runtime.resume(session.id) as resumed:
        return resumed.recovery


@pytest.mark.parametrize(
    ("earlier", "code", "uncertain"),
    [
        ("def f(): pass", "v = hash(f)", "v"),
        ("", "v = [*map(hash, [len, int])]", "v"),
        ("a = []\nbox = {'in': (a,)}", "a.append(id(a))", "a box"),
        ("a = []\nbox = [a]", "a.append(id(a))\ndel a", "box"),
        ("a = []\nbox = [a]", "box[0].append(id(0))", "a box"),
        ("class A: pass\nobj = A()", "A.x = id(0)", "A"),
        ("a = []\nf = (lambda own: lambda: own)(a)", "a.append(id(0))", "a f"),
        ("def f(): pass\nv = hash(f)", "w = [v]", "v w"),
        ("def f(): return id([])\nfs = [0] * 3000 + [f]", "v = fs[-1]()", "fs v"),
        ("import idna", "v = idna.encode('a')", "v"),
        ("", "v = __import__('id' + 'na').encode('a')", "v"),
        pytest.param("import duckdb", f"v = duckdb.sql({CLOCK}).fetchall()", "v", marks=DUCKDB),
        pytest.param("import duckdb\nrun = {1: duckdb.sql}", f"v = run[1]({CLOCK}).fetchall()", "run v",
                     marks=DUCKDB),
        ("h = hash", "v = h(len)", "v"),
        ("", "hash = hash(len)", "hash"),
        ("", "id = id(len)", "id"),
        ("a, b = object(), object()", "v = [*{a, b}][0] is a", "a b v"),
        ("", "v = len({object()})", "v"),
        ("hash = 'c0ffee'", "v = hash[:3], str(hash)", ""),
        (COMMIT, "v = [each.hash for each in commits]", ""),
        (COMMIT, "v = {each.id for each in commits}", ""),
        ("import enum\nKind = enum.Enum('Kind', 'a b')", "v = {Kind.a}", ""),
        ("", "v = isinstance({1}, object), str(object)", ""),
        ("import idna, json", "v = json.dumps([1])", ""),
        ("import random\nrows = [*range(5000)]", "v = {random.choice(rows)}", ""),
    ],
)  # fmt: skip
def test_a_replay_names_what_may_differ_and_nothing_else(runtime, earlier, code, uncertain):
    recovery = recovery_after(runtime, "steady = [1]", earlier, code, "later = steady + [2]")
    assert recovery.uncertain == tuple(uncertain.split())


def test_the_base_of_a_changed_view_is_named(runtime):
    pytest.importorskip("numpy")
    setup = "import numpy as np\nwhole, other = np.zeros(4), np.zeros(4)\npart = whole[:2]"
    assert recovery_after(runtime, setup, "part[0] = id(0)").uncertain == ("part", "whole")


def test_after_a_one_shot_run_or_a_pause_the_package_is_named(runtime):
    with runtime.resume(runtime.run("import idna\nv = idna.encode('a')").session_id) as resumed:
        assert resumed.recovery.uncertain == ("v",) and "idna" in resumed.run("v").observation
    paused = runtime.run("import idna\nv = idna.encode('a')\ncaps.kit.act('a')")
    runtime.decide(paused.session_id, paused.pending[0].id, True)
    with runtime.resume(paused.session_id) as resumed:
        assert resumed.proceed().recovery.uncertain == ("v",)


@DUCKDB
def test_a_checkpoint_settles_all_but_what_it_can_neither_hold_nor_check(runtime):
    code = f"import duckdb\ndb = duckdb.connect()\ndb.sql('create table t as ' + {CLOCK})\nn = 1"
    recovery = recovery_after(runtime, code, "rest = (each for each in [n])", limits=Limits())
    assert (recovery.lost, recovery.uncertain) == ((), ("db",))


def test_a_source_that_came_from_a_checkpoint_is_found_too(runtime):
    with runtime.session() as session:
        session.run("fs = [0] * 500 + [lambda: id([])]")
    with runtime.resume(session.id) as resumed:
        [request] = resumed.run("import json\nv = [fs][0][-1]()\ncaps.kit.act('a')").pending
    runtime.decide(session.id, request.id, True)
    with runtime.resume(session.id) as resumed:
        assert "v" in resumed.proceed().recovery.uncertain and resumed.recovery.checkpoint == 1
