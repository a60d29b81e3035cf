import contextlib
import os

import pytest
from agent.model_server import ModelServer

from coderuntime import Capability


@pytest.fixture(autouse=True)
def no_real_keys(monkeypatch):
    for name in list(os.environ):
        if name.endswith(("_API_KEY", "_AUTH_TOKEN")):
            monkeypatch.delenv(name)


@pytest.fixture
def serve():
    """Start a loopback model server that gives these replies in order."""
    with contextlib.ExitStack() as stack:
        yield lambda *script: stack.enter_context(ModelServer(script))


class Shop(Capability):
    """A capability whose effects can be counted."""

    def __init__(self):
        super().__init__("shop", "Orders.")
        self.refunded = []

        @self.action(effect="read", resource="order")
        def total(order: str) -> int:
            """What an order cost."""
            return 10 * len(order)

        @self.action(resource="order")
        def refund(order: str, amount: int = 1) -> str:
            """Pay money back."""
            self.refunded.append(order)
            return f"refunded {amount}"

        @self.action(sensitive=["password"])
        def login(password: str) -> bool:
            """Sign in."""
            return True

        @self.action()
        def close() -> None:
            """Shut the shop."""
            self.refunded.append("closed")


@pytest.fixture(scope="session")
def shared_runtime(tmp_path_factory):
    from coderuntime import Policy, Runtime

    policy = Policy(
        allow=["shop.total", "shop.refund", "shop.login"],
        ask=["shop.refund:big*"],
        deny=["shop.refund:locked*"],
    )
    with Runtime([Shop()], policy=policy, approver="pause", audit=tmp_path_factory.mktemp("logs")) as runtime:
        yield runtime


@pytest.fixture
def runtime(shared_runtime):
    shared_runtime.capabilities[0].refunded.clear()
    return shared_runtime


@pytest.fixture
def refunded(runtime):
    return runtime.capabilities[0].refunded


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def records():
    """The records of a result's log, optionally of one event."""
    from stored_logs import read_records

    def read(runtime, session_id, event=None):
        every = read_records(runtime.audit / f"{session_id}.jsonl")
        return [record for record in every if event in (None, record["event"])]

    return read
