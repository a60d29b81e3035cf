"""The webhook, against a receiver on loopback. The convention's own library checks each signature."""

import asyncio
import base64
import json
import logging
import socket
import ssl
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import httpx
import pytest
from service.serving import Process, Served, until

from coderuntime import ConfigError
from coderuntime.service.notices import pause_after
from coderuntime.service.webhook import SECRET_VARIABLE, URL_VARIABLE, load_webhook

standardwebhooks = pytest.importorskip("standardwebhooks")

SECRET, OLDER = ("whsec_" + base64.b64encode(each * 32).decode() for each in (b"n", b"o"))
PAGE = "https://tasks.example"


class Received(NamedTuple):
    path: str
    headers: dict
    body: bytes
    answer: object

    def verified(self, secret=SECRET):
        return standardwebhooks.Webhook(secret).verify(self.body, self.headers)


class Receiving(BaseHTTPRequestHandler):
    def do_POST(self):
        receiver, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        answer = receiver.next.pop(0) if receiver.next else receiver.usual
        receiver.got.append(
            Received(self.path, {k.lower(): v for k, v in self.headers.items()}, body, answer)
        )
        if answer == "hang":
            receiver.released.wait(60)
        elif answer != "drop":
            self.send_response(answer)
            self.send_header("Location", "/elsewhere")
            self.send_header("Content-Length", "0")
            self.end_headers()

    def log_message(self, *_):
        pass


class Receiver(ThreadingHTTPServer):
    """It gives the answers in `next`, and then the `usual` one."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Receiving)
        self.got, self.next, self.usual, self.released = [], [], 204, threading.Event()
        self.settings = {
            URL_VARIABLE: f"http://user:hush-password@127.0.0.1:{self.server_port}/hush-path?key=hush-query",
            SECRET_VARIABLE: f"{SECRET} {OLDER}",
        }
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def webhook(self, **changes):
        return replace(load_webhook(self.settings, f"{PAGE}/"), first_retry_seconds=0.01, **changes)

    def about(self, task):
        return [each for each in self.got if task["task_id"].encode() in each.body]

    def awaited(self, task, count=1):
        return until(lambda: len(found := self.about(task)) >= count and found)


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver
        receiver.released.set()
        receiver.shutdown()


def rounds_pass(served, receiver):
    """A later task's notice has come, and so would have any other that was due."""
    receiver.awaited(served.run("caps.shop.refund('later')"))
    time.sleep(0.3)


def test_each_wait_is_announced_once_with_a_signature_and_only_a_link(tmp_path, new_database, receiver):
    with Served(tmp_path, new_database(), staged=True, webhook=receiver.webhook()) as served:
        plain = served.run("1")
        task = served.run("caps.shop.refund('a'); caps.shop.refund('b'); caps.fs.write('c.txt', 'd')")
        for count in (1, 2):
            receiver.awaited(task, count)
            served.decide(task).raise_for_status()
            task = until(
                lambda old=task: (new := served.wait(old["task_id"]))["pending"] != old["pending"] and new
            )
        receiver.awaited(task, 3)
        rounds_pass(served, receiver)
    got, id = receiver.about(task), task["task_id"]
    events = [each.verified() for each in got]
    assert [each.pop("type") for each in events] == ["approval.waiting", "approval.waiting", "review.waiting"]
    assert all(each.pop("timestamp").endswith("Z") for each in events)
    assert events == [{"data": {"task_id": id, "url": f"{PAGE}/#task={id}"}}] * 3
    assert len({each.headers["webhook-id"] for each in got}) == 3 and not receiver.about(plain)
    assert got[0].verified(OLDER)
    assert got[0].headers["authorization"] == "Basic " + base64.b64encode(b"user:hush-password").decode()
    with pytest.raises(standardwebhooks.WebhookVerificationError):
        got[0]._replace(body=got[1].body + b" ").verified()


def test_a_failed_delivery_is_retried_follows_no_redirect_and_logs_no_secret(tmp_path, receiver, caplog):
    receiver.next = [500, 307, "drop"]
    webhook = receiver.webhook()
    with caplog.at_level(logging.DEBUG), Served(tmp_path, webhook=webhook) as served:
        task = served.run("caps.shop.refund('a')")
        until(lambda: any(each.answer == 204 for each in receiver.got))
    assert {each.path for each in receiver.got} == {"/hush-path?key=hush-query"}
    assert len({(each.headers["webhook-id"], each.body) for each in receiver.about(task)}) == 1
    assert all(each.verified() for each in receiver.got)
    for cause in ("answered 500", "307, which is not followed", "RemoteProtocolError"):
        assert cause in caplog.text
    assert not any(word in caplog.text + repr(webhook) for word in ("hush", SECRET[6:], "nnnn"))
    assert f"port={receiver.server_port}" not in caplog.text


def test_a_certificate_for_another_name_is_reported_without_ours(receiver, monkeypatch):
    def refuse(*_):
        error = ssl.SSLCertVerificationError(1, "Hostname mismatch, certificate is not valid for 'hush'.")
        error.reason = "CERTIFICATE_VERIFY_FAILED"
        raise error

    monkeypatch.setattr(ssl.SSLObject, "do_handshake", refuse)
    webhook = receiver.webhook()
    failure = asyncio.run(replace(webhook, url=webhook.url.copy_with(scheme="https")).deliver("id", b""))
    assert "CERTIFICATE_VERIFY_FAILED" in failure and "hush" not in failure


def test_a_lookup_that_hangs_does_not_hold_up_a_shutdown(tmp_path, receiver, monkeypatch):
    lookups, real = [], socket.getaddrinfo

    def hanging(host, *args, **options):
        if host not in ("localhost", b"localhost"):
            return real(host, *args, **options)
        lookups.append(threading.current_thread())
        receiver.released.wait(20)
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", hanging)
    webhook = receiver.webhook()
    with Served(tmp_path, webhook=replace(webhook, url=webhook.url.copy_with(host="localhost"))) as served:
        served.run("caps.shop.refund('a')")
        until(lambda: lookups)
    assert lookups[0].is_alive() and lookups[0].daemon


def test_a_receiver_that_hung_gets_the_message_when_it_recovers(tmp_path, receiver, caplog):
    receiver.usual = "hang"
    with Served(tmp_path, webhook=receiver.webhook(timeout_seconds=0.3)) as served:
        served.run("caps.shop.refund('a')")
        until(lambda: "no answer in 0.3 s" in caplog.text)
        receiver.usual = 204
        until(lambda: any(each.answer == 204 for each in receiver.got))


def test_a_receiver_that_hangs_holds_up_neither_tasks_nor_a_shutdown(tmp_path, receiver):
    receiver.usual = "hang"
    with Served(tmp_path, workers=1, webhook=receiver.webhook(timeout_seconds=600)) as served:
        receiver.awaited(task := served.run("caps.shop.refund('a')"))
        served.decide(task).raise_for_status()
        assert served.wait(task["task_id"])["status"] == "done"


def test_retries_outlast_a_restart_and_stop_when_nothing_waits(tmp_path, new_database, receiver):
    database, receiver.usual = new_database(), 503
    with Served(tmp_path, database, webhook=receiver.webhook(timeout_seconds=2)) as served:
        waiting, answered, cancelled = (served.run(f"caps.shop.refund({name!r})") for name in "abc")
        for task in (waiting, answered, cancelled):
            receiver.awaited(task, 2)
        served.decide(answered).raise_for_status()
        served.cancel(cancelled["task_id"]).raise_for_status()
        served.wait(answered["task_id"])
    first = receiver.about(waiting)[0]
    with Served(tmp_path, database, webhook=receiver.webhook()) as served:
        receiver.usual = 200
        until(lambda: receiver.about(waiting)[-1].answer == 200)
        rounds_pass(served, receiver)
        assert len(served.service.store.database.read("SELECT id FROM notices")) == 2
    delivered = [each for each in receiver.got if each.answer == 200]
    assert len(delivered) == 2
    assert (delivered[0].headers["webhook-id"], delivered[0].body) == (
        first.headers["webhook-id"],
        first.body,
    )


def test_the_pause_doubles_up_to_ten_minutes():
    for failures, most in ((1, 5), (2, 10), (5, 80), (9, 600), (10**6, 600)):
        assert 0.8 * most <= pause_after(failures, 5) <= most


@pytest.mark.parametrize(
    ("url", "secret", "page", "words"),
    [
        ("https://a.example/hush", "", PAGE, "openssl rand"),
        ("", SECRET, PAGE, f"Set {URL_VARIABLE}"),
        ("https://a.example/hush", "whsec_hush", PAGE, "24 or more bytes"),
        ("https://a.example/hush", "hush!" * 10, PAGE, "base64"),
        ("a.example/hush", SECRET, PAGE, "must look like"),
        ("https://me:hush/x@a.example", SECRET, PAGE, "Percent-encode"),
        ("https://a.example:99999/hush", SECRET, PAGE, "must look like"),
        ("https://a.example/hush", SECRET, None, "--public-url"),
        ("https://a.example/hush", SECRET, "tasks.example", "--public-url must"),
        ("https://a.example/hush", SECRET, "https://me:hush@tasks.example", "no password"),
    ],
)
def test_a_wrong_setting_is_named_and_not_quoted(url, secret, page, words):
    with pytest.raises(ConfigError, match=words) as raised:
        load_webhook({URL_VARIABLE: url, SECRET_VARIABLE: secret}, page)
    assert "hush" not in str(raised.value)


def test_certificates_that_cant_be_read_are_named(tmp_path, receiver, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing.pem"))
    with pytest.raises(ConfigError, match="SSL_CERT_FILE"):
        receiver.webhook()


def test_the_server_answers_at_the_address_in_its_links(tmp_path):
    with Process(tmp_path, "--public-url", "https://Tasks.example:8443/") as server:
        hosts = ("tasks.example:8443", httpx.URL(server.url).netloc, "other.example")
        headers = [{"Host": each, "Origin": "https://tasks.example:8443"} for each in hosts]
        assert [server.client.get("/", headers=each).status_code for each in headers] == [200, 200, 403]


PEEK = """
import subprocess
from coderuntime import Capability
peek = Capability("peek")

@peek.action
def env() -> str:
    return subprocess.run(["env"], capture_output=True, text=True).stdout
"""


def test_the_command_keeps_the_operators_secrets_from_its_programs(tmp_path, receiver):
    (tmp_path / "peek.py").write_text(PEEK)
    env = receiver.settings | {"CODERUNTIME_METRICS_TOKEN": "hush-0123456789abcdef", "CANARY": "seen"}
    flags = ("--capability", "peek.py", "--allow", "peek.*", "--ask", "fs.write", "--root", "workspace")
    (tmp_path / "workspace").mkdir()
    with Process(tmp_path, *flags, env=env) as server:
        inherited = server.run("caps.peek.env()")["result"]["value"]
        [got] = receiver.awaited(task := server.run("caps.fs.write('a', 'b')"))
        scraped = server.client.get("/metrics", headers={"Authorization": "Bearer hush-0123456789abcdef"})
    assert json.loads(got.body)["data"]["url"] == f"{server.url}/#task={task['task_id']}"
    assert "coderuntime_store_up 1.0" in scraped.text and "CANARY=seen" in inherited
    assert not any(word in inherited + server.said for word in ("hush", SECRET[6:]))
