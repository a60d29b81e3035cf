"""Logs for the tests of the audit tools: real sessions, and chains for the tests to damage."""

import hashlib
import json
import shutil
from pathlib import Path

from inline_command import command

from coderuntime.core.journal.chain import GENESIS, sign
from coderuntime.core.journal.folder import LogFile
from coderuntime.core.journal.writer import LogWriter
from coderuntime.core.wire.values import encode

FIXTURES = Path(__file__).parent / "fixtures" / "v1" / "logs"
KEY = b"a key for tests only"
# Markup, a terminal title, a screen wipe, a C1 control and a right-to-left override.
HOSTILE = '<img src=x onerror="document.title=1">[red]\x1b]0;title\x07\x1b[2J\x9b\u202e'
UNSEEN = "\x1b\x07\x9b\u202e"


def audit(*words):
    return command("audit", *words)


def copy_fixtures(folder):
    return Path(shutil.copytree(FIXTURES, folder / "logs"))


class Script:
    """Writes chosen records through the real writer, for states that a runtime is hard to stop in."""

    def __init__(self, folder, session="s1", key=None, code="pass", **start):
        folder.mkdir(exist_ok=True)
        self.path = folder / f"{session}.jsonl"
        self.log = LogWriter.create(LogFile(self.path), key)
        self.calls = 0
        self.add("session.start", **{"labels": {}, "keyed": key is not None, **start})
        self.add("run.start", {"code": code}, run=1)

    def add(self, event, values=None, **fields):
        if event.startswith("approval."):
            fields.setdefault("id", f"r{fields['call']}")
        if event == "approval.request":
            fields.setdefault("expires_at", "2999-01-01T00:00:00+00:00")
        self.log.append({"event": event, **fields}, {k: encode(v) for k, v in (values or {}).items()})
        self.log.commit()
        return self

    def call(
        self, name="fs.read", resource="a.txt", status="ok", *, args=None, result=None, end=None, **start
    ):
        """A call's pair of records, or with `status=None` only its start."""
        self.calls += 1
        fields = {"call": self.calls, "run": 1, "name": name, "line": 1, "effect": "read", "rule": "r"}
        fields |= {"resources": [resource] if resource else []}
        fields |= {"decision": "deny" if status == "denied" else "allow", **start}
        self.add("call.start", {"args": args or {"path": resource}}, **fields)
        if status:
            self.add(
                "call.end", {"result": result}, call=self.calls, status=status, duration_ms=1.5, **end or {}
            )
        return self

    def stop(self):
        """Let go of the log, as a crash does."""
        self.log.commit()
        self.log.release()
        return self.path

    def finish(self, **output):
        return self.add("run.end", output, run=1, status="ok").add("session.end").stop()


def rechain(log, change=lambda records: records, key=None):
    """Rewrite a log with a sound chain, as a forger could."""
    prev, lines = GENESIS, []
    for seq, record in enumerate(change([json.loads(line) for line in log.read_bytes().splitlines()])):
        record.pop("mac", None)
        line = json.dumps({**record, "seq": seq, "prev": prev}, separators=(",", ":")).encode()
        lines.append(sign(line[:-1], key) if key else line)
        prev = hashlib.sha256(lines[-1]).hexdigest()
    log.write_bytes(b"".join(line + b"\n" for line in lines))


def backdate(log, day="2020-01-01", key=None):
    rechain(log, lambda records: [{**each, "ts": day + each["ts"][10:]} for each in records], key)
    return log
