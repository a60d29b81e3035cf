import time
from pathlib import Path

import pytest

from coderuntime import Capability, ConfigError, InvalidCall, Policy


class NotGiven: ...


class Orders:
    def get(self, id: int, expand: str | NotGiven = NotGiven(), *rest) -> "Unimported":  # noqa: B008, F821
        """One order."""
        return {"id": id, "expanded": isinstance(expand, str)}


class Client:
    """Not thread-safe: `most` records how many calls were ever inside at once."""

    version = "1.0"

    def __init__(self):
        self.orders = Orders()
        self.inside = self.most = 0

    def ping(self, n):
        self.inside += 1
        self.most = max(self.most, self.inside)
        time.sleep(0.01)
        self.inside -= 1
        return n

    def drop_everything(self): ...

    def _token(self): ...


def test_only_the_included_methods_are_offered():
    sdk = Capability.from_object(
        "sdk", Client(), include=["ping", "orders.get"], effects={"orders.get": "read"}
    )
    assert {name: each.effect for name, each in sdk.actions.items()} == {
        "ping": "external",
        "orders_get": "read",
    }
    with pytest.raises(TypeError, match="include"):
        Capability.from_object("sdk", Client())


def test_an_sdks_hints_are_used_as_far_as_they_can_be():
    action = Capability.from_object("sdk", Client(), include=["orders.get"]).actions["orders_get"]
    assert action.stub == "caps.sdk.orders_get(id: int, expand: str = ...)\n  One order."
    assert action.invoke(action.bind(["7"], {}), None) == {"id": 7, "expanded": False}
    with pytest.raises(InvalidCall, match="must be str"):
        action.bind([7, 1], {})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"include": []}, "include is empty"),
        ({"include": "ping"}, "list of names"),
        ({"include": ["pong"]}, "Did you mean 'ping'"),
        ({"include": ["_token"]}, "private"),
        ({"include": ["version"]}, "not a method"),
        ({"include": ["ping"], "effects": {"drop_everything": "read"}}, "not offered"),
        ({"include": ["ping"], "concurrency": 0}, "1 or more"),
    ],
)
def test_a_mistake_in_wrapping_an_object_is_refused(options, words):
    with pytest.raises(ConfigError, match=words):
        Capability.from_object("sdk", Client(), **options)


def test_concurrency_one_keeps_calls_to_a_client_apart(make_runtime):
    guarded, open_to_all = Client(), Client()
    capabilities = [
        Capability.from_object("one", guarded, include=["ping"], effects="read", concurrency=1),
        Capability.from_object("many", open_to_all, include=["ping"], effects="read"),
    ]
    runtime = make_runtime(capabilities, policy=Policy(allow=["*"]))
    assert runtime.run("caps.one.ping.map(range(8)) + caps.many.ping.map(range(40))[:1]").value == [
        *range(8),
        0,
    ]
    assert guarded.most == 1 < open_to_all.most


@pytest.mark.parametrize("name", ["my-tools", "class", "_hidden", "a.b", "", None])
def test_a_name_that_a_snippet_could_not_write_is_refused(name):
    with pytest.raises(ConfigError, match="name"):
        Capability(name)


def test_a_second_action_of_one_name_is_refused():
    def get(): ...

    capability = Capability("demo")
    capability.action(get)
    with pytest.raises(ConfigError, match=r"caps\.demo\.get is taken"):
        capability.action(get)
    assert capability.sources == [Path(__file__).resolve()]


def test_a_hook_that_could_not_be_called_is_refused():
    def connect(url): ...

    with pytest.raises(ConfigError, match=r"'connect'.*hook\(\)"):
        Capability("demo").on_start(connect)
