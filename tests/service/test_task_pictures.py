import hashlib

import pytest
from audit_support import audit
from drawn import png, showing
from service.serving import Served, until


def fetch(server, task_id, data):
    return server.client.get(f"/api/tasks/{task_id}/pictures/{hashlib.sha256(data).hexdigest()}")


def pictures(events):
    return (data["sha256"] for _, kind, data in events if kind == "picture")


@pytest.mark.parametrize("kind", ["code", "task"])
def test_a_picture_can_be_fetched_as_soon_as_it_is_drawn_and_is_told_once(served, kind):
    code = f"\n{showing(1)}\ncaps.shop.wait('{kind}')\ncaps.shop.refund('x')\n{showing(2)}"
    task_id = served.submit(**{kind: "# Draw." + code})
    first = next(pictures(served.events(task_id)))
    for _ in served.replicas:
        got = fetch(served, task_id, png(1))
        assert (got.content, got.headers["Content-Type"]) == (png(1), "image/png")
    assert served.get(task_id)["status"] == "running" and fetch(served, task_id, png(2)).status_code == 404
    served.gate(kind).set()
    served.decide(served.wait(task_id)).raise_for_status()
    assert served.wait(task_id)["status"] == "done"
    assert [*pictures(served.events(task_id))] == [first, hashlib.sha256(png(2)).hexdigest()]
    assert fetch(served, served.run("1")["task_id"], png(1)).status_code == 404
    served.service.store.database.execute("DELETE FROM task_pictures")
    assert fetch(served, task_id, png(2)).content == png(2)  # From the log.


def test_pictures_outlive_the_server_and_go_with_an_erasure_or_their_log(tmp_path):
    options = {"model": False, "runtime": {"audit_values": "digests"}}
    with Served(tmp_path, **options) as server:
        erased = server.run(f"{showing(1)}\n'Zoë Müller'")["task_id"]
        pruned = server.run(f"display({png(2)!r} + bytes(900_000))")["task_id"]
        assert len(str([*server.events(pruned)])) < 999
    with Served(tmp_path, **options) as server:
        assert fetch(server, erased, png(1)).content == png(1)
        audit("erase", server.logs, "--containing", "Zoë Müller")
        assert fetch(server, erased, png(1)).status_code == 404
        assert fetch(server, pruned, png(2, 900_000)).is_success
        assert audit("prune", server.logs, "--older-than", "0s").status == 0
        until(lambda: not server.service.store.database.read("SELECT 1 FROM task_pictures"))
