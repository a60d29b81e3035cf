"""One session's Python: its variables, its builtins, and the running of each snippet."""

import asyncio
import io
import linecache
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from inspect import CO_COROUTINE
from types import CodeType, FunctionType, ModuleType
from typing import Any

from coderuntime.core.isolation import grants
from coderuntime.worker import filetools, modules, threads, tracebacks
from coderuntime.worker.compiler import VALUE, Snippet, compile_snippet
from coderuntime.worker.guards import fill_builtins
from coderuntime.worker.refusals import Restricted
from coderuntime.worker.replacements import replacements
from coderuntime.worker.routing import router
from coderuntime.worker.source import unwrap
from coderuntime.worker.views import Importer

__all__ = ["Interpreter", "Restricted", "Snippet"]

# CPython rewrites a function's code during its first calls, which after a fork would copy its pages.
_WARM_UPS = 10


class Interpreter:
    """Made once in the fork server, whose process it takes over. Each worker inherits a copy."""

    def __init__(self, imports: Sequence[str], caps: object, extras: Mapping[str, object]) -> None:
        main, builtins = ModuleType("__main__"), ModuleType("builtins")
        importer: Importer = Importer(modules.roots(imports), lambda name: replacements(name, importer.load))
        importer.views.update({"__main__": main, "builtins": builtins, "caps": caps})
        self.builtins: dict[str, Any] = vars(builtins)
        fill_builtins(self.builtins)
        self.builtins.update(extras, caps=caps, __import__=importer.builtin)
        self.namespace: dict[str, Any] = vars(main)
        self.namespace["__builtins__"] = self.builtins
        self._filename = ""
        self._source_is_needed = False
        # dataclasses, typing and pickle find a class's variables through sys.modules.
        self._server_main, sys.modules["__main__"] = sys.modules["__main__"], main
        sys.stdin = io.StringIO()
        threads.install()
        tracebacks.hide_own_frames()
        filetools.install()
        router.attach(caps, grants.readable(modules.needed(imports)))
        self._finished = True
        # Made here, these are shared by all workers. Made in a worker, each copies dozens of pages.
        for name in (*modules.COMMON, *imports):
            with suppress(ImportError):
                importer.load(name)
        for _ in range(_WARM_UPS):
            self.execute(self.compile("[abs(-n).real for n in (1, 2)]\n1 + 1", 0))
            self.finish()

    def compile(self, source: str, run: int) -> Snippet:
        """Raises SyntaxError or Restricted."""
        if not self._source_is_needed:
            linecache.cache.pop(self._filename, None)
        filename = self._filename = f"{tracebacks.PREFIX} {run}>"
        source = unwrap(source)
        lines = [line + "\n" for line in source.split("\n")]
        linecache.cache[filename] = (len(source), None, lines, filename)
        self._source_is_needed = False
        snippet = compile_snippet(source, filename)
        # Later tracebacks quote the functions that this run defines.
        self._source_is_needed = CodeType in map(type, snippet.code.co_consts)
        return snippet

    def execute(self, snippet: Snippet) -> Any:
        """The value of the last expression, or of a top-level `return`."""
        code, namespace = snippet.code, self.namespace
        if not self._finished:
            router.open_files.abandon()
        self._finished, router.running = False, True
        try:
            value = FunctionType(code, namespace)() if snippet.is_function else eval(code, namespace)
            if code.co_flags & CO_COROUTINE:
                value = asyncio.run(value)
        finally:
            router.running = False
        return namespace.pop(VALUE, value)

    def finish(self) -> None:
        """End a run while calls still work: write the files left unclosed. May raise."""
        self._finished = True
        router.open_files.finish()

    def describe(self, error: BaseException) -> dict[str, Any]:
        """An error's `type`, `message`, `line` and `traceback`, and if it is `restricted` or `syntax`."""
        return tracebacks.describe(error, self._filename)
