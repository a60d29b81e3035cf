"""A worker's life: take a run, execute it, report how it ended."""

import mmap
import os
import resource
import signal
import sys
import warnings
from collections.abc import Sequence
from inspect import CO_OPTIMIZED
from typing import Any, NoReturn

import msgspec

from coderuntime.core import errors
from coderuntime.core.wire import frames, values
from coderuntime.worker import (
    crossing,
    help,
    levels,
    loop,
    menu,
    modules,
    output,
    shapes,
    sqlite_tape,
    tracebacks,
)
from coderuntime.worker.caps import EXCEPTIONS, Calls, Caps
from coderuntime.worker.channel import Channel, Stopped
from coderuntime.worker.checkpoints.keeper import Keeper
from coderuntime.worker.doubts import Doubts
from coderuntime.worker.interpreter import Interpreter
from coderuntime.worker.mistakes import Lookout
from coderuntime.worker.pictures import abridged, gallery
from coderuntime.worker.refusals import RefusedImport
from coderuntime.worker.scratch import scratch
from coderuntime.worker.tape import Tape

_RESERVE_BYTES = 4 << 20
_REHEARSALS = 10  # CPython rewrites a function after eight calls, which after a fork would copy its pages.
_RSS_PER_KB = 1024 if sys.platform == "darwin" else 1
_TEXT_CHARS = 50_000
_decode_run = msgspec.json.Decoder(frames.RunHead).decode
_KINDS: tuple[tuple[type[BaseException], Any], ...] = (
    (MemoryError, "memory"),
    (errors.PermissionDenied, "denied"),
    (errors.InvalidCall, "invalid_call"),
    (errors.CapabilityError, "capability"),
)


class _Finished(BaseException):
    """Not an `Exception`, so that a snippet's `except Exception` lets it by."""


def _finish(value: Any = None) -> NoReturn:
    caller = sys._getframe(1).f_code.co_name  # An adapter wraps this in its framework's own function.
    raise _Finished(value, "__finish__" if caller == "<module>" else caller)


class Worker:
    """Built once in the fork server. Each child serves one session with its own copy."""

    def __init__(self, tape: Tape, imports: Sequence[str], packages: frozenset[str], language: bool) -> None:
        self.packages = packages
        self._tape, self.language = tape, language
        self._channel = scratch.channel = Channel()
        scratch.tape = tape
        self._calls = Calls(self._channel, tape)
        self._stdout = output.Stream(self._channel, frames.STDOUT)
        self._stderr = output.Stream(self._channel, frames.STDERR)
        sys.stdout, sys.stderr = self._stdout, self._stderr
        caps = Caps(self._calls)
        extras = {
            **EXCEPTIONS,
            "print": output.print,
            "help": lambda subject=caps, words="": output.print(self._help(subject, words)),
            "__finish__": _finish,
        }
        gallery.install(self._channel)
        self._interpreter = Interpreter(imports, packages, caps, extras)
        self._lookout = Lookout(self._calls, self._channel, self._interpreter)
        self._doubts = Doubts(self._interpreter.namespace, self._interpreter.importer.views)
        sqlite_tape.install()
        self._timezone: str | None = None
        """The session's, until it is in force. No snippet runs before that."""
        self._plain = {"caps": caps}
        # Given back when memory runs out, so that there is room to say so.
        self._reserve = mmap.mmap(-1, _RESERVE_BYTES, flags=mmap.MAP_PRIVATE)
        loop.install(self._calls, self._channel)
        warnings.filterwarnings("ignore", r"coroutine '(Calls\.awaited|BaseEventLoop\.\w+)' was never")
        signal.signal(signal.SIGUSR1, self._channel.on_signal)
        signal.signal(signal.SIGXFSZ, scratch.on_overflow)

    def rehearse(self) -> None:
        """Run in the server what every worker runs first, so that its caches are filled once for all."""
        setup = frames.Setup(bytes(32), 1, 1000, 1000, 1000, 10)
        head = values.dump_json(frames.RunHead(0, setup))
        for _ in range(_REHEARSALS):
            for code in ("1 + 1", "abs(-1).real\n[str(n).strip() for n in range(2) if n] and {0: 1.5}[0]"):
                frame = frames.pack(frames.RUN, b"%b\n%b\n\n" % (head, values.encode(code)))
                self._run(frames.Reader().feed(frame)[0][1])
        self._interpreter.builtins.pop("_result", None)
        self._tape.stop()
        ours = {"caps": self._plain["caps"], "calls": self._calls, "out": self._stdout, "err": self._stderr}
        self._keeper = Keeper(self._interpreter.importer, self._tape, self._doubts, ours)

    def serve(self) -> NoReturn:
        channel = self._channel
        channel.send(frames.READY, b"%d" % os.getpid())
        while True:
            frame = channel.receive()
            if frame is not None and frame[0] == frames.RUN:  # Anything else is a late reply.
                try:
                    channel.send(frames.DONE, self._run(frame[1]))
                except MemoryError:
                    channel.die_of_memory()

    def _run(self, payload: bytes) -> bytes:
        head, code, inputs, offered, *checkpoint = payload.split(b"\n", 4)
        run = _decode_run(head)
        levels.current, scratch.inline = run.level, run.inline
        if run.setup is not None:
            self._calls.setup = scratch.setup = run.setup
            self._tape.seed(run.setup.seed)
            modules.reseed(run.setup.seed[:16])
            self._timezone = run.setup.timezone
        if run.replayed:
            self._doubts.review.begin()
        if offered:
            self._calls.take_menu(offered)
        channel, tape, stdout = self._channel, self._tape, self._stdout
        filename, done, value = f"{tracebacks.PREFIX} {run.number}>", frames.Done(), b"null"
        self._calls.start(filename, run.replayed)
        gallery.start(self._interpreter.builtins)
        tape.start(run.tape if run.replayed else None)
        sys.stdout, sys.stderr = stdout, self._stderr
        stdout.kept, stdout.room = [], 0 if run.job else self._calls.setup.output_chars
        channel.stopped = channel.owes_stop = False
        try:
            try:
                channel.running = True
                if run.job is None:
                    value = self._evaluate(filename, code, inputs, done)
                else:
                    with self._interpreter.between_runs():
                        self._timezone = None  # The checkpoint has it.
                        value = self._keeper.do(run.job, *checkpoint)
            except BaseException as error:
                self._fail(error, filename, done)
            finally:
                channel.running = False
        except Stopped:  # It came while an earlier error was being described.
            channel.running = False
        if (mistake := self._lookout.found) is not None:
            self._lookout.found, done, value = None, frames.Done(), b"null"
            self._fail(mistake.error, filename, done, mistake.frames)
        self._lookout.end()
        self._doubts.report(done)
        if stdout.kept:
            self._interpreter.builtins["_output"] = "".join(stdout.kept)
        done.tape = tape.marks and tape.take()
        done.peak_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // _RSS_PER_KB
        return values.dump_json(done) + b"\n" + value

    def _evaluate(self, filename: str, code: bytes, inputs: bytes, done: frames.Done) -> bytes:
        interpreter, source = self._interpreter, values.decode(code)
        if not self.language:  # Tests of the kernel layers run plain Python.
            exec(source, self._plain)
            return b"null"
        if self._timezone is not None:
            interpreter.set_timezone(self._timezone)
            self._timezone = None
        compiled, body = interpreter.compile(source, filename)
        if inputs:
            interpreter.namespace.update(values.from_json(values.load_json(inputs), importing=True))
        value, answered_by = None, ""
        self._doubts.code = compiled
        self._lookout.begin(body, filename)
        try:
            value = interpreter.execute(compiled)
            if value is None and body and not compiled.co_flags & CO_OPTIMIZED:
                done.shown = shapes.assigned(body[-1], interpreter.namespace)
        except _Finished as finished:
            (value, answered_by), done.finished = finished.args, True
        except SystemExit as exit:
            if exit.code not in (None, 0):
                raise
        finally:
            if not self._channel.stopped:
                interpreter.finish()
        if value is None:
            return b"null"
        interpreter.builtins["_result"] = value
        setup = self._calls.setup
        try:
            encoded = crossing.last_value(value, setup.value_bytes, setup.depth, answered_by)
        except values.Unsupported:
            encoded = b"null"
            if gallery.showed_last:  # Its repr would add nothing to the picture.
                return encoded
        except values.TooLarge as error:
            self._channel.over_limit(f"the last expression can't be returned: {error}")
        done.shown = output.show(
            *abridged(value, encoded), min(setup.observation_chars * 3 // 4, _TEXT_CHARS)
        )
        return encoded

    def _help(self, subject: Any, words: str) -> str:
        return help.describe(subject, words, self._calls, self._interpreter.importer.own)

    def _fail(
        self, error: BaseException, filename: str, done: frames.Done, at: list[tracebacks.Frame] | None = None
    ) -> None:
        if isinstance(error, MemoryError):
            self._reserve.close()
        report = tracebacks.describe(error, filename, at)
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]  # A TaskGroup wraps the refusal of one of its calls.
        if "__from_capability__" in vars(error):
            report.kind = "capability"
        cause = error.__cause__ if isinstance(error, RefusedImport) else error  # The gate's, if it refused.
        report.kind = next((kind for base, kind in _KINDS if isinstance(cause, base)), report.kind)
        if isinstance(error, NameError) and menu.is_skill(self._calls.menu, error.name or ""):
            report.traceback += f"\nAdd `import {error.name}`."
        if isinstance(error, NameError) and self._calls.offered().get(error.name or ""):
            report.message = f"{report.message.rstrip(' .')}. Write caps.{error.name}."
            report.traceback = f"{report.traceback.rstrip(' .')}. Write caps.{error.name}."
        report.retryable = vars(error).get("retryable") is True
        done.error = report
        if self._reserve.closed:
            error.__traceback__ = None  # Its frames may hold what filled the memory.
            try:
                mmap.mmap(-1, 2 * _RESERVE_BYTES, flags=mmap.MAP_PRIVATE).close()
                self._reserve = mmap.mmap(-1, _RESERVE_BYTES, flags=mmap.MAP_PRIVATE)
            except (OSError, MemoryError):
                done.spent = True
