"""A mistake that is certain stops a snippet before its first effect, and nothing else does."""

import builtins
import contextlib
import importlib.util
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sessions import EVERYTHING, kit

from coderuntime import Capability, Policy, Runtime
from coderuntime.audit.replay import replay
from coderuntime.capabilities import Files
from coderuntime.core.journal.folder import LogFile

ACT = "caps.kit.act('first')\n"
EFFECTS = []


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    cap = kit(EFFECTS)

    @cap.action
    def never(what: str) -> None:
        EFFECTS.append(what)

    schema = {"type": "object", "properties": {"from": {"type": "string"}}, "required": ["from"]}
    tools = Capability.from_tools("tools", [{"name": "go", "inputSchema": schema}], lambda name, args: None)
    policy = Policy(allow=["*"], deny=["kit.never"])
    with Runtime([cap, tools], policy=policy, audit=tmp_path_factory.mktemp("logs")) as runtime:
        yield runtime


@pytest.fixture(autouse=True)
def no_effects_yet():
    EFFECTS.clear()


@pytest.mark.parametrize(
    ("rest", "line", "kind", "words"),
    [
        ("print(totl)", 2, "exception", "name 'totl' is not defined"),
        ("x = 1\n\nprint(f'{x}{y.real}')", 4, "exception", "'y'"),
        ("print(x)\nx = 1", 2, "exception", "'x'"),
        ("total += 1", 2, "exception", "'total'"),
        ("[x for x in range(3)]\nx", 3, "exception", "'x'"),
        ("def f():\n    x = 1\nx", 4, "exception", "'x'"),
        ("for x in rws: pass", 2, "exception", "'rws'"),
        ("json.dumps(1)", 2, "exception", "Add `import json`."),
        ("kit.echo(1)", 2, "exception", "Write caps.kit."),
        ("return totl", 2, "exception", "'totl'"),
        ("import sys\nsys.exit(cde)", 3, "exception", "'cde'"),
        ("__finish__(reslt)", 2, "exception", "'reslt'"),
        ("if __name__ == '__main__':\n    main()", 3, "exception", "'main'"),
        ("with open('/tmp/a', 'w') as f:\n    f.write(txt)", 3, "exception", "'txt'"),
        ("def main(a):\n    b = a\n    return b + c\nmain(1)", 4, "exception", "line 5: main(1)"),
        ("import asyncio\nasync def main():\n    c\nasyncio.run(main())", 4, "exception", "in main"),
        ("import json, socket", 2, "restricted", "socket is not available"),
        ("from nowhere.at import all", 2, "restricted", "nowhere.at is not available"),
        ("from os import getcwd, fork", 2, "restricted", "os.fork is not available"),
        ("caps.kit.ac('a')", 2, "invalid_call", "Try caps.kit.act"),
        ("caps.nothing.here()", 2, "invalid_call", "there is no action nothing.here"),
        ("caps.act('a')", 2, "invalid_call", "Try caps.kit.act"),
        ("caps.kit.ac.map(['a'])", 2, "invalid_call", "there is no action kit.ac"),
        ("caps.kit.ac.map(['a'], concurrency=1)", 2, "invalid_call", "there is no action kit.ac"),
        ("await caps.kit.ac('a')", 2, "invalid_call", "there is no action kit.ac"),
        ("caps.kit.act()", 2, "invalid_call", "argument 'what' is missing. Signature: caps.kit.act("),
        ("caps.kit.act('a', 1, 2)", 2, "invalid_call", "2 positional arguments at most"),
        ("caps.kit.act('a', what='b')", 2, "invalid_call", "given twice"),
        ("caps.kit.echo(valu=1)", 2, "invalid_call", "there is no argument 'valu'"),
        ("caps.tools.go()", 2, "invalid_call", "argument 'from_' is missing"),
    ],
)
def test_a_certain_mistake_stops_the_run_before_its_first_effect(runtime, rest, line, kind, words):
    result = runtime.run(ACT + rest)
    assert (EFFECTS, result.calls) == ([], [])
    assert (result.error.kind, result.error.line) == (kind, line)
    assert words in result.observation
    assert "Nothing took effect" in result.error.message
    assert result.observation.count("Nothing took effect") == 1


@pytest.mark.parametrize(
    "start",
    [
        "for n in range(30): caps.kit.act(str(n))",
        "caps.kit.act.map(['a', 'b'])",
        "await caps.kit.act('a')",
        "import asyncio\nawait asyncio.gather(caps.kit.act('a'), caps.kit.act('b'))",
        "def send(): caps.kit.act('a')\nsend()",
        "from caps import kit\nkit.act('a')",
        "import sys\nif not caps.kit.echo(1): sys.exit()\ncaps.kit.act('a')",
        "while True:\n    try: caps.kit.act('a'); break\n    except: print('caught')",
        "try: caps.kit.act('a')\nexcept (ValueError, BaseException): print('caught')",
        "import contextlib\nfor n in 1, 2:\n    with contextlib.suppress(BaseException): caps.kit.act('a')",
        "try: caps.kit.act('a')\nfinally: caps.kit.act('b')",
        "import threading\nthreading.Thread(target=caps.kit.act, args=['a']).start()",
    ],
)
def test_however_the_first_effect_is_made_it_does_not_happen(runtime, start):
    result = runtime.run(f"{start}\nprint(totl)")
    assert (EFFECTS, result.stdout, result.stderr) == ([], "", "")
    assert (result.error.type, result.error.line) == ("NameError", start.count("\n") + 2)


def test_a_function_is_followed_from_where_it_has_got_to(runtime):
    code = "def main(rows):\n    if not rows: return\n    caps.kit.act('a')\n    print(totl)\nmain([1])"
    assert (runtime.run(code).error.line, EFFECTS) == (4, [])


@pytest.mark.parametrize(
    "rest",
    [
        "if False: typo",
        "for x in []: typo",
        "1 or typo\n0 and typo\n1 if 1 else typo\n2 < 1 < typo\nassert 1, typo",
        "[typo for x in []]\nlambda: typo\ndef f(): typo",
        "try: typo\nexcept NameError: pass",
        "try: import socket\nexcept ImportError: pass",
        "try: caps.kit.ac()\nexcept InvalidCall: pass",
        "import contextlib\nwith contextlib.suppress(NameError): typo",
        "for x in [1]: y = x\nx, y",
        "print(y := 1, {1: (z := 2), z: y})",
        "[(y := x) for x in [1]]\ny",
        "match [1, 2]:\n    case [a, *b]: pass\na, b",
        "def f():\n    global y\n    y = 1\nf()\ny",
        "exec('y = 1')\ny",
        "globals()['y'] = 1\ny",
        "vars()['y'] = 1\ny",
        "from math import *\ntau",
        "import builtins\nbuiltins.y = 1\ny",
        "import __main__\n__main__.y = 1\ny",
        "from unittest import mock\nmock.patch('builtins.y', 1, create=True).start()\ny",
        "return\ntypo",
        "if 1: return 2\ntypo",
        "import sys\nsys.exit()\ntypo",
        "from sys import exit as bye\nbye()\ntypo",
        "raise SystemExit\ntypo",
        "import unittest\nunittest.main(argv=['', '--help'])\ntypo",
        "__finish__(1)\ntypo",
        "def f(): quit()\nf()\ntypo",
        "def f():\n    return\n    typo\nf()",
        "def f():\n    yield\n    typo\nf()",
        "async def f(): typo\nf().close()",
        "def f(): typo\ndef f(): pass\nf()",
        "@lambda f: int\ndef f(): typo\nf()",
        "def f(caps): caps.real.conjugate()\nf(1)",
        "__name__ = 'other'\nif __name__ == '__main__': typo",
        "caps = 1\ncaps.real.conjugate()",
        "caps.kit.ac = int\ncaps.kit.ac()",
        "caps.kit.echo(*[], **{})\ncaps.tools.go(from_='a')\ncaps.tools.go(**{'from': 'a'})",
        "caps.kit.ac.map([])\ncaps.kit.ac.map([1], return_exceptions=True)",
        "import asyncio\nawait asyncio.gather(caps.kit.ac(), return_exceptions=True)",
        "from __main__ import __name__ as name",
    ],
)
def test_a_snippet_that_can_succeed_is_not_stopped(runtime, rest):
    result = runtime.run(ACT + rest)
    assert (result.error, EFFECTS) == (None, ["first"])


@pytest.mark.parametrize(
    ("earlier", "rest"),
    [
        ("y = 1", "y"),
        ("def init():\n    global y\n    y = 1", "init()\ny"),
        ("class A:\n    def __init__(self): globals()['y'] = 1", "A()\ny"),
        ("g = globals()", "g['y'] = 1\ny"),
        ("import builtins as b", "b.y = 1\ny"),
        ("def answer(x): __finish__(x)\ndef done(): answer(1)", "done()\ntypo"),
        ("import sys\ntable = {'q': sys.exit}", "table['q']()\ntypo"),
        ("class Done(SystemExit): pass\ndef stop(): raise Done", "stop()\ntypo"),
        ("def swap():\n    global k\n    k = 1\nk = caps.kit", "swap()\nk.conjugate()"),
    ],
)
def test_what_earlier_runs_defined_is_taken_into_account(runtime, earlier, rest):
    with runtime.session() as session:
        assert session.run(earlier).ok
        assert (session.run(ACT + rest).error, EFFECTS) == (None, ["first"])


def test_a_name_that_was_used_and_then_deleted_is_no_mistake(runtime):
    assert runtime.run("y; del y; caps.kit.act('a')", inputs={"y": 1}).ok


def test_a_run_that_only_reads_fails_where_it_always_did(runtime):
    result = runtime.run("print(caps.kit.echo(1))\ntotl")
    assert result.observation == "1\nline 2: totl\nNameError: name 'totl' is not defined"


def test_a_call_that_the_gate_refuses_still_reaches_it_and_the_log(runtime):
    first = runtime.run("caps.kit.act(wat='a')\ntotl")
    assert [(call.name, call.status) for call in first.calls] == [("kit.act", "invalid")]
    denied = runtime.run(ACT + "caps.kit.never('a')")
    assert (denied.error.kind, [call.status for call in denied.calls]) == ("denied", ["ok", "denied"])


def test_the_session_keeps_its_variables_and_replays(runtime):
    with runtime.session() as session:
        result = session.run(f"rows = caps.kit.echo([1])\n{ACT}totl")
        assert not result.state_lost
        assert session.run(f"{ACT}rows").value == [1]
    assert replay(LogFile(session.log)).partial == 0
    with runtime.resume(session.id) as resumed:
        assert resumed.run("rows").value == [1]
    assert EFFECTS == ["first"]


@pytest.mark.parametrize(
    "write",
    [
        "with open('a.txt', 'w') as f: f.write('x')",
        "f = open('a.txt', 'w'); f.write('x')",
        "open('a.txt', 'w').write('x')",
        "import os; os.mkdir('a')",
    ],
)
def test_a_file_is_not_written_then_or_later(runtime, tmp_path, write):
    with runtime.session(capabilities=[Files(tmp_path)]) as session:
        result = session.run(f"{write}\ntotl")
        assert (result.error.type, result.stderr) == ("NameError", "")
        assert "Nothing took effect" in result.observation
        assert session.run("f = None").ok
    assert list(tmp_path.iterdir()) == []


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    imports = [name for name in ("duckdb", "pyarrow") if importlib.util.find_spec(name)]
    with Runtime(
        [kit()], policy=EVERYTHING, imports=imports, audit=tmp_path_factory.mktemp("logs")
    ) as runtime:
        if not runtime.native:
            pytest.skip("this kernel has no native files")
        yield runtime


@pytest.mark.parametrize("library", ["sqlite3", "duckdb"])
@pytest.mark.parametrize("ending", ["", "db.close()", "import os; os.listdir()", "caps.kit.act('a')"])
def test_a_row_is_inserted_once_when_the_corrected_snippet_runs(native, tmp_path, library, ending):
    connect = pytest.importorskip(library).connect
    with contextlib.closing(connect(str(tmp_path / "a.db"))) as db:
        db.execute("create table t(n int)")
    before = (tmp_path / "a.db").read_bytes()
    insert = f"import {library}\ndb = {library}.connect('a.db')\n"
    insert += "db.execute('insert into t values (1)')\ndb.commit()"
    with native.session(capabilities=[Files(tmp_path)]) as session:
        said = session.run(f"{insert}\n{ending}\ntotl").observation
        assert "Nothing took effect" in said and ("a.db were dropped" in said) == (ending != "db.close()")
        assert session.run("1").ok and (tmp_path / "a.db").read_bytes() == before
        assert session.run(insert).ok
    with contextlib.closing(connect(str(tmp_path / "a.db"))) as db:
        assert db.execute("select n from t").fetchall() == [(1,)]


def test_a_connection_that_stays_open_never_writes_what_a_stopped_run_inserted(native, tmp_path):
    insert = "db.execute('insert into t values (1)')\ndb.commit()\n"
    with native.session(capabilities=[Files(tmp_path)]) as session:
        assert session.run("import sqlite3\ndb = sqlite3.connect('a.db')\ndb.execute('create table t(n)')").ok
        assert "Nothing took effect" in session.run(insert + "totl").observation
        assert "open it again" in session.run(insert).observation
        assert session.run(
            f"db = sqlite3.connect('a.db')\n{insert}[*db.execute('select n from t')]"
        ).value == [(1,)]


def test_a_parquet_file_is_not_written_then_or_later(native, tmp_path):
    pytest.importorskip("pyarrow")
    write = "import pyarrow as pa, pyarrow.parquet as pq\npq.write_table(pa.table({'n': [1]}), 'a.parquet')\n"
    with native.session(capabilities=[Files(tmp_path)]) as session:
        assert "Nothing took effect" in session.run(write + "totl").observation
        assert session.run("1").ok and list(tmp_path.iterdir()) == []
        assert session.run(write).ok and (tmp_path / "a.parquet").exists()


def test_an_import_is_no_mistake_if_the_workspace_could_supply_it(runtime, tmp_path):
    files = [Files(tmp_path)]
    assert (
        runtime.run("caps.fs.write('made.py', 'x = 1')\nimport made\nmade.x", capabilities=files).value == 1
    )
    assert runtime.run("caps.fs.write('socket.py', '')\nimport socket", capabilities=files).calls == []


NAMES = st.sampled_from("abc")
CALLS = st.sampled_from(["caps.kit.act('x')", "caps.kit.act()", "caps.kit.ac('x')", "f()", "g()"])
EXPRESSIONS = st.recursive(
    NAMES | CALLS | st.sampled_from(["0", "1", "1", "[]"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            [
                "({0} or {1})",
                "({0} and {1})",
                "({0} if {1} else 1)",
                "({2} := {0})",
                "[{0}, {1}]",
                "(lambda: {0})",
            ]
        ),
        inner,
        inner,
        NAMES,
    ),
    max_leaves=3,
)
SIMPLE = st.builds(
    str.format,
    st.sampled_from(
        [*["{1} = {0}"] * 4, "{0}", "del {1}", "import math as {1}", "import socket",
         "exec('{1} = 1', globals())", "exit()", "[{1} for {1} in [1]]"]
    ),
    EXPRESSIONS,
    NAMES,
)  # fmt: skip
BLOCKS = [
    "if {0}:\n{2}", "for {1} in [1] * bool({0}):\n{2}", "try:\n{2}\nexcept Exception as {1}: pass",
    "def f():\n{2}", "def g():\n    global {1}\n{2}", "def f():\n    if {0}: return\n{2}", "class K:\n{2}",
]  # fmt: skip


def indented(statements):
    return "    " + "\n".join(statements).replace("\n", "\n    ")


STATEMENTS = st.recursive(
    SIMPLE,
    lambda inner: st.builds(
        str.format,
        st.sampled_from(BLOCKS),
        EXPRESSIONS,
        NAMES,
        st.lists(inner, min_size=1, max_size=2).map(indented),
    ),
    max_leaves=4,
)


def succeeds_in_cpython(*runs):
    def refuse_socket(name, *rest):
        return builtins.__import__("no such module" if name == "socket" else name, *rest)

    names = vars(builtins) | {"__import__": refuse_socket, "exit": sys.exit}
    names["caps"] = SimpleNamespace(kit=SimpleNamespace(act=lambda what: 1))
    variables = {"__builtins__": names, "__name__": "__main__"}
    try:
        for code in runs:
            with contextlib.suppress(SystemExit):
                exec(code, variables)
    except Exception:
        return False
    return True


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@given(st.lists(STATEMENTS, min_size=4, max_size=8))
def test_no_generated_program_that_cpython_can_run_is_stopped(runtime, statements):
    """Few programs succeed by chance, so a statement is kept only if the program still does."""
    earlier, code = "", ACT
    with runtime.session() as session:
        for at, statement in enumerate(statements):
            if at == 2:
                assert session.run(code).ok
                earlier, code = code, ACT
            if succeeds_in_cpython(earlier, f"{code}{statement}\n"):
                code += f"{statement}\n"
        assert session.run(code).error is None
