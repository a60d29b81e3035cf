"""Switch off each guard in turn, in a copy of the tree, and confirm that a test fails.

Usage: python tests/guards.py [WORD ...]    (only the guards whose names hold a WORD)
"""
# ruff: noqa: E501

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
KERNEL, PROCESSES = "core/isolation/test_confinement.py", "core/isolation/test_processes.py"
HOSTILE, LIMITS = "core/isolation/test_hostile_worker.py", "core/session/test_limits.py"
GATE, APPROVAL, PAUSE = "core/gate/test_gate.py", "core/gate/test_approval.py", "core/session/test_pause.py"
CONFINE, STEPS = "core/isolation/confinement.py", "core/gate/gate.py"
# The guard: its file, its text, what stands there instead, and the tests that should notice.
GUARDS = {
    "seccomp": (CONFINE, "self._filter.load()", "pass", KERNEL),
    "landlock": (CONFINE, "kernel.landlock_restrict(self._ruleset)", "pass", KERNEL),
    "no opening without landlock": (CONFINE, "    if may_open:", "    if True:", KERNEL),
    "memory rlimit": ("core/isolation/pool.py", 'if base := server.hello["bytes"]:', "if base := 0:", KERNEL),
    "file size rlimit": (CONFINE, "resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))", "pass", KERNEL),
    "no new privileges": ("core/isolation/kernel.py", 'call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0, what="no_new_privs")', "pass", KERNEL),
    "closing descriptors": (CONFINE, "os.closerange(CHANNEL_FD + 1, SERVER_FILES)", "pass", KERNEL),
    "fixed environment": ("core/isolation/launch.py", "env=environment", "env=os.environ | environment", KERNEL),
    "death signal": (CONFINE, "kernel.die_with_parent()", "pass", PROCESSES),
    "idle patrol": ("core/isolation/pool.py", "if busy and worker", "if False and worker", HOSTILE),
    "frame length": ("core/wire/frames.py", "if size > self.max_bytes:", "if False:", HOSTILE),
    "element count": ("core/wire/decoding.py", "if self._memory > self._most_memory:", "if False:", "core/wire"),
    "wall clock": ("core/session/driver.py", "if self._scope.overdue():", "if False:", LIMITS),
    "cpu clock": ("core/session/driver.py", "> limits.cpu_seconds:", "> 1e9:", LIMITS),
    "call budget": ("core/gate/dispatch.py", "if count > scope.budget[0]:", "if False:", LIMITS),
    "validate": (STEPS, "call.action.bind(args, kwargs)", "dict(zip(call.action.parameters, args), **kwargs)", GATE),
    "resolve": (STEPS, "if action.resolve is not None and", "if False and", GATE),
    "decide": (STEPS, '        if call.decision.verdict == "deny":\n            raise', "        if False:\n            raise", GATE),
    "hooks": (STEPS, "hooking.before(tenant, call)", "pass", APPROVAL),
    "approve": (STEPS, "approval.obtain(self.tenant, call)", "pass", APPROVAL),
    "count calls": (STEPS, "tenant.ledger.spend(again)", "pass", GATE),
    "after rules": (STEPS, "tenant.ledger.succeeded(call.name, needs)", "pass", GATE),
    "log intent": ("core/gate/records.py", 'tenant.log.append(record, {"args": call.encoded_args})', "pass", GATE),
    "write before executing": (STEPS, "if durable else self.tenant.log.flush()", "if durable else None", GATE),
    "sync before executing": ("core/journal/writer.py", "            _sync(self._fd)\n", "", LIMITS),
    "no start once stopped": ("core/gate/handlers.py", "if call.scope.stopped or call.abandoned:", "if False:", LIMITS),
    "log outcome": (STEPS, "records.write_end(tenant, call, outcome)", "pass", GATE),
    "redaction": ("core/journal/writer.py", "clean = self.secrets.scrub(data)", "clean = data", "core/session/test_redaction.py"),
    "log lock": ("core/journal/writer.py", "fcntl.LOCK_EX |", "fcntl.LOCK_SH |", PAUSE),
    "replay compares arguments": ("core/session/playback.py", "if digest is not None and", "if False and", "core/session/test_replay.py"),
    "approval binding": ("core/gate/approval.py", ' or asked["resources"] != list(call.names)', "", PAUSE),
    "approval expiry": ("core/gate/approval.py", "if datetime.now(UTC) >= request.expires_at and", "if False and", PAUSE),
    "unknown outcomes": ("core/session/resume.py", "elif _acted(past):", "elif False:", "core/session/test_crash.py"),
}  # fmt: skip


def first_failure(tree: Path, tests: str) -> str | None:
    argv = [sys.executable, "-m", "pytest", "-xq", "--timeout=20", "--tb=no", f"tests/{tests}"]
    env = {**os.environ, "PYTHONPATH": str(tree), "CODERUNTIME_STRESS": "", "CI": ""}
    lines = subprocess.run(argv, cwd=tree, env=env, capture_output=True, text=True).stdout.splitlines()
    return next((line.split()[1] for line in lines if line.startswith(("FAILED", "ERROR tests"))), None)


def main(words: list[str]) -> int:
    unnoticed = 0
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch)
        for source, target in (
            ("coderuntime",) * 2,
            ("capabilities", "coderuntime/capabilities"),
            ("tests",) * 2,
        ):
            shutil.copytree(ROOT / source, tree / target, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", tree)
        chosen = {name: guard for name, guard in GUARDS.items() if not words or any(w in name for w in words)}
        for tests in sorted({guard[3] for guard in chosen.values()}):
            if failed := first_failure(tree, tests):
                sys.exit(f"{failed} fails with every guard on, so its failure would show nothing.")
        for name, (file, text, instead, tests) in chosen.items():
            path = tree / "coderuntime" / file
            original = path.read_text()
            path.write_text(original.replace(text, instead))
            failed = first_failure(tree, tests)
            path.write_text(original)
            unnoticed += failed is None
            print(f"{name}: {failed or 'NO TEST FAILED'}", flush=True)
    return 1 if unnoticed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
