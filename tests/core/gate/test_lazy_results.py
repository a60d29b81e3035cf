"""A generator's body is the handler's work, wherever in the result it is, and whether or not it is async."""

import asyncio
import itertools
import sqlite3
import threading
import time
from collections.abc import AsyncIterator
from pathlib import Path

import pytest

from coderuntime import Capability, Limits, Policy, Runtime

lazy, closed, attempts = Capability("lazy"), threading.Event(), []


def trickle():
    try:
        while True:
            time.sleep(0.01)
            yield 1
    finally:
        closed.set()


@lazy.action(effect="read", timeout=0.1)
def nested():
    return {"rows": trickle()}


@lazy.action(effect="read", timeout=0.1)
async def nested_async():
    return {"rows": trickle()}


@lazy.action(effect="read", timeout=0.1)
async def yielding() -> AsyncIterator[int]:
    try:
        while True:
            await asyncio.sleep(0.01)
            yield 1
    finally:
        closed.set()


@lazy.action(effect="read")
def unhurried():
    return {"rows": trickle()}


@lazy.action(effect="read", timeout=60)
def cursor():
    return {"rows": sqlite3.connect(":memory:").execute("select 1")}  # It works only on this thread.


def flaky():
    attempts.append(1)
    yield len(attempts)
    if len(attempts) == 1:
        raise ConnectionError


@lazy.action(effect="read", retries=1)
def retried():
    return {"rows": flaky()}


@lazy.action(effect="read", retries=1)
async def retried_async():
    return {"rows": flaky()}


@lazy.action(effect="read")
async def pages(count: int, odd: bool = False) -> AsyncIterator[dict[str, Path]]:
    page = {}
    for number in range(count) if count >= 0 else itertools.count():
        page["path"] = object() if odd and number else Path(str(number))
        yield page


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    options = {"policy": Policy(allow=["lazy.*"]), "limits": Limits(value_bytes=100_000)}
    with Runtime([lazy], audit=tmp_path_factory.mktemp("logs"), **options) as runtime:
        yield runtime


@pytest.fixture
def session(runtime):
    closed.clear()
    attempts.clear()
    with runtime.session() as session:
        yield session


@pytest.mark.parametrize("name", ["nested", "nested_async", "yielding"])
def test_the_timeout_ends_it(session, name):
    assert "after its timeout of 0.1 s" in session.call(f"lazy.{name}", {}).error.message
    assert closed.wait(10)


def test_the_end_of_the_run_ends_it(runtime):
    closed.clear()
    with runtime.session(limits=Limits(wall_seconds=0.2)) as session:
        assert not session.call("lazy.unhurried", {}).ok
    assert closed.wait(10)


def test_it_is_read_on_the_handler_s_thread(session):
    assert session.call("lazy.cursor", {}).value == {"rows": [(1,)]}


@pytest.mark.parametrize("name", ["retried", "retried_async"])
def test_it_is_retried(session, name):
    assert session.call(f"lazy.{name}", {}).value == {"rows": [2]}


def test_an_async_generator_gives_a_list(session):
    assert lazy.actions["pages"].signature.endswith("-> list[dict[str, str]]")
    assert session.run("caps.lazy.pages(2)").value == [{"path": "0"}, {"path": "1"}]
    assert (
        "result[1]['path']: a value of type object" in session.run("caps.lazy.pages(2, True)").error.message
    )
    error = session.run("caps.lazy.pages(-1)").error
    assert error.kind == "budget" and "value_bytes" in error.message
