"""The two plugins that make `make test` quick, each run on a few tests of its own."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent
KINDS = """
import pytest
@pytest.fixture
def browser(): raise AssertionError
@pytest.fixture
def visit(browser): pass
@pytest.fixture
def postgres_server(): raise AssertionError
def test_page(visit): pass
def test_database(postgres_server): pass
@pytest.mark.parametrize("store", ["folder", "postgres", "frozen on postgres", "postgresql/logs"])
def test_stores(store): pass
@pytest.mark.slow
def test_sweep(): pass
"""
RUNTIMES = """
import psutil, pytest
from coderuntime import Runtime
from sessions import eventually
servers = []
def use(folder, code="n = 1", **options):
    with Runtime(audit=folder, **options) as runtime, runtime.session() as session:
        servers.append(runtime._shared.pool._server._process)
        runtime.run("1")  # After this, the pool keeps spares.
        return session.run(code)
def test_one_test_never_has_a_server_twice(tmp_path):
    assert use(tmp_path).ok and use(tmp_path).ok and servers[0] is not servers[1]
def test_the_next_has_the_server_but_not_the_worker(tmp_path):
    assert "NameError" in use(tmp_path, "n").error.traceback and servers[2] in servers[:2]
def test_an_idle_server_has_no_workers():
    assert eventually(lambda: not any(psutil.Process(server.pid).children() for server in servers))
def test_other_terms_get_another(tmp_path):
    assert use(tmp_path, isolation="process").ok and servers[3] not in servers[:3]
@pytest.mark.own_servers
def test_its_own_is_the_only_one_and_ends_with_the_runtime(tmp_path):
    assert use(tmp_path).ok and servers[4] not in servers[:4]
    assert [server.returncode for server in servers] == [0] * 5
"""


def run(folder, source, *options):
    (folder / "test_them.py").write_text(source)
    env = {**os.environ, "PYTHONPATH": str(TESTS), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    argv = [sys.executable, "-m", "pytest", "-q", f"--basetemp={folder}/tmp", *options]
    done = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_what_is_slow_or_needs_a_program_is_left_out_and_counted(tmp_path):
    printed = run(tmp_path, KINDS, "-p", "quick_run", "-p", "xdist.plugin", "-n", "2")
    assert "left out: 1 that are slow, 1 that need Chromium, 3 that need PostgreSQL." in printed
    assert "2 passed" in printed


def test_a_server_passes_only_to_a_later_test_on_the_same_terms(tmp_path):
    assert "5 passed" in run(tmp_path, RUNTIMES, "-p", "reused_servers")


def test_no_test_that_security_names_is_marked_slow():
    sources = [text for path in TESTS.rglob("test_*.py") if "mark.slow" in (text := path.read_text())]
    slow = {
        node.name
        for source in sources
        for node in ast.parse(source).body
        if "pytest.mark.slow" in map(ast.unparse, getattr(node, "decorator_list", ()))
    }
    named = set(re.findall(r"`(test_\w+)`", (TESTS.parent / "SECURITY.md").read_text()))
    assert slow and named and slow & named == set()
