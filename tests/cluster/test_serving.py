import json
import shutil
from functools import partial

import psutil
import pytest
import ray_shop
from agent.model_server import ModelServer, Turn, python
from drawn import png, showing
from ray_shop import make_runtime

from coderuntime import ConfigError

from service.serving import ALICE, Process  # isort: skip (it skips this module without FastAPI)
from service.test_task_pictures import pictures
from service.test_uploads import LARGE, READ, digests, ids
from service.test_webhook import Receiver

HOLD = "caps.shop.hold(book, 'held'); caps.shop.order(book, 'after')"
RULES = ("--allow", "shop.*", "--allow", "llm.ask", "--ask", "shop.refund")


@pytest.fixture(scope="module")
def model():
    script = [python("caps.shop.refund(book, caps.llm.ask('Which order?'))"), Turn("seven"), Turn("Done.")]
    with ModelServer(script) as server:
        yield server


@pytest.fixture(scope="module")
def server(cluster, model, tmp_path_factory):
    """On a node of its own, since it takes whole CPUs."""
    folder = tmp_path_factory.mktemp("served")
    shutil.copy(ray_shop.__file__, folder / "shop.py")
    _, raylet = cluster.add_node()
    flags = ("--capability", "shop.py", *RULES, "--base-url", model.url, "--model", "scripted")
    with Process(folder, "--ray", cluster.address, "--ray-actors", "1", *flags) as process:
        yield process
    cluster.kill_node(raylet)


def test_tasks_run_on_the_cluster_in_sessions_that_last(cluster, server, book):
    session = server.session()
    task = server.run("print('hi'); x = caps.shop.order(book, 'a')", inputs=book.inputs, session_id=session)
    assert (task["status"], task["result"]["stdout"]) == ("done", "hi\n")
    assert "stdout" in [kind for _, kind, _ in server.events(task["task_id"])]
    pid = server.run("x", session_id=session)["result"]["value"]
    assert pid in [each.pid for each in cluster.processes()]


def test_each_task_of_a_session_gets_its_context_on_the_node(server):
    session = server.session(context={"customer": "ann"})
    bodies = ({}, {"context": {"customer": "bob"}}, {})
    tasks = [server.run("caps.shop.customer()", session_id=session, **each) for each in bodies]
    assert [each["result"]["value"] for each in tasks] == ["ann", "bob", "ann"]


def test_a_task_can_be_cancelled(server, book):
    task_id = server.submit(HOLD, inputs=book.inputs)
    book.wait_for("held")
    server.cancel(task_id)
    assert (server.wait(task_id)["status"], book.items()) == ("cancelled", ["held"])


def test_an_agent_works_on_the_node_and_pauses_for_approval(server, book):
    task = server.run(task="Refund it.", inputs=book.inputs)
    assert (task["status"], book.items()) == ("paused", [])
    server.decide(task).raise_for_status()
    task = ray_shop.until(lambda: (now := server.wait(task["task_id"]))["status"] != "paused" and now)
    assert (task["status"], task["result"]["answer"], book.items()) == ("done", "Done.", ["seven"])


def test_a_task_whose_actor_dies_fails_and_its_session_goes_on(server, book):
    session = server.session()
    task_id = server.submit(HOLD, inputs=book.inputs, session_id=session)
    psutil.Process(book.wait_for("held")).kill()
    book.release()
    task = server.wait(task_id)
    assert (task["status"], task["result"]["error"]["kind"]) == ("failed", "crashed"), json.dumps(task)
    assert server.run("1 + 1", session_id=session)["result"]["value"] == 2
    assert book.items() == ["held"]


def test_a_task_on_the_node_has_its_history_and_its_own_outcome(cluster, tmp_path):
    (tmp_path / "workspace").mkdir()
    _, raylet = cluster.add_node()
    flags = ("--ray", cluster.address, "--ray-actors", "1", "--root", "workspace", "--review")
    with Process(tmp_path, *flags, "--ask", "fs.write") as server:
        task = server.run("caps.fs.write('a.txt', 'x')")
        server.decide(task, reason="fine").raise_for_status()
        assert server.wait(task["task_id"])["waits_for"] == "review"
        server.alice.post(f"/api/sessions/{task['session_id']}/discard").raise_for_status()
        review = server.get(task["task_id"])["review"]
        assert (review["outcome"], review["by"]) == ("discarded", "alice")
        (entry,) = server.client.get(f"/api/tasks/{task['task_id']}/history").json()["entries"]
        assert (entry["call"]["status"], entry["call"]["approval"]["reason"]) == ("ok", "fine")
    cluster.kill_node(raylet)


def test_what_waits_on_the_node_is_announced(cluster, tmp_path):
    (tmp_path / "workspace").mkdir()
    _, raylet = cluster.add_node()
    flags = ("--ray", cluster.address, "--ray-actors", "1", "--root", "workspace", "--review")
    with Receiver() as receiver:
        env = receiver.settings | {"CODERUNTIME_APPROVERS": f"alice={ALICE}"}
        with Process(tmp_path, *flags, "--ask", "fs.write", env=env) as server:
            receiver.awaited(task := server.run("caps.fs.write('a.txt', 'x')"))
            server.decide(task).raise_for_status()
            kinds = [each.verified()["type"] for each in receiver.awaited(task, 2)]
        receiver.shutdown()
    assert kinds == ["approval.waiting", "review.waiting"]
    cluster.kill_node(raylet)


def test_an_upload_is_written_and_a_picture_drawn_on_the_node(cluster, tmp_path):
    (tmp_path / "workspace").mkdir()
    _, raylet = cluster.add_node()
    flags = ("--ray", cluster.address, "--ray-actors", "1", "--root", "workspace")
    with Process(tmp_path, *flags, "--allow", "fs.*", "--ask", "fs.write:**/large") as server:
        files = {"small": b"1", "large": LARGE}
        task = server.run(f"{showing(1)}\n{READ}", uploads=ids(server, files))
        server.decide(task).raise_for_status()
        assert server.wait(task["task_id"])["result"]["value"] == digests(files)
        assert [*pictures(server.events(task["task_id"]))] == digests({"dot": png(1)})
    cluster.kill_node(raylet)


def test_servers_on_one_database_share_the_sessions_on_the_cluster(cluster, tmp_path, postgres, book):
    shutil.copy(ray_shop.__file__, tmp_path / "shop.py")
    raylets = [cluster.add_node()[1] for _ in range(2)]
    flags = ("--ray", cluster.address, "--ray-actors", "1", "--capability", "shop.py", *RULES)
    with Process(tmp_path, *flags, audit=postgres) as one:
        session = one.session()
        one.run("n = 1; caps.shop.order(book, 'a')", inputs=book.inputs, session_id=session)
        with Process(tmp_path, *flags, audit=postgres) as two:
            task = two.run("caps.shop.refund(book, 'b'); n + 1", session_id=session)
            one.process.kill()
            two.decide(task).raise_for_status()
            assert (two.wait(task["task_id"])["result"]["value"], book.items()) == (2, ["a", "b"])
    for raylet in raylets:
        cluster.kill_node(raylet)


def test_a_node_that_does_not_see_the_servers_logs_is_refused(cluster, folder, tmp_path):
    from coderuntime.cluster.serving import MARKER, checking_audit

    factory = checking_audit(tmp_path, partial(make_runtime, folder))
    factory().close()
    (tmp_path / MARKER).write_text("another disk")
    with pytest.raises(ConfigError, match="does not see the server's audit folder"):
        factory()
