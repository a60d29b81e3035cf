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
KERNEL, PROCESSES = "sandbox/test_confinement.py", "sandbox/test_processes.py"
HOSTILE, LIMITS = "sandbox/test_hostile_worker.py", "runtime/test_limits.py"
GATE, APPROVAL, PAUSE = "broker/test_gate.py", "broker/test_approval.py", "runtime/test_pause.py"
CONFINE, STEPS = "sandbox/confinement.py", "broker/gate.py"
# The guard: its file, its text, what stands there instead, and the tests that should notice.
GUARDS = {
    "seccomp": (CONFINE, "self._filter.load()", "pass", KERNEL),
    "landlock": (CONFINE, "kernel.landlock_restrict(self._ruleset)", "pass", KERNEL),
    "no opening without landlock": (CONFINE, "    if may_open:", "    if True:", KERNEL),
    "memory rlimit": ("worker/main.py", "resource.setrlimit(resource.RLIMIT_AS, (most, most))", "pass", KERNEL),
    "file size rlimit": (CONFINE, "resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))", "pass", KERNEL),
    "no new privileges": ("kernel.py", "_prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)", "0", KERNEL),
    "closing descriptors": (CONFINE, "os.closerange(keep_as + 1, 1 << 16)", "pass", KERNEL),
    "fixed environment": ("sandbox/launch.py", "env=_ENVIRONMENT |", "env=os.environ | _ENVIRONMENT |", KERNEL),
    "death signal": (CONFINE, "kernel.die_with_parent()", "pass", PROCESSES),
    "idle patrol": ("sandbox/pool.py", "if busy and worker", "if False and worker", HOSTILE),
    "frame length": ("wire/frames.py", "if size > self.max_bytes:", "if False:", HOSTILE),
    "element count": ("wire/values.py", "        _bound_elements(data, max_bytes)", "        pass", "wire"),
    "wall clock": ("runtime/driver.py", "if self._scope.overdue():", "if False:", LIMITS),
    "cpu clock": ("runtime/driver.py", "> limits.cpu_seconds:", "> 1e9:", LIMITS),
    "call budget": ("broker/dispatch.py", "if count > scope.budget[0]:", "if False:", LIMITS),
    "validate": (STEPS, "call.action.bind(args, kwargs)", "dict(zip(call.action.parameters, args), **kwargs)", GATE),
    "resolve": (STEPS, "if action.resolve is not None and", "if False and", GATE),
    "decide": (STEPS, '        if call.decision.verdict == "deny":\n            raise', "        if False:\n            raise", GATE),
    "hooks": (STEPS, "hooking.before(tenant, call)", "pass", APPROVAL),
    "approve": (STEPS, "approval.obtain(self.tenant, call)", "pass", APPROVAL),
    "count calls": (STEPS, "tenant.ledger.spend(again)", "pass", GATE),
    "after rules": (STEPS, "tenant.ledger.succeeded(call.name, needs)", "pass", GATE),
    "log intent": ("broker/records.py", 'tenant.log.append(record, {"args": call.encoded_args})', "pass", GATE),
    "write before executing": (STEPS, "if durable else self.tenant.log.flush()", "if durable else None", GATE),
    "sync before executing": ("audit/writer.py", "            _sync(self._fd)\n", "", LIMITS),
    "no start once stopped": ("broker/handlers.py", "if call.scope.stopped or call.abandoned:", "if False:", LIMITS),
    "log outcome": (STEPS, "records.write_end(tenant, call, outcome)", "pass", GATE),
    "redaction": ("audit/writer.py", "clean = self.secrets.scrub(data)", "clean = data", "runtime/test_redaction.py"),
    "log lock": ("audit/writer.py", "fcntl.LOCK_EX |", "fcntl.LOCK_SH |", PAUSE),
    "replay compares arguments": ("runtime/playback.py", "if digest is not None and", "if False and", "runtime/test_replay.py"),
    "approval binding": ("broker/approval.py", ' or asked["resources"] != list(call.names)', "", PAUSE),
    "approval expiry": ("broker/approval.py", "if datetime.now(UTC) >= request.expires_at and", "if False and", PAUSE),
    "unknown outcomes": ("runtime/resume.py", "elif _acted(past):", "elif False:", "runtime/test_crash.py"),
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
