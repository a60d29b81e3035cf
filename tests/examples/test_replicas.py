"""The example, as two real processes."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest

pytest.importorskip("fastapi", reason="the extra `serve` is not installed")

EXAMPLES = Path(__file__).parents[2] / "examples"
ADA, BOB, GRACE = ({"Authorization": f"Bearer {name}-token"} for name in ("ada", "bob", "grace"))
PEOPLE = {"USERS": "ada=ada-token,bob=bob-token", "MANAGERS": "grace=grace-token"}


@contextmanager
def replica(name, folder, audit):
    with socket.create_server(("127.0.0.1", 0)) as listener:  # Requests wait here until it has started.
        flags = ["--app-dir", EXAMPLES, "--fd", str(listener.fileno())]
        process = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", *flags, "replicas:app"],
            cwd=folder,
            env=os.environ | PEOPLE | {"REPLICA": name, "AUDIT": str(audit)},
            pass_fds=[listener.fileno()],
        )
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        with httpx.Client(base_url=url, timeout=90, trust_env=False, verify=False) as client:
            yield client
    finally:
        process.kill()
        process.wait()


def say(client, code, who=ADA):
    return client.post("/chats/returns", json={"code": code}, headers=who)


def test_a_refund_pauses_on_one_replica_and_is_approved_and_finished_on_the_other(tmp_path, either_store):
    refunds = tmp_path / "refunds.txt"
    with ExitStack() as first, replica("two", tmp_path, either_store) as two:
        one = first.enter_context(replica("one", tmp_path, either_store))
        assert say(two, "broken = [o for o in caps.shop.orders() if o['state'] == 'broken']").is_success
        paused = say(one, "paid = [caps.shop.refund(o['id'], o['cents']) for o in broken]\npaid").json()
        assert (paused["replica"], paused["status"]) == ("one", "paused") and not refunds.exists()
        assert say(one, "1").status_code == 409
        first.close()

        (request,) = two.get("/approvals", headers=GRACE).json()
        assert (request["user"], request["order"], request["cents"]) == ("ada", "A-1", 4200)
        answer = {"url": f"/approvals/{request['id']}", "json": {"approved": True}}
        assert two.post(**answer, headers=ADA).status_code == 403 and not refunds.exists()
        done = two.post(**answer, headers=GRACE).json()
        assert (done["replica"], done["status"]) == ("two", "ok")
        assert done["observation"].endswith("['refunded 4200 cents on A-1']")
        assert two.post(**answer, headers=GRACE).status_code == 404

        assert say(two, "len(paid), len(broken)").json()["observation"] == "(1, 1)"
        assert "NameError" in say(two, "paid", BOB).json()["observation"]
    (line,) = refunds.read_text().splitlines()
    assert line.startswith("'A-1' 4200 to ada by two")
