"""DSPy: `dspy.RLM(signature, interpreter_factory=InterpreterFactory(policy=...))`."""

from collections.abc import Callable, Iterable
from typing import Any, Self

from coderuntime.adapters._bridge import Bridge, Closing, Step
from coderuntime.adapters._extras import needs
from coderuntime.adapters._texts import ending, last_value
from coderuntime.adapters._tools import function_tool
from coderuntime.capability import Capability
from coderuntime.errors import CodeRuntimeError
from coderuntime.results import Result

with needs("dspy"):
    from dspy.primitives.code_interpreter import CodeExecutionError, CodeInterpreterError, FinalOutput

__all__ = ["InterpreterFactory"]

_INTERNAL = "__dspy"
_SUBMIT = """\
def SUBMIT(*values, **named):
    fields = {fields!r}
    given = {{**dict(zip(fields, values)), **named}}
    if len(values) + len(named) != len(fields) or given.keys() != set(fields):
        raise TypeError("SUBMIT takes exactly these: " + ", ".join(fields))
    __finish__(given)
"""


class InterpreterFactory(Closing):
    """Makes an interpreter, with a session of its own, for each call of a module.

    Takes `Runtime`'s arguments, or `runtime=`. Tools, `llm_query` among them, are ruled as `tools.<name>`.
    """

    def __init__(self, capabilities: Iterable[Capability] = (), **options: Any) -> None:
        self._bridge = Bridge("dspy", capabilities, **options)
        self._bridge.close_with(self)

    def __call__(self) -> "_Interpreter":
        return _Interpreter(self)

    @property
    def execution_instructions(self) -> str:
        """DSPy puts this in the prompt, beside its own list of tools."""
        if self.runtime.capabilities:
            return self._bridge.describe([])
        imports = "".join(f" You can import {name}." for name in self.runtime.imports)
        return f"A sandbox with the standard library, and no files, network or processes.{imports}"

    def __deepcopy__(self, memo: object) -> Self:
        """Optimisers copy modules. The copies share one runtime."""
        return self


class _Interpreter:
    """DSPy's `CodeInterpreter` protocol."""

    def __init__(self, factory: InterpreterFactory) -> None:
        self.tools: dict[str, Callable[..., Any]] = {}
        self.output_fields: list[dict[str, str]] | None = None
        self._factory = factory  # Its runtime closes when it is collected.
        self._key = factory._bridge.conversations.key_for(self)
        self._shut_down = False

    def start(self) -> None:
        if self._shut_down:
            raise CodeInterpreterError("This interpreter was shut down. Call the factory for another.")

    def execute(self, code: str, variables: dict[str, Any] | None = None) -> Any:
        self.start()
        if any(name.startswith(_INTERNAL) for name in variables or ()):
            raise CodeExecutionError("dspy can't be imported in coderuntime's sandbox. llm_query works.")
        bridge = self._factory._bridge
        tools = [
            function_tool(name, function, {"errors": Exception})  # DSPy shows the model a tool's errors.
            for name, function in self.tools.items()
            if not name.startswith(_INTERNAL)
        ]
        fields = [each["name"] for each in self.output_fields or [{"name": "output"}]]
        prelude = bridge.bare_names(tools) + _SUBMIT.format(fields=fields)
        try:
            result = bridge.run(Step(self._key, code, tools, prelude, inputs=variables or {}))
        except CodeRuntimeError as error:
            raise CodeInterpreterError(str(error)) from error
        return _outcome(result, bridge.limits.observation_chars)

    def shutdown(self) -> None:
        self._shut_down = True
        self._factory._bridge.conversations.end(self._key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


def _outcome(result: Result, most: int) -> Any:
    if result.error is not None:
        if result.error.kind in ("crashed", "audit"):
            raise CodeInterpreterError(result.observation)
        raise (SyntaxError if result.error.kind == "syntax" else CodeExecutionError)(result.observation)
    if result.finished:
        if result.value is None:
            raise CodeExecutionError("SUBMIT takes plain data: numbers, str, lists, dicts. Convert first.")
        return FinalOutput(result.value)
    # RLM shortens output by its own `max_output_chars`, so it gets all that was printed.
    value = last_value(result, most)
    parts = [result.stdout, result.stderr, "" if value is None else str(value)]
    return "".join([*parts, f"\n{ending(result, most)}" if result.state_lost else ""]) or None
