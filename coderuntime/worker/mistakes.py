"""Stop a snippet before its first effect if it is certain to fail further on. This is help, not a guard.

The search waits for that first call with effects, so other runs pay nothing, and it can see the variables.
"""

import ast
import sys
from collections.abc import Iterator
from contextlib import suppress
from traceback import walk_tb
from types import FrameType
from typing import Any, NamedTuple

from coderuntime.core.errors import InvalidCall
from coderuntime.core.spelling import sentence
from coderuntime.core.wire import frames, values
from coderuntime.worker import menu, tracebacks
from coderuntime.worker.caps import Action, Calls, Capability, Caps
from coderuntime.worker.certain_path import CertainPath, Place, Scope
from coderuntime.worker.channel import Channel
from coderuntime.worker.interpreter import Interpreter
from coderuntime.worker.reach import words_in_reach
from coderuntime.worker.routing import router

# Code that uses one of these may end the run well, or define a name that no statement shows.
_DOUBT = frozenset(
    {"SystemExit", "TestProgram", "__finish__", "exit", "quit"}
    | {"*", "<exec>", "__import__", "__main__", "builtins", "cProfile", "eval", "exec", "globals"}
    | {"import_module", "locals", "setattr", "vars"}
)
_SIGNATURE_CHARS = 1500


class Mistake(NamedTuple):
    error: Exception
    frames: list[tracebacks.Frame]


class Lookout:
    """Watches a run. Afterwards `found` is the mistake that stopped it, if any."""

    found: Mistake | None = None

    def __init__(self, calls: Calls, channel: Channel, interpreter: Interpreter) -> None:
        self._calls, self._channel, self._interpreter = calls, channel, interpreter
        self._watch = self._before_send

    def begin(self, body: list[ast.stmt], filename: str) -> None:
        self._body, self._filename = body, filename
        self._calls.before_send = self._watch

    def end(self) -> None:
        """Free the run's tree, or each new worker would copy 40 pages to free the last rehearsal's."""
        self._body = []

    def _before_send(self, name: str, line: int | None, requests: bytes) -> None:
        if name not in menu.with_effects(self._calls.menu_with(name)):
            self._calls.unwatched.add(name)
            return
        mistake = None
        with suppress(RecursionError):
            mistake = self._search()
        if mistake is None:
            self._calls.before_send = None
        elif any(self._can_bind(name, each) for each in requests.split(b"\n")):  # Or the host refuses it.
            error, where = mistake.error, f", on line {line}" if line else ""
            text = f"{sentence(error)} Nothing took effect: the run stopped before {name}{where}."
            if paths := ", ".join(router.deferred.take_back_databases()):
                text += f" The changes to {paths} were dropped, so connect to it again."
            error.args = (text,)
            if isinstance(error, ImportError):
                error.msg = error.args[0]
            self.found = mistake
            self._channel.halt()

    def _search(self) -> Mistake | None:
        namespace = self._interpreter.namespace
        if namespace.get("__name__") != "__main__" or not (
            places := next(filter(None, self._stacks()), None)
        ):
            return None
        path = CertainPath(self._body, places)
        for node, scope in path:
            if (error := self._judge(node, scope, path)) is None:
                continue
            words = words_in_reach(path.passed, namespace)
            is_doubtful = not _DOUBT.isdisjoint(words) or {"unittest", "main"} <= words
            if is_doubtful or path.may_have_ended() or path.may_define("__name__"):
                return None
            if not any(f"global {each.id}" in words for each in ast.walk(node) if type(each) is ast.Name):
                lines = (*scope.callers, (node.lineno, scope.name))
                return Mistake(error, [(self._filename, line, name) for line, name in lines])
        return None

    def _stacks(self) -> Iterator[list[Place]]:
        """Where the snippet is: on this thread, waiting for a task, or under a native thread's call.

        Or it has failed, and the call is to write a file that it left open.
        """
        yield self._places(self._own_stack(sys._getframe()))
        if waiting := getattr(self._interpreter.coroutine, "cr_frame", None):
            yield self._places([(waiting, waiting.f_lineno)])
        for top in sys._current_frames().values():
            yield self._places(self._own_stack(top))
        yield self._places([*walk_tb(getattr(sys.exception(), "__traceback__", None))])

    def _own_stack(self, frame: FrameType | None) -> list[tuple[FrameType, int]]:
        """`walk_stack` would work out the line of every frame, which is most of what a short search costs."""
        stack = []
        while frame is not None:
            if frame.f_code.co_filename == self._filename:
                stack.append((frame, frame.f_lineno))
            frame = frame.f_back
        return stack[::-1]

    def _places(self, stack: list[tuple[FrameType, int]]) -> list[Place]:
        own = [(frame.f_code, line) for frame, line in stack if frame.f_code.co_filename == self._filename]
        if not own or own[0][0].co_name != "<module>":
            return []
        return [(code.co_firstlineno, line or 0) for code, line in own]

    def _judge(self, node: Any, scope: Scope, path: CertainPath) -> Exception | None:
        interpreter = self._interpreter
        if type(node) is ast.Name:
            name = node.id
            if name in interpreter.namespace or name in interpreter.builtins or path.may_define(name):
                return None
            return NameError(f"name {name!r} is not defined", name=name)
        if type(node) is ast.Call:
            return self._judge_call(node, scope, path)
        names = [each.name for each in node.names]
        if type(node) is ast.Import:
            return next(filter(None, map(interpreter.importer.foresee_refusal, names)), None)
        return None if node.level else interpreter.importer.foresee_refusal(node.module, names)

    def _judge_call(self, call: ast.Call, scope: Scope, path: CertainPath) -> Exception | None:
        root, attributes = call.func, list[str]()
        while isinstance(root, ast.Attribute):
            attributes.insert(0, root.attr)
            root = root.value
        if type(root) is not ast.Name or root.id in scope.variables:
            return None
        is_map = attributes[-1:] == ["map"] and _is_sure_map(call)
        target: Any = self._interpreter.namespace.get(root.id, self._interpreter.builtins.get(root.id))
        for attribute in attributes:
            if type(target) in (Caps, Capability):
                target, is_map = getattr(target, attribute, None), is_map and attribute != "map"
            elif not (is_map and attribute == "map"):
                return None
        if type(target) not in (Action, Capability):
            return None
        name = target.__name__
        if not menu.exists(self._calls.menu_with(name), name):
            problem = menu.no_such_action(name, list(menu.stubs(self._calls.menu_with(""))), False)
        else:
            problem = "" if is_map else self._misfit(name, call)
        return InvalidCall(problem) if problem and not path.may_change(root.id, attributes) else None

    def _misfit(self, name: str, call: ast.Call) -> str:
        keywords = tuple([each.arg for each in call.keywords])
        if None in keywords or ast.Starred in map(type, call.args):
            return ""
        if not (problem := menu.mismatch(self._calls.menu_with(name), name, len(call.args), keywords)):
            return ""
        signature = menu.stubs(self._calls.menu_with(name))[name].partition("\n")[0][:_SIGNATURE_CHARS]
        return f"{name}: {problem}. Signature: {signature}"

    def _can_bind(self, name: str, request: bytes) -> bool:
        if request.startswith(frames.REFUSED):
            return False
        args, keywords = values.decode(request)
        return not menu.mismatch(self._calls.menu_with(name), name, len(args), tuple(keywords))


def _is_sure_map(call: ast.Call) -> bool:
    """Whether this `.map` makes a call, and raises if that is refused."""
    match call:
        case ast.Call(args=[ast.List([first, *_]) | ast.Tuple([first, *_])], keywords=keywords):
            return type(first) is not ast.Starred and all(each.arg == "concurrency" for each in keywords)
    return False
