import pytest
from workspaces import Caller, fill

from coderuntime import Policy, Runtime
from coderuntime.capabilities import Files


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with Runtime(policy=Policy(allow=["fs.*"]), audit=tmp_path_factory.mktemp("logs")) as shared:
        yield shared


@pytest.fixture
def root(tmp_path):
    fill(tmp_path, {"outside/canary.txt": "CANARY outside\n"})
    files = {"src/a.py": "timeout = 1\n", "src/deep/b.py": "x = 2\ntimeout = 3\n", "notes.md": "timeout\n"}
    return fill(tmp_path / "root", files | {".env": "CANARY timeout\n"})


@pytest.fixture
def open_fs(runtime, root):
    """Open a session on `root`. Unless told otherwise, all is allowed but `.env`."""
    sessions = []

    def open_(allow=("fs.*",), deny=("fs.*:**/.env",), ask=(), approver=None, **settings):
        policy = Policy(allow=allow, deny=deny, ask=ask)
        sessions.append(
            runtime.session(capabilities=[Files(root, **settings)], policy=policy, approver=approver)
        )
        return Caller(sessions[-1], "fs")

    yield open_
    for session in sessions:
        session.close()


@pytest.fixture
def fs(open_fs):
    return open_fs()
