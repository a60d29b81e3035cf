"""One session's Python: its variables, its builtins, and the running of each snippet."""

import asyncio
import io
import linecache
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from inspect import CO_COROUTINE, CO_OPTIMIZED
from types import CodeType, FunctionType, ModuleType
from typing import Any

from coderuntime.core.isolation import grants
from coderuntime.worker import (
    allowlist,
    commands,
    filetools,
    fonts,
    modules,
    settling,
    threads,
    timezones,
    tracebacks,
    web_libraries,
)
from coderuntime.worker.caps import Caps
from coderuntime.worker.channel import Stopped
from coderuntime.worker.compiler import VALUE, Snippet, compile_snippet
from coderuntime.worker.guards import fill_builtins
from coderuntime.worker.magics import BUILTIN, Magic
from coderuntime.worker.own_modules import OwnModules
from coderuntime.worker.pictures import gallery
from coderuntime.worker.replacements import replacements
from coderuntime.worker.routing import router
from coderuntime.worker.scratch import scratch
from coderuntime.worker.source import unwrap
from coderuntime.worker.views import Importer


class Interpreter:
    """Made once in the fork server, whose process it takes over. Each worker inherits a copy."""

    def __init__(
        self, imports: Sequence[str], packages: frozenset[str], caps: Caps, extras: Mapping[str, object]
    ) -> None:
        main, builtins = ModuleType("__main__"), ModuleType("builtins")
        own = OwnModules(caps.__calls__, vars(builtins), packages, lambda: self._view("sys").path)
        importer: Importer = Importer(
            modules.roots(imports),
            modules.companions(imports),
            lambda name: replacements(name, importer.load),
            own,
        )
        self.importer = importer
        self._view = importer.load
        importer.views.update({"__main__": main, "builtins": builtins, "caps": caps})
        self.builtins: dict[str, Any] = vars(builtins)
        fill_builtins(self.builtins)
        self.builtins.update(extras, caps=caps, __import__=importer.builtin)
        self._magic = self.builtins[BUILTIN] = Magic(importer.load, lambda: "shell" in dir(caps))
        importer.load("importlib").reload = own.reload
        self.coroutine: Any = None
        """That of the snippet, while one with a top-level `await` runs."""
        self.namespace: dict[str, Any] = vars(main)
        self.namespace["__builtins__"] = self.builtins
        self._unneeded = ""  # The file whose lines can go when the next run starts.
        # dataclasses, typing and pickle find a class's variables through sys.modules.
        self._server_main, sys.modules["__main__"] = sys.modules["__main__"], main
        sys.stdin = io.StringIO()
        threads.install()
        tracebacks.hide_own_frames()
        sys.unraisablehook = _unless_stopped
        filetools.install()
        router.attach(caps.__calls__, grants.readable(packages))
        settling.install(caps.__calls__)
        web_libraries.install(caps.__calls__)
        self._finished = True
        # Made here, these are shared by all workers. Made in a worker, each copies dozens of pages.
        for name in (*modules.COMMON, *imports):
            if name.partition(".")[0] not in allowlist.NEED_NATIVE:  # These depend on the run.
                with suppress(ImportError):
                    importer.load(name)

    def set_timezone(self, name: str) -> None:
        """As a snippet would. Raises ValueError if this machine's `tzdata` lacks it."""
        self._view("os").environ["TZ"] = name
        timezones.tzset(self._view)

    def compile(self, source: str, filename: str) -> Snippet:
        """Raises SyntaxError or Restricted."""
        linecache.cache.pop(self._unneeded, None)
        source = unwrap(source)
        tracebacks.remember(filename, source)
        self._unneeded = filename
        snippet = compile_snippet(source, filename)
        if CodeType in map(type, snippet[0].co_consts):  # Later tracebacks quote its functions.
            self._unneeded = ""
        return snippet

    @contextmanager
    def between_runs(self) -> Iterator[None]:
        """For the snippet's code that runs outside any snippet, as when its variables are saved."""
        settling.begin(not self._finished)
        self._finished = router.running = True
        try:
            yield
        finally:
            router.running = False
            router.failures.clear()  # They are no later run's.

    def execute(self, code: CodeType) -> Any:
        """The value of the last expression, or of a top-level `return`."""
        namespace, flags = self.namespace, code.co_flags
        settling.begin(not self._finished)
        fonts.follow_level()
        if self.importer.own.loaded:
            self.importer.own.begin_run()
        self._finished, router.running = False, True
        try:
            value = FunctionType(code, namespace)() if flags & CO_OPTIMIZED else eval(code, namespace)
            if flags & CO_COROUTINE:
                self.coroutine = value
                value = asyncio.run(value)
            value = namespace.pop(VALUE, value)
            while self._magic.timers:
                self._magic.stop()
            if value is not None:
                gallery.show_last(value)  # Drawing may read files, such as a font.
        finally:
            router.running, self.coroutine = False, None
            self._magic.timers.clear()
        return value

    def finish(self) -> None:
        """End a run while calls still work: write the files left unclosed. May raise."""
        try:
            commands.tell_unstarted()
            settling.finish(sys.exception())
        finally:
            self._finished = not scratch.channel.stopped


def _unless_stopped(unraisable: Any) -> None:
    """From Python 3.13, a file that is closed by its finalizer reports even the end of the run."""
    if not isinstance(unraisable.exc_value, Stopped):
        sys.__unraisablehook__(unraisable)
