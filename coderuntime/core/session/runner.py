"""One session's runs, from `run.start` in the log to the `Result`."""

import os
import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from hashlib import sha256
from typing import Any

import msgspec

from coderuntime.core.errors import AuditError, ConfigError, ConfinementError
from coderuntime.core.gate.approval import NO_PAUSE, replay_obstacle
from coderuntime.core.gate.dispatch import Steps
from coderuntime.core.gate.gate import Gate
from coderuntime.core.gate.records import milliseconds
from coderuntime.core.gate.state import ENDED, PAUSED, Scope, Tenant, failure
from coderuntime.core.journal.chain import Record
from coderuntime.core.journal.secrets import REDACTED
from coderuntime.core.results import ErrorKind, Result, RunError
from coderuntime.core.session.driver import Driver, Supervisor
from coderuntime.core.session.history import History, PastRun
from coderuntime.core.session.observation import observe
from coderuntime.core.session.playback import Playback
from coderuntime.core.session.replay import prepare
from coderuntime.core.session.seat import Seat
from coderuntime.core.wire import frames, values

_KINDS: dict[str, ErrorKind] = {"PermissionDenied": "denied", "InvalidCall": "invalid_call"}


class Runner:
    def __init__(self, tenant: Tenant, seat: Seat) -> None:
        self.tenant, self.seat, self.gate = tenant, seat, Gate(tenant)
        self.runs = 0
        self.state_lost = False
        """Variables were lost outside a run, and the next result has to say so."""
        self._began = 0.0

    def run(self, scope: Scope, code: str, inputs: Mapping[str, Any]) -> Result:
        tenant, seat, limits = self.tenant, self.seat, self.tenant.limits
        fields, start = self._encode(scope, code, inputs), {}
        if seat.worker is None and not scope.stopped:
            deadline = time.monotonic() + limits.wall_seconds
            try:
                seat.occupy(os.urandom(32), lambda: bool(scope.stopped) or time.monotonic() > deadline)
            except ConfinementError as error:
                scope.fail("timeout" if time.monotonic() > deadline else "crashed", str(error))
        if seat.seed is not None and not scope.stopped:
            start["seed"], tenant.interrupted = seat.seed.hex(), None
        if not self._start(scope, start, fields):
            return self._unlogged(scope)
        if scope.stopped:
            return self._end(scope, Result("error", error=scope.stopped), {"skipped": True})
        scope.code = code
        head = frames.Run(scope.number)
        payload = seat.frame(head, fields["code"], fields.get("inputs", b""), tenant.menu.encoded)
        return self._drive(scope, Driver(self.gate, scope, limits, tenant.threads, tenant.log.lock), payload)

    def call(self, scope: Scope, name: str, args: Mapping[str, Any]) -> Result:
        tenant, limits = self.tenant, self.tenant.limits
        action = tenant.menu.entries.get(name, (None,))[0]
        shown, start = dict(args), {"tool": name[:300]}
        if action is not None and action.sensitive_args:
            plain = set(action.parameters) - action.sensitive_args
            shown = {key: value if key in plain else REDACTED for key, value in args.items()}
            start["redacted"] = ["args"]  # type: ignore[assignment]
            with tenant.log.lock:
                tenant.log.secrets.add([args.get(key) for key in action.sensitive_args])
        try:
            request = values.encode([[], dict(args)], limits.value_bytes, limits.depth + 2, rich=True)
            logged = values.encode(shown, rich=True)
        except (values.Unsupported, values.TooLarge) as error:
            request, logged = frames.REFUSED + values.encode(str(error)), b"null"
            if isinstance(error, values.TooLarge):
                scope.fail("budget", f"the arguments of {name} were refused: {error}.")
        if not self._start(scope, start, {"args": logged}):
            return self._unlogged(scope)
        return self._call(scope, self.gate, name[:300], request)

    def proceed(self, scope: Scope, history: History, run: PastRun) -> Result:
        """Finish a run that paused or crashed: its logged calls come from the log, the rest are live."""
        tenant, playback = self.tenant, Playback(history, run, self.gate, self.gate.recall)
        self._set_up(scope, run.start["run"], min(run.calls, default=tenant.next_call))
        if not run.has_code:
            request = b"[[],%b]" % history.needed(run.start, "args") if not _answered(run) else b""
            playback.compares_arguments = False  # They come from the log, so they are the same.
            return self._call(scope, playback, run.start["tool"], request)
        payload = prepare(history, run, self.seat, scope, len(run.calls))
        driver = Driver(playback, scope, tenant.limits, tenant.threads, tenant.log.lock)
        return self._drive(scope, driver, payload, playback)

    def _encode(self, scope: Scope, code: str, inputs: Mapping[str, Any]) -> dict[str, bytes]:
        tenant, limits = self.tenant, self.tenant.limits
        if not isinstance(code, str):
            raise ConfigError(f"The code must be a str, not {type(code).__name__}.")
        if len(code) > limits.code_bytes // 4:
            raw = code.encode(errors="replace")
            if len(raw) > limits.code_bytes:
                size = f"the code is {len(raw):,} bytes, over the limit code_bytes ({limits.code_bytes:,})"
                scope.fail("budget", f"{size}. Send it in parts, and pass data as inputs.")
                return {"code": values.encode(f"# Not run: {size}. SHA-256 {sha256(raw).hexdigest()}")}
        if tenant.menu.sensitive:
            from coderuntime.core.session.literals import sensitive_values

            found = list(sensitive_values(code, inputs, [*tenant.menu.sensitive.values()]))
            with tenant.log.lock:
                tenant.log.secrets.add(found)
        fields = {"code": values.encode(code)}
        if not inputs:
            return fields
        for name in inputs:
            if not (isinstance(name, str) and name.isidentifier()) or name == "caps" or name[:2] == "__":
                raise ConfigError(f"{name!r} can't name an input. Use a plain variable name other than caps.")
        try:
            fields["inputs"] = values.encode(dict(inputs), limits.value_bytes, limits.depth + 1, rich=True)
        except values.Unsupported as error:
            raise ConfigError(f"The inputs {', '.join(inputs)} can't be passed: {error}.") from None
        except values.TooLarge as error:
            scope.fail("budget", f"the inputs can't be passed: {error}.")
        return fields

    def _set_up(self, scope: Scope, number: int, first_call: int) -> None:
        self._began = time.monotonic()
        scope.number, scope.first_call = number, first_call
        scope.deadline = self._began + self.tenant.limits.wall_seconds
        scope.budget = scope.parent.budget if scope.parent else [self.tenant.limits.calls]

    def _start(self, scope: Scope, record: Record, fields: dict[str, bytes]) -> bool:
        """Queue `run.start`, which the driver writes. False if it could not, so that no `run.end` is due."""
        log = self.tenant.log
        try:
            log.check()
            log.append({"event": "run.start", "run": self.runs + 1, **record}, fields)
        except AuditError as error:
            scope.stopped = failure("audit", str(error))
            return False
        self.runs += 1
        self._set_up(scope, self.runs, self.tenant.next_call)
        return True

    def _drive(
        self, scope: Scope, driver: Driver, payload: bytes, playback: Playback | None = None
    ) -> Result:
        try:
            self.seat.drive(driver, payload)
        except BaseException:
            self.state_lost = self._conclude(scope, driver).state_lost  # The caller never sees that result.
            raise
        if playback is not None:
            playback.check_complete(None if scope.stopped is ENDED else scope.stopped)
        return self._conclude(scope, driver)

    def _conclude(self, scope: Scope, driver: Driver) -> Result:
        done, limits = driver.done or frames.Done(), self.tenant.limits
        result = Result("ok", stdout=driver.stdout.text(), stderr=driver.stderr.text())
        if scope.stopped is PAUSED:
            return self._pause(scope, result)
        error = None if scope.stopped is ENDED else scope.stopped
        encoded = b"null"
        if (claim := done.error) is not None:
            if claim.kind == "memory" and (error is None or (error.kind == "crashed" and done.spent)):
                error = failure(
                    "memory", f"the run passed its limit of {limits.memory_mb} MB. Use less at once."
                )
            error = _located(error, claim) if error else RunError(**msgspec.structs.asdict(claim))
        elif error is None and driver.value != b"null":
            try:
                result.value = values.decode(driver.value, limits.value_bytes)
                encoded = values.encode(result.value, 2 * limits.value_bytes, limits.depth)
            except (values.TooLarge, values.Malformed, values.Unsupported) as problem:
                kind: ErrorKind = "budget" if isinstance(problem, values.TooLarge) else "crashed"
                result.value, error = None, failure(kind, f"the last expression was refused: {problem}.")
                self.seat.vacate()
        facts: Record = {"cpu_ms": milliseconds(driver.cpu_seconds), "peak_memory_mb": done.peak_kb >> 10}
        lost = self.seat.worker is None
        if lost or (error is not None and (scope.stopped is not ENDED or error.kind == "memory")):
            facts["interrupted"] = True
            self.tenant.interrupted = f"run {scope.number} was interrupted; session.reset() starts afresh"
        if error is None and done.finished:
            result.finished = facts["finished"] = True
        result.error, result.state_lost = error, lost
        return self._end(scope, result, facts, encoded, done.shown)

    def _call(self, scope: Scope, gate: Steps, name: str, request: bytes) -> Result:
        tenant = self.tenant
        supervisor = Supervisor(gate, scope, tenant.limits, tenant.threads, tenant.log.lock)
        try:
            reply = b"" if scope.stopped else supervisor.call(name, request)
        except BaseException:
            self._end(scope, Result("error", error=failure("cancelled", "the call was interrupted.")), {})
            raise
        if scope.stopped is PAUSED:
            return self._pause(scope, Result("paused"))
        if not reply:
            stopped = (
                failure("crashed", "the call got no answer.") if scope.stopped is ENDED else scope.stopped
            )
            return self._end(scope, Result("error", error=stopped), {})
        if reply[:1] == frames.REFUSED:
            return self._end(scope, Result("error", error=_error_from(values.load_json(reply[1:]))), {})
        value, entry = values.decode(reply), tenant.menu.entries.get(name)
        logged = values.encode(REDACTED) if entry and entry[0].sensitive_result else reply
        shown = value if isinstance(value, str) else reply.decode()
        return self._end(scope, Result("ok", value), {}, logged, shown)

    def _pause(self, scope: Scope, result: Result) -> Result:
        log = self.tenant.log
        if obstacle := replay_obstacle(self.tenant):  # It arose from a call made beside the one that asks.
            self.gate.refuse_unanswered(scope, why := f"{NO_PAUSE}: {obstacle}")
            message = f"{scope.pending[0].name} needs approval, but {why}."
            result.error = RunError("denied", "PermissionDenied", message, scope.pending[0].line)
            result.state_lost = bool(scope.code)
            return self._end(scope, result, {"interrupted": True} if scope.code else {})
        result.status, result.pending = "paused", scope.pending
        record = {"event": "run.pause", "run": scope.number, "requests": [each.id for each in scope.pending]}
        try:
            log.append(
                record, {"stdout": values.encode(result.stdout), "stderr": values.encode(result.stderr)}
            )
            log.sync()
        except AuditError as error:
            result.pending, result.error, result.state_lost = [], failure("audit", str(error)), True
            return self._end(scope, result, {"interrupted": True})
        return self._finish(scope, result, "")

    def _end(
        self, scope: Scope, result: Result, facts: Record, value: bytes = b"null", shown: str = ""
    ) -> Result:
        log = self.tenant.log
        record = {
            "event": "run.end",
            "run": scope.number,
            "status": "error" if result.error else "ok",
            "wall_ms": milliseconds(time.monotonic() - self._began),
            "cpu_ms": 0,
            "peak_memory_mb": 0,
            **facts,
        }
        fields = {
            "value": value,
            "stdout": values.dump_json(result.stdout),
            "stderr": values.dump_json(result.stderr),
        }
        if result.error is not None:
            fields["error"] = values.encode(asdict(result.error))
        if result.state_lost:
            record["state_lost"] = True
        if scope.tape:
            record["tape"] = scope.tape
        try:
            try:
                log.append(record, fields)
            except AuditError as error:  # No room for a value file. The run must still be seen to end.
                brief = {
                    name: record[name] for name in ("event", "run", "wall_ms", "cpu_ms", "peak_memory_mb")
                }
                problem = values.encode(asdict(failure("audit", str(error))))
                empty = {"value": b"null", "stdout": b'""', "stderr": b'""', "error": problem}
                log.append({**brief, "status": "error", "interrupted": True}, empty)
                self.tenant.interrupted = f"the end of run {scope.number} could not be stored"
                raise
            log.flush()
        except AuditError as error:
            result.value, result.error = None, failure("audit", str(error))
        result.status = "error" if result.error else "ok"
        return self._finish(scope, result, shown)

    def _unlogged(self, scope: Scope) -> Result:
        return self._finish(scope, Result("error", error=scope.stopped), "")

    def _finish(self, scope: Scope, result: Result, shown: str) -> Result:
        if self.state_lost:
            result.state_lost, self.state_lost = True, False
        result.calls, result.session_id = scope.calls, self.tenant.id
        result.observation = observe(result, shown, self.tenant.limits.observation_chars)
        return result


def _located(error: RunError, claim: frames.Error) -> RunError:
    """The host's reason for the end, at the place where the worker says it was."""
    frames_only = claim.traceback.rstrip().rpartition("\n")[0]
    return replace(error, line=claim.line, traceback=f"{frames_only}\n{error.type}: {error.message}".lstrip())


def _answered(run: PastRun) -> bool:
    return any(past.end is not None for past in run.calls.values())


def _error_from(facts: dict[str, Any]) -> RunError:
    message = facts["message"] + (f": {facts['filename']!r}" if facts.get("filename") else "")
    kind = _KINDS.get(facts["type"], "capability")
    return RunError(kind, facts["type"], message, retryable=facts.get("retryable", False))
