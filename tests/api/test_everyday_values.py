"""Values on their whole way: through a real worker, the gate and the log."""

import itertools
import json
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import time, timedelta
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import pandas as pd
import pydantic
import pytest
from sessions import EVERYTHING, kit
from stored_logs import replay

from coderuntime import Capability, ConfigError, Hook, Limits, Policy, Redact, Runtime
from coderuntime.serialize import result_to_json
from coderuntime.worker import crossing, levels

VALUES = [time(9, 30), timedelta(days=-1, seconds=5), 1 + 2j, Fraction(1, 3)]
CLOSED = threading.Event()
desk = Capability("desk")


class Slot(NamedTuple):
    room: str
    lasts: timedelta


@dataclass
class Visit:
    when: Any


class Login(pydantic.BaseModel):
    url: pydantic.HttpUrl
    password: pydantic.SecretStr | None = None


@desk.action(effect="read")
def total(numbers: list[int]) -> int:
    return sum(numbers)


@desk.action(effect="read")
def label(path: Path, key: UUID) -> list[str]:
    return [type(path).__name__, key.hex]


@desk.action(effect="read")
def slots(count: int) -> Iterator[Slot]:
    for number in itertools.count() if count < 0 else range(count):
        yield Slot(f"r{number}", timedelta(minutes=45))


@desk.action(effect="read", timeout=0.05)
def trickle() -> Iterator[int]:
    try:
        while not CLOSED.wait(0.01):
            yield 1
    finally:
        CLOSED.set()


@desk.action(effect="read", errors=KeyError)
def halfway() -> Iterator[int]:
    yield 1
    raise KeyError("gone")


@desk.action(effect="read")
def visits():
    return {"rows": (Visit(object() if number == 3 else number) for number in range(5))}


@desk.action(effect="read")
def login(password: str | None = None) -> Login:
    return Login(url="https://a.test/", password=password and password * 2)


@desk.action(effect="read", sensitive=True)
def vault(keys: Any = None):
    return {"key-of-secret": object()} if keys is None else {"keys": iter(keys)}


@desk.action
def wait(span: timedelta, share: Fraction = Fraction(0), at: time = time(9)) -> timedelta:
    return span


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    options = {"policy": EVERYTHING, "limits": Limits(value_bytes=1 << 20)}
    with Runtime([kit(), desk], audit=tmp_path_factory.mktemp("logs"), **options) as made:
        yield made


def test_they_cross_as_inputs_arguments_results_and_values_and_replay(runtime):
    with runtime.session() as session:
        result = session.run("print(given)\ncaps.kit.echo(given)", inputs={"given": VALUES})
        assert repr(result.value) == repr(VALUES) == result.stdout.strip()
        assert repr(session.call("kit.echo", {"value": VALUES}).value) == repr(VALUES)
        assert session.run("[(s.room, s.lasts.seconds) for s in caps.desk.slots(1)]").value == [("r0", 2700)]
        assert session.run("caps.kit.echo(caps.desk.slots(1)[0])").value.room == "r0"
    assert replay(session.log).calls == 4
    assert json.loads(json.dumps(result_to_json(result)))["value"] == [
        {"$type": "time", "value": "09:30:00"},
        {"$type": "timedelta", "value": "-PT86395S"},
        {"$type": "complex", "value": "1+2j"},
        {"$type": "Fraction", "value": "1/3"},
    ]


@pytest.mark.parametrize(
    "argument",
    [
        "range(4)",
        "{'a': 2, 'b': 4}.values()",
        "numbers=map(int, '123')",
        "caps.desk.total(range(n)) for n in (3, 3)",
        "__import__('collections').deque([6])",
    ],
)
def test_any_run_of_numbers_is_a_list_of_them(runtime, argument):
    assert runtime.run(f"caps.desk.total({argument})").value == 6


def test_a_path_and_a_uuid_fit_their_hints_and_no_number(runtime):
    code = "import pathlib, uuid\np, u = pathlib.Path('a'), uuid.UUID(int=1)\n"
    assert runtime.run(code + "caps.desk.label(p, u)").value == ["PosixPath", UUID(int=1).hex]
    assert runtime.run(code + "caps.desk.total([u])").error.kind == "invalid_call"


def test_a_generator_is_read_once_wherever_it_is_given(runtime):
    assert runtime.run("sum(rows)", inputs={"rows": iter([1, 2])}).value == 3
    with runtime.session() as session:
        assert session.call("desk.total", {"numbers": iter([1, 2])}).value == 3
        assert session.run("caps.desk.vault(iter(['abc']))['keys'] == ['abc']").value is True
    assert '"args":{"numbers":[1,2]}' in session.log.read_text().splitlines()[1]


@pytest.mark.parametrize(
    "code",
    ["caps.desk.total(range(10**12))", "caps.desk.total(iter(int, 1))", "caps.desk.slots(-1)"],
)
def test_what_has_no_end_meets_the_limit(runtime, code):
    error = runtime.run(code).error
    assert error.kind == "budget" and "value_bytes" in error.message


def test_a_handlers_generator_has_its_timeout_and_its_errors(runtime):
    assert "timeout" in runtime.run("caps.desk.trickle()").error.message
    assert CLOSED.wait(10)
    result = runtime.run("caps.desk.halfway()")
    assert (result.error.type, result.calls[0].status) == ("KeyError", "error")


def test_the_last_expression_is_only_looked_at(runtime):
    with runtime.session() as session:
        assert session.run("squares = (n * n for n in range(3))\n[squares]").value is None
        assert session.run("list(squares)").value == [0, 1, 4]
        result = session.run("range(10**12)")
        assert (result.ok, result.value, result.observation) == (True, None, "range(0, 1000000000000)")
        assert session.run("__finish__(n for n in range(2))").value == [0, 1]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("caps.desk.visits()", "result['rows'][3].when: a value of type object can't cross"),
        ("caps.desk.total([1, object()])", "argument numbers[1]: a value of type object can't cross"),
        ("caps.kit.echo(value={'f': [len]})", "argument value['f'][0]: a value of type builtin_function"),
        ("__finish__({'a': len})", "__finish__ takes plain data. answer['a']: a value of type builtin"),
        ("caps.desk.login('hunter')", "result.password: a value of type SecretStr can't cross"),
    ],
)
def test_a_refusal_names_the_place(runtime, code, message):
    assert message in runtime.run(code).error.message


def test_so_does_that_of_an_input_or_a_tool_call(runtime):
    with pytest.raises(ConfigError, match=r"inputs\['v'\]\[0\].when: a value of type object"):
        runtime.run("v", inputs={"v": [Visit(object())]})
    with runtime.session() as session:
        assert "argument value[0]: a value" in session.call("kit.echo", {"value": [object()]}).error.message


def test_a_refusal_gives_no_part_of_a_secret_away(runtime):
    with runtime.session() as session:
        for code in ("vault()", "vault({'key-of-' + 'secret': object()})", "login('hunter')"):
            assert "can't cross" in session.run(f"caps.desk.{code}").error.message
        assert session.run("caps.desk.login()").value == {"url": "https://a.test/", "password": None}
    assert "key-of-secret" not in session.log.read_text() and "hunterhunter" not in session.log.read_text()


def test_a_secret_is_kept_out_of_the_log_even_as_the_name_of_a_field(runtime):
    with runtime.session() as session:
        session.conceal("swordfish99", timedelta(seconds=12345))
        session.run("import collections\ns = 'sword' + 'fish99'\ncollections.namedtuple(s, [s])(1)")
        session.run("import datetime\ndatetime.timedelta(seconds=12340 + 5)")
    assert "swordfish99" not in session.log.read_text() and "PT12345S" not in session.log.read_text()


def test_an_input_for_a_sensitive_parameter_is_a_secret_in_whatever_form_it_comes(runtime):
    with runtime.session() as session:
        assert (
            session.run("len(caps.desk.vault(keys)['keys'])", inputs={"keys": iter(["opensesame"])}).value
            == 1
        )
    assert "opensesame" not in session.log.read_text()


def test_a_hook_can_read_a_generator_without_emptying_it(make_runtime):
    seen, lazy = [], Capability("lazy")
    lazy.action(lambda: {"rows": iter([1, 2])}, name="rows")
    lazy.action(lambda: object(), name="odd")

    def after(call, result):
        return Redact("mended") if call.name == "lazy.odd" else seen.extend(result["rows"])

    runtime = make_runtime([lazy], policy=EVERYTHING, hooks=[Hook(after=after)])
    assert runtime.run("caps.lazy.rows(), caps.lazy.odd()").value == ({"rows": [1, 2]}, "mended")
    assert seen == [1, 2]


def test_conditions_judge_a_span_by_its_seconds_and_a_fraction_exactly(make_runtime):
    args = {"span": {"maximum": 3600}, "share": {"maximum": 0.3}, "at": {"pattern": "^09"}}
    policy = Policy(rules=[{"decision": "allow", "calls": ["desk.wait"], "args": args}])
    with make_runtime([desk], policy=policy).session() as session:

        def allowed(span=1, **more):
            result = session.call("desk.wait", {"span": span, **more})
            assert result.ok or result.error.kind == "denied"
            return result.ok

        assert allowed(timedelta(hours=1)) and allowed(3600) and allowed(share=Fraction(3, 10), at=time(9, 5))
        assert not allowed(timedelta(hours=1, microseconds=1))
        assert not allowed(timedelta.max)
        assert not allowed(share=Fraction(3, 10) + Fraction(1, 3**60))
        assert not allowed(at=time(10))


def test_a_released_log_in_which_these_were_refused_still_replays():
    assert replay(Path(__file__).parents[1] / "fixtures/values/refused.jsonl").calls == 10


@pytest.mark.parametrize("value", [np.timedelta64(1, "s"), np.complex64(1), pd.Timedelta(1)], ids=type)
def test_an_earlier_level_refuses_the_numbers_of_numpy_in_its_own_words(value, monkeypatch):
    monkeypatch.setattr(levels, "current", 2)
    words = "can't cross the sandbox. Convert it first, with astype(), tolist() or str()"
    expected = f'!"a value of type {type(value).__name__} {words}"'
    assert crossing.request([value], {}, 1000, 10).decode() == expected
