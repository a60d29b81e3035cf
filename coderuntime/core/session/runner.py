"""One run, from `run.start` in the log to the `Result`."""

import os
import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from hashlib import sha256
from typing import Any

import msgspec

from coderuntime.core.cancel import ENDED, PAUSED, failure
from coderuntime.core.errors import AuditError, ConfigError, ConfinementError
from coderuntime.core.gate.approval import NO_PAUSE
from coderuntime.core.gate.gate import Gate
from coderuntime.core.gate.lanes import CallServer
from coderuntime.core.gate.records import cut_args, milliseconds
from coderuntime.core.gate.run import Run, log_failure
from coderuntime.core.gate.state import SessionState
from coderuntime.core.journal.history import LoggedRun
from coderuntime.core.journal.scrubber import REDACTED
from coderuntime.core.journal.writer import Fields
from coderuntime.core.results import ErrorKind, Result, RunError
from coderuntime.core.session.driver import Driver, Supervisor
from coderuntime.core.session.playback import Playback, needed
from coderuntime.core.session.replay import prepare
from coderuntime.core.session.resumable import why_no_pause
from coderuntime.core.wire import frames, values
from coderuntime.core.wire.values import dump_json

_KINDS: dict[str, ErrorKind] = {"PermissionDenied": "denied", "InvalidCall": "invalid_call"}


class Runner:
    """Use one of `run_code`, `call_tool` and `proceed`, once. `shown` is then the last value, as text."""

    shown = ""
    driver: Driver | None = None

    def __init__(self, session: SessionState, run: Run) -> None:
        self._session, self._run, self._limits = session, run, session.limits
        self._gate = Gate(session, run, lambda: why_no_pause(session, run.code))
        run.begin(session.limits.wall_seconds, session.limits.calls)

    def run_code(self, code: str, inputs: Mapping[str, Any]) -> Result:
        session, sandbox, run = self._session, self._session.sandbox, self._run
        fields = self._encode(code, inputs)
        if sandbox.worker is None and not run.token.reason:
            try:
                sandbox.start(os.urandom(32), run.is_over)
            except ConfinementError as error:
                run.fail("timeout" if run.overdue() else "crashed", str(error))
        start: Fields = {"level": frames.LEVEL, "inline": session.inline}
        if session.log.scrubber.was_given_any:  # So that no checkpoint is taken after a resume either.
            start["sensitive"] = True
        if sandbox.seed and not run.token.reason:
            start["seed"] = sandbox.seed.hex()
        if error_to_start := self._start(start, fields):
            return self._finish(Result("error", error=error_to_start))
        if run.token.reason:
            return self._end(Result("error", error=run.token.reason), {"skipped": True})
        run.code = code
        parts = fields["code"], fields.get("inputs", b""), session.menu.outline
        sandbox.menu_with = session.menu.part
        return self._drive(
            self._gate, sandbox.frame(frames.RunHead(run.number, inline=start["inline"]), *parts)
        )

    def call_tool(self, name: str, args: Mapping[str, Any]) -> Result:
        session, limits = self._session, self._limits
        action = session.menu.entries.get(name, (None,))[0]
        start = dict[str, Any](tool=name[:300])
        hidden = action.sensitive_args if action is not None else ()
        if hidden:
            start["redacted"] = ["args"]
            session.log.scrubber.add([args.get(key) for key in hidden])
        try:
            logged = values.encode(dict(args), limits.value_bytes, limits.depth + 1, rich=True, consume=True)
            request = b"[[],%b]" % logged
            if action is not None and hidden:
                plain, given = set(action.parameters) - action.sensitive_args, values.decode(logged)
                logged = values.encode({key: given[key] if key in plain else REDACTED for key in given})
        except values.Unsupported as error:
            request, logged = frames.REFUSED + values.encode([None, error.steps, str(error)]), b"null"
        except values.TooLarge as error:
            request, logged = frames.REFUSED + values.encode(str(error)), b"null"
            self._run.fail("budget", f"the arguments of {name} were refused: {error}.")
        if error_to_start := self._start(start, {"args": cut_args(session, logged, start)}):
            return self._finish(Result("error", error=error_to_start))
        return self._call(self._gate, name[:300], request)

    def proceed(self, logged: LoggedRun) -> Result:
        """Finish a run that paused or crashed: its logged calls come from the log, the rest are live."""
        run, playback = self._run, Playback(logged, self._session.sandbox, self._gate, live=True)
        run.number = logged.start.fields["run"]
        run.first_call = min(logged.calls, default=self._session.next_call)
        if logged.has_code:
            try:
                replayed = frames.WHILE_TAPE_LASTS if playback.order else len(logged.calls)
                payload = prepare(logged, self._session.sandbox, run, replayed)
            except ConfinementError:
                if (stopped := run.token.reason) is None:
                    raise  # It stays paused, to be tried again.
                return self._end(Result("error", error=stopped, state_lost=True), {"interrupted": True})
            return self._drive(playback, payload)
        unwanted = run.token.reason or any(call.end for call in logged.calls.values())
        request = b"" if unwanted else b"[[],%b]" % needed(logged.arguments, "args")
        return self._call(playback, logged.start.text("tool"), request)

    def _encode(self, code: str, inputs: Mapping[str, Any]) -> dict[str, bytes]:
        session, limits = self._session, self._limits
        if len(code) > limits.code_bytes // 4:
            raw = code.encode(errors="replace")
            if len(raw) > limits.code_bytes:
                size = f"the code is {len(raw):,} bytes, over the limit code_bytes ({limits.code_bytes:,})"
                self._run.fail("budget", f"{size}. Send it in parts, and pass data as inputs.")
                return {"code": values.encode(f"# Not run: {size}. SHA-256 {sha256(raw).hexdigest()}")}
        fields = {"code": values.encode(code)}
        if inputs:
            try:
                most, depth = limits.value_bytes, limits.depth + 1
                fields["inputs"] = values.encode(dict(inputs), most, depth, rich=True, consume=True)
            except values.Unsupported as error:
                why = error.at("inputs")
                raise ConfigError(f"The inputs {', '.join(inputs)} can't be passed: {why}.") from None
            except values.TooLarge as error:
                self._run.fail("budget", f"the inputs can't be passed: {error}.")
        if session.menu.sensitive:
            from coderuntime.core.session.literals import sensitive_values

            # The generators in `inputs` are spent by now.
            logged = values.decode(fields["inputs"]) if "inputs" in fields else inputs
            session.log.scrubber.add(list(sensitive_values(code, logged, [*session.menu.sensitive.values()])))
        return fields

    def _start(self, record: Fields, fields: dict[str, bytes]) -> RunError | None:
        """Log `run.start`. If it can't even be queued, no `run.end` is due."""
        session = self._session
        try:
            if session.log.is_behind():  # Runs must not pile up behind a write that has failed.
                session.log.commit()
            session.log.append({"event": "run.start", "run": session.runs + 1, **record}, fields)
        except AuditError as error:
            return log_failure(error)
        self._gate.flush()
        session.runs += 1
        self._run.number, self._run.first_call = session.runs, session.next_call
        return None

    def _drive(self, server: CallServer, payload: bytes) -> Result:
        session, run = self._session, self._run
        driver = self.driver = Driver(server, run, self._limits, session.shared.threads, session.memory.lock)
        try:
            driver.drive(session.sandbox, payload)
        except BaseException:
            session.state_lost = self._conclude(driver).state_lost  # The caller never sees that result.
            raise
        if isinstance(server, Playback):
            server.check_complete(driver.done, stopped=run.token.reason is not ENDED)
        return self._conclude(driver)

    def _conclude(self, driver: Driver) -> Result:
        done, limits, stopped = driver.done or frames.Done(), self._limits, self._run.token.reason
        result = Result(
            "ok", stdout=driver.stdout.text(), stderr=driver.stderr.text(), outputs=driver.outputs
        )
        if stopped is PAUSED:
            return self._pause(result)
        error = None if stopped is ENDED else stopped
        encoded = b"null"
        if (claim := done.error) is not None:
            if claim.kind == "memory" and (error is None or (error.kind == "crashed" and done.spent)):
                passed = f"the run passed its limit of {limits.memory_mb} MB"
                error = failure("memory", f"{passed}. Use less at once.")
            error = _located(error, claim) if error else RunError(**msgspec.structs.asdict(claim))
        elif error is None and driver.value != b"null":
            try:
                result.value = values.decode(driver.value, limits.value_bytes)
                encoded = values.encode(result.value, 2 * limits.value_bytes, limits.depth)
            except (values.TooLarge, values.Malformed, values.Unsupported) as problem:
                kind: ErrorKind = "budget" if isinstance(problem, values.TooLarge) else "crashed"
                result.value, error = None, failure(kind, f"the last expression was refused: {problem}.")
                self._session.sandbox.stop()
        facts: Fields = {"cpu_ms": milliseconds(driver.cpu_seconds), "peak_memory_mb": done.peak_kb >> 10}
        lost = self._session.sandbox.worker is None
        if lost or (error is not None and (stopped is not ENDED or error.kind == "memory")):
            facts["interrupted"] = True
        if error is None and done.finished:
            result.finished = facts["finished"] = True
        result.error, result.state_lost, self.shown = error, lost, done.shown
        return self._end(result, facts, encoded)

    def _call(self, server: CallServer, name: str, request: bytes) -> Result:
        session, token = self._session, self._run.token
        supervisor = Supervisor(server, self._run, self._limits, session.shared.threads, session.memory.lock)
        try:
            reply = b"" if token.reason else supervisor.call(name, request)
        except BaseException:
            self._end(Result("error", error=failure("cancelled", "the call was interrupted.")), {})
            raise
        if token.reason is PAUSED:
            return self._pause(Result("paused"))
        if not reply:
            stopped = failure("crashed", "the call got no answer.") if token.reason is ENDED else token.reason
            return self._end(Result("error", error=stopped), {})
        if reply[:1] == frames.REFUSED:
            return self._end(Result("error", error=_error_from(values.load_json(reply[1:]))), {})
        value, entry = values.decode(reply), session.menu.entries.get(name)
        self.shown = value if isinstance(value, str) else reply.decode()
        logged = values.encode(REDACTED) if entry and entry[0].sensitive_result else reply
        return self._end(Result("ok", value), {}, logged)

    def _pause(self, result: Result) -> Result:
        log, run = self._session.log, self._run
        # An obstacle here arose from a call beside the one that asks.
        if obstacle := why_no_pause(self._session, run.code):
            self._gate.refuse_unanswered(why := f"{NO_PAUSE}: {obstacle}")
            message = f"{run.pending[0].name} needs approval, but {why}."
            result.error = RunError("denied", "PermissionDenied", message, run.pending[0].line)
            result.state_lost = bool(run.code)
            return self._end(result, {"interrupted": True} if run.code else {})
        result.status, result.pending = "paused", run.pending
        record = {"event": "run.pause", "run": run.number, "requests": [each.id for each in run.pending]}
        try:
            log.append(record, _output(result))
            log.commit(durable=True)
        except AuditError as error:
            result.pending, result.error, result.state_lost = [], log_failure(error), True
            return self._end(result, {"interrupted": True})
        return self._finish(result)

    def _end(self, result: Result, facts: Fields, value: bytes = b"null") -> Result:
        log, run = self._session.log, self._run
        wall_ms = milliseconds(time.monotonic() - run.began)
        brief = {"event": "run.end", "run": run.number, "wall_ms": wall_ms, "cpu_ms": 0, "peak_memory_mb": 0}
        record = {**brief, "status": "error" if result.error else "ok", **facts}
        fields = {"value": value, **_output(result)}
        if result.error is not None:
            fields["error"] = values.encode(asdict(result.error))
        if result.state_lost:
            record["state_lost"] = True
        if run.tape:
            record["tape"] = run.tape
        try:
            try:
                log.append(record, fields)
            except AuditError as error:  # No room for its values. The run must still be seen to end.
                empty = {"value": None, "stdout": "", "stderr": "", "error": asdict(log_failure(error))}
                log.append({**brief, "status": "error", "interrupted": True, **empty})
                log.commit()
                raise
            log.commit()
        except AuditError as error:
            result.value, result.outputs, result.error = None, [], log_failure(error)
        result.status = "error" if result.error else "ok"
        return self._finish(result)

    def _finish(self, result: Result) -> Result:
        session = self._session
        if session.state_lost:
            result.state_lost, session.state_lost = True, False
        result.calls, result.session_id = self._run.calls, session.id
        return result


def _output(result: Result) -> dict[str, bytes]:
    fields = {"stdout": dump_json(result.stdout), "stderr": dump_json(result.stderr)}
    if result.outputs:
        fields["outputs"] = values.encode(result.outputs, rich=True)
    return fields


def _located(error: RunError, claim: frames.Error) -> RunError:
    """The host's reason for the end, at the place where the worker says it was."""
    frames_only = claim.traceback.rstrip().rpartition("\n")[0]
    return replace(error, line=claim.line, traceback=f"{frames_only}\n{error.type}: {error.message}".lstrip())


def _error_from(facts: dict[str, Any]) -> RunError:
    message = facts["message"] + (f": {facts['filename']!r}" if facts.get("filename") else "")
    kind = _KINDS.get(facts["type"], "capability")
    return RunError(kind, facts["type"], message, retryable=facts.get("retryable", False))
