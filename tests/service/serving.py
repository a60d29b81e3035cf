"""Real servers on loopback: one on a thread of the test's process, or the command in its own."""

import itertools
import json
import os
import re
import subprocess
import sys
import threading
import time

import httpx
import pytest
from service.echo import EchoModel

from coderuntime import Agent, Capability, Policy, Runtime
from coderuntime.capabilities import Files

pytest.importorskip("fastapi", reason="the extra `serve` is not installed")

from coderuntime.service.app import make_app
from coderuntime.service.guard import Site
from coderuntime.service.server import WebServer, listen, url_of
from coderuntime.service.service import Service, ServiceOptions
from coderuntime.service.tokens import Tokens
from coderuntime.stores.opening import open_store

CLIENT, ALICE = "client-0123456789abcdef", "alice-0123456789abcdef"
POLICY = Policy(
    allow=["shop.*", "fs.*"],
    ask=["shop.refund", "fs.write:reports/**"],
    deny=["shop.wipe", "fs.read:private/**"],
)


def until(condition, seconds=60):
    give_up, pause = time.monotonic() + seconds, 0.005
    while not (found := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(pause := min(2 * pause, 0.1))
    return found


class Api:
    """Given `others`, it stands for a load balancer, and sends each request to the next server."""

    def __init__(self, url, token=CLIENT, others=()):
        self.url, ports = url, itertools.cycle([httpx.URL(each).port for each in (url, *others)])

        def balance(request):
            request.url = request.url.copy_with(port=next(ports))

        self.client, self.alice = (
            httpx.Client(
                base_url=url,
                headers={"Authorization": f"Bearer {each}"},
                event_hooks={"request": [balance] if others else []},
                timeout=70,
                trust_env=False,
                verify=False,  # There is no TLS, and loading the certificates takes a while.
            )
            for each in (token, ALICE)
        )

    def submit(self, code=None, **body):
        response = self.client.post("/api/tasks", json=body | ({"code": code} if code else {}))
        assert response.status_code == 201, response.text
        return response.json()["task_id"]

    def get(self, task_id, wait=0):
        return self.client.get(f"/api/tasks/{task_id}", params={"wait": wait}).raise_for_status().json()

    def wait(self, task_id):
        return self.get(task_id, wait=60)

    def run(self, code=None, **body):
        return self.wait(self.submit(code, **body))

    def session(self, **body):
        return self.client.post("/api/sessions", json=body).raise_for_status().json()["session_id"]

    def cancel(self, task_id):
        return self.client.post(f"/api/tasks/{task_id}/cancel")

    def decide(self, task, approved=True, index=0, **body):
        path = f"/api/tasks/{task['task_id']}/approvals/{task['pending'][index]['id']}"
        return self.alice.post(path, json={"approved": approved, **body})

    def events(self, task_id, after=0):
        """Each as (id, kind, data), as they arrive."""
        headers = {"Last-Event-ID": str(after)}
        with self.client.stream("GET", f"/api/tasks/{task_id}/events", headers=headers) as response:
            fields = {}
            for line in response.iter_lines():
                if line:
                    name, _, fields[name] = line.partition(": ")
                elif "event" in fields:
                    yield fields.get("id"), fields["event"], json.loads(fields["data"])
                    fields = {}

    def close(self):
        self.client.close()
        self.alice.close()


class Replica:
    def __init__(self, runtime, agent, options):
        self.runtime, self.service = runtime, Service(runtime, agent, options)
        listener = listen("127.0.0.1", 0)
        app = make_app(self.service, options.tokens, Site())
        self.url, self.server = url_of(listener), WebServer(app, self.service.feeds)
        self._thread = threading.Thread(target=self.server.run, args=([listener],), daemon=True)
        self._thread.start()

    def close(self):
        self._thread.join()
        self.service.close(10)
        self.runtime.close()


class Served(Api):
    """`effects` lists what caps.shop did. `caps.shop.wait(name)` blocks until `gate(name)` is set.

    On a `database` there are two servers, unless `replicas` says otherwise.
    """

    def __init__(self, folder, database=None, *, replicas=2, staged=False, model=True, runtime=(), **options):
        self.effects, self.gates, self.replicas = [], {}, []
        self.root, self.logs = folder / "workspace", folder / "logs"
        self.root.mkdir(exist_ok=True)
        options.setdefault("tokens", Tokens(CLIENT, [("alice", ALICE)]))
        options = ServiceOptions(root=self.root, upkeep_seconds=0.2, **options)
        for _ in range(replicas if database else 1):
            capabilities = [self._shop(), Files(self.root, staged)]
            self.runtime = Runtime(
                capabilities, policy=POLICY, audit=database or self.logs, approver="pause", **dict(runtime)
            )
            agent = Agent(self.runtime, EchoModel()) if model else None
            self.replicas.append(Replica(self.runtime, agent, options))
        self.service = self.replicas[0].service
        super().__init__(self.replicas[0].url, others=[each.url for each in self.replicas[1:]])

    def gate(self, name):
        return self.gates.setdefault(name, threading.Event())

    def block(self, name, **body):
        """A task that is running, and stays so until `gate(name)` is set."""
        task_id = self.submit(f"caps.shop.wait({name!r})", **body)
        until(lambda: self.get(task_id)["status"] == "running")
        return task_id

    def log(self, session_id):
        return open_store(self.runtime.audit).log(session_id)

    def records(self, task, event):
        lines = self.log(task["session_id"]).lines()
        return [record for record in map(json.loads, lines) if record["event"] == event]

    def _shop(self):
        shop = Capability("shop", "A shop.")
        for name in ("order", "refund", "wipe"):
            shop.action(name=name)(self._effect(name))

        @shop.action
        def pay(cents: int) -> None:
            self.effects.append(f"pay {cents}")

        @shop.action(effect="read")
        def wait(name: str) -> bool:
            return self.gate(name).wait(60)

        @shop.action(effect="read", sensitive=["return"])
        def password() -> str:
            return "correct horse battery"

        return shop

    def _effect(self, name):
        def act(item: str) -> int:
            self.effects.append(f"{name} {item}")
            return self.effects.count(f"{name} {item}")

        return act

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for gate in list(self.gates.values()):
            gate.set()
        self.close()
        for each in self.replicas:
            each.server.should_exit = True
        for each in self.replicas:
            each.close()


class Process(Api):
    """`coderuntime serve`. `said` is what it printed on the way up."""

    def __init__(self, folder, *flags, audit="logs", env=None, entry=("-m", "coderuntime")):
        homes = {"XDG_CONFIG_HOME": str(folder / "config"), "XDG_STATE_HOME": str(folder / "state")}
        tokens = {"CODERUNTIME_TOKEN": CLIENT, "CODERUNTIME_APPROVERS": f"alice={ALICE}"}
        self.output = folder / f"output-{time.monotonic_ns()}.txt"
        with self.output.open("w") as file:
            self.process = subprocess.Popen(
                [sys.executable, *entry, "serve", "--port", "0", "--audit", audit, *flags],
                cwd=folder,
                env=os.environ | homes | (tokens if env is None else env),
                stdout=file,
                stderr=file,
            )
        until(lambda: "Serving on" in self.said or self.process.poll() is not None)
        assert self.process.poll() is None, self.said
        generated = re.search(r"Client token: (\S+)", self.said)
        super().__init__(re.search(r"Serving on (\S+)", self.said)[1], generated[1] if generated else CLIENT)

    @property
    def said(self):
        return self.output.read_text()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.close()
