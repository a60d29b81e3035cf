"""What a snippet may look like, what is refused, and how errors read."""

import ast
import asyncio

import pytest

from coderuntime import Capability, Policy, Runtime
from coderuntime.worker.refusals import Restricted
from coderuntime.worker.syntax import LanguagePolicy

meet = Capability("meet")
_barriers = {}


@meet.action(effect="read")
async def pair(room: str, n: int = 0) -> int:
    """Returns only once two calls are in the room together."""
    barrier = _barriers.setdefault(room, asyncio.Barrier(2))
    await asyncio.wait_for(barrier.wait(), 20)
    return n


@meet.action(effect="read")
def echo(n: int) -> int:
    return n


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with Runtime([meet], policy=Policy(allow=["meet.*"]), audit=tmp_path_factory.mktemp("logs")) as runtime:
        yield runtime


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("", None),
        ("# nothing", None),
        ("'only a string'", "only a string"),
        ("```python\nx = 2\nx\n```", 2),
        ("\n  ```py\n  x = 2\n  x\n  ```\n", 2),
        ("~~~\n2\n~~~", 2),
        ("```python\n2", 2),
        ("```python 1 + 1```", 2),
        ("````\n'''\n```\n'''\n````", "\n```\n"),
        ("\ufeffx = 2\r\nx\r\n", 2),
        ("    x = 1\n\n# margin\n    if x:\n        x = 2\n    x", 2),
        ("\tx = 2\n\tx", 2),
        ("    x = '''a\nb\n    c'''\n    x", "a\nb\n    c"),
        ("return 2\n3", 2),
        ("if False: return 1\n2", 2),
        ("for n in range(9):\n  try:\n    if n == 2: return n\n  except BaseException: pass", 2),
        ("from __future__ import annotations\nfrom math import *\nx: Nope = floor(2.5)\nreturn x", 2),
        ("import asyncio\nreturn await asyncio.sleep(0, 2)", 2),
        ("import asyncio\nasync def f(): return 2\nawait f()\nasyncio.run(f()) * await f()", 4),
        ("await 2", 2),
        ("x = 1\nexec('x += 1')\nreturn 'x' in dir() and locals()['x']", 2),
        ("from caps import meet\nimport caps as c\nmeet.echo(1) + c.meet.echo(1)", 2),
        ("+".join(["1"] * 600), 600),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_snippets_run_as_models_write_them(runtime, source, value):
    result = runtime.run(source)
    assert (result.error, result.value) == (None, value)


def test_variables_outlast_a_top_level_return(runtime):
    with runtime.session() as session:
        session.run("import math\nx = 1\ndef f(): return x\nclass C: pass\nreturn [y := 3 for _ in 'a']")
        assert session.run("x = 2\nf(), C.__qualname__, y, math.floor(1.5)").value == (2, "C", 3, 1)


def test_a_top_level_return_is_success_to_a_with_block(runtime):
    source = "class C:\n  def __enter__(s): pass\n  def __exit__(s, *e): print(e[0])\nwith C(): return 1"
    assert runtime.run(source).stdout == "None\n"


@pytest.mark.parametrize(
    "source",
    [
        "await asyncio.gather(caps.meet.pair(R, 0), caps.meet.pair(R, 1))",
        "await asyncio.gather(*[caps.meet.pair(R, n) for n in range(2)])",
        "await asyncio.gather(*(caps.meet.pair(R, n) if R else None for n in range(2)))",
        "await asyncio.gather(*list(caps.meet.pair(R, caps.meet.echo(n)) for n in range(2)))",
        "from asyncio import gather\npair = caps.meet.pair\nawait gather(pair(R, 0), pair(R, 1))",
        "t = asyncio.create_task(caps.meet.pair(R, 0))\nb = await caps.meet.pair(R, 1)\n[await t, b]",
        "await asyncio.gather(*[asyncio.wait_for(caps.meet.pair(R, n), 30) for n in range(2)])",
        "async with asyncio.TaskGroup() as g:\n  ts = [g.create_task(caps.meet.pair(R, n)) for n in (0, 1)]\n"
        "[t.result() for t in ts]",
        "async def f(n): return await caps.meet.pair(R, n)\n"
        "async def main(): return await asyncio.gather(f(0), f(1))\n"
        "asyncio.run(main())",
        "await caps.meet.pair.map([(R, 0), (R, 1)])",
        "await asyncio.gather(caps.meet.pair.aio(R, 0), caps.meet.pair.aio(R, 1))",
    ],
)
def test_awaited_calls_run_at_the_same_time(runtime, source):
    result = runtime.run(f"import asyncio\n{source}", inputs={"R": source})
    assert (result.error, result.value) == (None, [0, 1])


@pytest.mark.parametrize(
    "source",
    [
        "tasks = [caps.meet.echo(n) for n in range(2)]\nawait asyncio.gather(*tasks)",
        "await asyncio.gather(0, asyncio.sleep(0, 1))",
        "[await asyncio.create_task(0), await asyncio.wait_for(caps.meet.echo.map([1])[0], 1)]",
        "def create_task(n): return n\n[create_task(caps.meet.echo(n)) for n in range(2)]",
        "async def f(n): return n + 0\nawait asyncio.gather(*[f(caps.meet.echo(n)) for n in range(2)])",
        "from concurrent.futures import ProcessPoolExecutor as P\nlist(P().map(caps.meet.echo, [0, 1]))",
    ],
)
def test_plain_values_pass_through_and_other_calls_stay_blocking(runtime, source):
    result = runtime.run(f"import asyncio\n{source}")
    assert (result.error, result.value) == (None, [0, 1])


@pytest.mark.parametrize(
    "line",
    [
        "().__class__.__base__.__subclasses__()",
        "object.__subclasses__()",
        "(lambda: 0).__globals__",
        "(lambda: 0).__code__.co_consts",
        "(lambda: 0).__closure__",
        "(n for n in []).gi_frame",
        "error.__traceback__.tb_frame.f_back",
        "__builtins__",
        "f'{print.__globals__}'",
        "'{0.__globals__}'.format(print)",
        "print.__\uff47lobals__",
        "match print:\n  case object(__globals__=found): pass",
    ],
)
def test_the_classic_escapes_are_refused_before_anything_runs(runtime, line):
    result = runtime.run(f"print('ran')\n{line}")
    assert (result.error.kind, result.stdout) == ("restricted", "")
    assert line.splitlines()[-1].strip() in result.error.traceback


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("getattr(lambda: 0, '__glo' + 'bals__')", "globals()"),
        ("setattr(lambda: 0, '__code__', None)", "inspect.signature"),
        ("base = object; base.__subclasses__()", "classes that the snippet defines"),
        ("len.__self__", "methods"),
        ("eval('(lambda: 0).__globals__')", "globals()"),
        ("exec('import socket', {})", "caps.http"),
        ("compile('x.f_back', 'f', 'eval')", "traceback"),
        ("import operator; operator.attrgetter('a.__globals__')", "globals()"),
        ("import aiohttp", "caps.http"),
        ("import ssl", "checks certificates"),
        ("from http import server", "caps.http"),
        ("__import__('pty')", "caps.shell"),
        ("import importlib; importlib.import_module('ctypes')", "standard library"),
        ("from os import fork", "caps.shell"),
        ("import os; os.execv('true', [])", "caps.shell"),
        ("import multiprocessing", ".map"),
        ("import sys; sys.modules", "standard library"),
        ("import sys; sys._getframe()", "standard library"),
        ("import inspect; inspect.currentframe()", "standard library"),
        ("import coderuntime", "standard library"),
        ("import pandas", "standard library"),
        ("import queue, threading; threading.Thread(target=queue.Queue().get).start()", ".map"),
        ("import threading; threading.Event().wait()", ".map"),
    ],
)
def test_a_refusal_quotes_the_line_and_says_what_to_use(runtime, source, advice):
    error = runtime.run(f"x = 1\n{source}").error
    assert (error.kind, error.line) == ("restricted", 2)
    assert advice in error.message
    assert f"line 2: {source}" in error.traceback


def test_a_refused_import_is_caught_under_either_name(runtime):
    for name in ("ImportError", "ModuleNotFoundError"):
        assert runtime.run(f"try: import socket\nexcept {name} as e: n = e.name\nn").value == "socket"


def test_views_lack_private_names_and_imported_modules(runtime):
    source = """import random, json, os.path
[hasattr(random, '_os'), hasattr(json, 'codecs'), hasattr(os.path, 'os')]"""
    assert runtime.run(source).value == [False, False, False]


def test_editing_a_module_reaches_neither_the_worker_nor_another_session(runtime):
    assert runtime.run("import math, base64\nmath.pi = 3\nbase64.b64encode = None\nb'x'").value == b"x"
    assert runtime.run("import math; math.pi > 3").value is True


def test_the_hosts_name_is_not_told(runtime):
    assert runtime.run("import platform; platform.node()").value == "sandbox"


def test_module_attributes_get_cpythons_fast_path(runtime):
    source = """
import dis, math
def f():
    for n in range(1000): math.pi
for _ in range(20): f()
[step.opname for step in dis.get_instructions(f, adaptive=True)]"""
    assert "LOAD_ATTR_MODULE" in runtime.run(source).value


def test_syntax_that_nobody_admitted_is_refused():
    class Novelty(ast.expr):
        pass

    with pytest.raises(Restricted, match="Novelty"):
        LanguagePolicy().visit(ast.Expression(ast.Tuple([Novelty()], ast.Load())))


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("```python\nx = 1\nx +\n```", 3),
        ("x = 1\n  y = 2", 2),
        ("x = 1\nbreak", 2),
        ("class C:\n  return 1", 2),
        ("return 1\nnonlocal x", 2),
        ("yield 1\nreturn 2", None),
        ("'\ud800'", None),
        ("x = 1\0", None),
        ("-" * 100_000 + "1", None),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_syntax_is_kind_syntax(runtime, source, line):
    error = runtime.run(source).error
    assert error.kind == "syntax"
    assert line is None or error.line == line


def test_a_traceback_shows_the_snippets_frames_alone(runtime):
    with runtime.session() as session:
        session.run("import json\ndef load(text):\n    return json.loads(text)")
        error = session.run("x = 1\nload('{')").error
    assert (error.kind, error.type, error.line) == ("exception", "JSONDecodeError", 2)
    assert error.traceback.splitlines()[:-1] == [
        "line 2: load('{')",
        "run 1, line 3, in load: return json.loads(text)",
    ]


def test_a_traceback_that_the_snippet_formats_leaves_out_the_worker(runtime):
    text = runtime.run(
        "import traceback\ntry: open('a')\nexcept OSError: t = traceback.format_exc()\nt"
    ).value
    assert [line for line in text.splitlines() if "File " in line] == [
        '  File "<snippet 1>", line 2, in <module>'
    ]


def test_a_traceback_shows_causes_and_members(runtime):
    source = "try: {}['k']\nexcept KeyError as e: raise ExceptionGroup('g', [OSError('inner'), e]) from e"
    traceback = runtime.run(source).error.traceback
    assert "KeyError: 'k'\nThat caused:" in traceback
    assert "  OSError: inner" in traceback


@pytest.mark.parametrize(
    "source",
    [
        "def f(): g()\ndef g(): f()\nf()",
        "raise ValueError('x' * 10**7)",
        "class E(Exception):\n  def __str__(self): raise self\nraise E",
        "e = ValueError(); e.__cause__ = e; raise e",
        "eval('1 +')",
    ],
)
def test_any_exception_gives_a_short_description(runtime, source):
    error = runtime.run(source).error
    assert error.kind == "exception"
    assert len(error.traceback) < 6000
