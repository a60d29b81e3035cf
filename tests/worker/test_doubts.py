"""Which runs the worker suspects of using something that is not on the tape."""

import builtins
import sys
from types import ModuleType

import pytest

from coderuntime.core.wire import frames
from coderuntime.worker.doubts import Doubts

SKILL = "def where(x): return id(x)\ndef through(x): return where(x)\ndef twice(x): return 2 * x"
ADDRESSES = [
    ("f = id", "v = f([])"),
    ("d = {'f': id}", "v = d['f']([])"),
    ("import builtins", "v = builtins.id([])"),
    ("from os import getpid as p", "v = p()"),
    ("def g(x, key=id): return key(x)", "v = g([])"),
    ("class A:\n    @staticmethod\n    def m(x): return id(x)", "v = A.m([])"),
    ("class A:\n    @property\n    def m(self): return id(self)\nall = [A()]", "v = [a.m for a in all]"),
    ("import functools\n@functools.cache\ndef g(n): return id([n])", "v = g(1)"),
    ("import functools\n@functools.lru_cache\ndef g(n): return id(n)\n[*map(g, range(50))]", "v = g(99)"),
    ("def outer(f): return lambda: f([])\ng = outer(id)", "v = g()"),
    ("", "v = eval('id([])')"),
    ("class A: pass", "v = repr(A())"),
    ("", "v = [f'{object()}']"),
    ("from skill import through as t", "v = t([])"),
    ("def g():\n    import skill\n    return skill.where([])", "v = g()"),
    *[("row = (1, None)", "v = hash(row)")] * (sys.version_info < (3, 12)),
]
LIBRARIES = [
    ("uuid", "from uuid import uuid1 as new", "v = new()"),
    ("numpy", "from numpy import datetime64 as D", "v = D('now')"),
    ("numpy", "import numpy as np\na = np.zeros(1, 'M8[s]')", "a[0] = 'now'\nv = a"),
    ("DuckDB", "queries = {'a': 'select random()'}", "v = queries['a']"),
    ("DuckDB", "function = 'random'", "v = f'select {function}()'"),
    ("pyarrow", "import pyarrow.compute as pc", "v = pc.random(1)"),
]
STEADY = [
    ("import types\nrow = types.SimpleNamespace(id=1)", "v = row.id"),
    ("id = 5", "v = [id]"),
    ("import skill", "v = skill.twice(2)"),
    ("import random", "v = hash('text'), random.random(), 'now'"),
    ("class A: __module__ = []\na = A()", "v = [a]"),
]


@pytest.fixture
def last_report(monkeypatch):
    def run(*snippets, views=()):
        main, skill, own = ModuleType("__main__"), ModuleType("skill"), dict(vars(builtins))
        for module in (main, skill):
            module.__builtins__ = own
            monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(SKILL, vars(skill))
        doubts = Doubts(vars(main), dict.fromkeys(views))
        for source in snippets:
            if source is not None:  # Otherwise it stands for a snippet that did not compile.
                doubts.settle()
                doubts.code = compile(source, "<snippet>", "exec")
                exec(doubts.code, vars(main))
            doubts.report(done := frames.Done())
        return done

    return run


@pytest.mark.parametrize(("earlier", "code"), ADDRESSES)
def test_an_address_is_noticed_under_any_name(last_report, earlier, code):
    done = last_report(earlier, code)
    assert done.doubt == "object addresses" and "v" in done.doubted


@pytest.mark.parametrize(("library", "earlier", "code"), LIBRARIES)
def test_so_is_a_librarys_own_source(last_report, library, earlier, code):
    if "import" in earlier:
        pytest.importorskip(library)
    done = last_report(earlier, code, views=[library.lower()])
    assert library in done.doubt and "v" in done.doubted


@pytest.mark.parametrize(("earlier", "code"), STEADY)
def test_these_raise_no_alarm(last_report, earlier, code):
    done = last_report(earlier, code, views=["numpy", "random"])
    assert (done.doubt, done.doubted) == ("", [])


def test_a_package_of_which_nothing_is_known_is_worth_a_checkpoint(last_report):
    assert last_report("from msgspec import json", "v = json.encode(1)", views=["msgspec"]).risk == "some"
    assert last_report("import json", "v = json.dumps(1)", views=["json"]).risk == "low"


def test_a_snippet_that_does_not_compile_clears_no_doubt(last_report):
    assert last_report("v = id([])", None).doubted == ["v"]


def test_each_name_of_a_changed_value_is_doubted(last_report):
    done = last_report("a = b = []\nn = m = 1", "b.append(id(n))")
    assert done.doubted == ["a", "b", "n"]
