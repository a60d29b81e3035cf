"""Ordinary Python gives CPython's answer, whether or not the worker may open library files."""

import ast
import contextlib
import json
import sys

import pytest
from sessions import EVERYTHING, kit
from worker.cpython import PROGRAMS, WITHOUT_LANDLOCK, CPython, outcome, programs

from coderuntime import Runtime
from coderuntime.worker import allowlist

ORDINARY = programs("ordinary.txt")
RECORDED = [json.loads(line) for line in (PROGRAMS / "language.jsonl").read_bytes().splitlines()]


@pytest.fixture(scope="module", params=[None, WITHOUT_LANDLOCK], ids=["all layers", "no Landlock"])
def runtime(request, tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    with Runtime([kit()], policy=EVERYTHING, audit=logs, _layers=request.param) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def expected():
    with CPython() as cpython:
        return {title: cpython.run(source) for title, source in ORDINARY.items()}


@pytest.mark.parametrize("title", ORDINARY)
def test_a_program_prints_what_cpython_prints(runtime, expected, title):
    assert expected[title][1] is None
    assert outcome(runtime.run(ORDINARY[title])) == expected[title]


def behind_a_call(cell):
    with contextlib.suppress(SyntaxError):
        ast.parse(cell)
        if "__future__" not in cell:
            return f"caps.kit.act('first')\n{cell}"
    return cell


@pytest.mark.parametrize("runtime", [None], ids=["all layers"], indirect=True)
def test_recorded_cases_give_cpythons_value_and_output(runtime):
    """Behind a call with effects, so that they also show the search for mistakes to raise no false alarm."""
    for case in RECORDED:
        with runtime.session() as session:
            results = [session.run(behind_a_call(cell)) for cell in case["cells"]]
        assert [each.error for each in results if each.error] == [], case["id"]
        assert repr(results[-1].value) == case["expect"], case["id"]
        assert "".join(each.stdout for each in results) == case["stdout"], case["id"]


def test_every_allowed_module_that_this_python_has_imports(runtime):
    source = f"""
for name in {sorted((allowlist.STANDARD | allowlist.SINGLE) - {"__future__"})}:
    try:
        exec(f"from {{name}} import *", {{}})
    except ModuleNotFoundError:
        print("absent", name)
"""
    with CPython() as cpython:
        assert outcome(runtime.run(source)) == [cpython.run(source)[0], None]


def test_no_module_hands_on_another_that_it_imports_lazily(runtime):
    source = "import dataclasses, inspect, pathlib\n"
    source += "[hasattr(pathlib, 'shutil'), hasattr(dataclasses, 'copy'), hasattr(inspect, 'tokenize')]"
    assert runtime.run(source).value == [False] * 3
    if sys.version_info >= (3, 15):
        for code in (
            "lazy import socket\nsocket.socket",
            "__lazy_modules__ = ['ssl']\nimport ssl\nssl.SSLError",
        ):
            assert runtime.run(code).error.kind == "restricted"
        assert runtime.run("lazy import os\nos.fork").error.kind == "restricted"
