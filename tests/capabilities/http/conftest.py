import contextlib
from ipaddress import ip_address

import pytest
from web_server import Site

from coderuntime import Policy, Runtime
from coderuntime.capabilities import Http
from coderuntime.capabilities.http import exchange


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda tls=None: stack.enter_context(Site(tls))


@pytest.fixture
def site(serve):
    return serve()


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with Runtime([Http()], policy=Policy(allow=["http.*"]), audit=tmp_path_factory.mktemp("logs")) as runtime:
        yield runtime


@pytest.fixture
def local(runtime):
    """Open a session that may reach loopback, with these settings."""
    with contextlib.ExitStack() as stack:

        def open_session(context=None, **settings):
            http = Http(**{"private_hosts": ["127.0.0.1"], **settings})
            return stack.enter_context(runtime.session(capabilities=[http], context=context))

        yield open_session


@pytest.fixture
def names(monkeypatch):
    """Stand in for DNS: every name is at 127.0.0.1, and each look-up is recorded."""
    asked = []

    async def resolve(host, port):
        asked.append(host)
        return [ip_address("127.0.0.1")]

    monkeypatch.setattr(exchange, "resolve", resolve)
    return asked
