"""DSPy: `interpreter_factory=InterpreterFactory(policy=...)`, for `dspy.RLM` and `dspy.Flex`."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from inspect import Parameter
from typing import Any, Self

from coderuntime import Capability, CodeRuntimeError, Result, pictures
from coderuntime.adapters import _dspy_guest
from coderuntime.adapters._bridge import Bridge, Closing
from coderuntime.adapters._extras import needs
from coderuntime.adapters._steps import Step
from coderuntime.adapters._texts import UNSEEN, last_value, losses, text_only
from coderuntime.adapters._tools import OMITTED, Tool, function_tool, parameter, read_parameters
from coderuntime.authoring.action import Options

with needs("dspy"):
    from dspy.primitives.code_interpreter import CodeExecutionError, CodeInterpreterError, FinalOutput
    from dspy.primitives.sandbox_guest import CALL_TOOL, LM_TOOL, TRACE_TOOL, Wire

__all__ = ["InterpreterFactory"]

_INTERNAL, _SPEC, _FLEX_INPUTS = "__dspy", "__dspy_spec", "__dspy_flex_inputs"
_SERVICES = {LM_TOOL: "dspy_lm", TRACE_TOOL: "dspy_trace"}
_OPTIONS: Options = {"errors": Exception}  # DSPy shows the model a tool's errors.
_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool}
# RLM starts each snippet with this line, for interpreters that bind their tools anew each time.
_REBIND = re.compile(r'^if "__dspy_guest_spec" in globals\(\): .*\n', re.MULTILINE)
# dspy loads these on first use, and a confined worker can't open all the libraries that they reach for.
_PRELOAD = ["dspy.adapters.types.image", "dspy.predict.rlm", "jsonschema", "pydantic"]
_NO_DSPY = (
    "Flex, sub-agents and inputs of DSPy's own types need dspy in the sandbox. "
    f'Add imports=["dspy"] to the InterpreterFactory. With runtime=, give that imports={_PRELOAD}.'
)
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
    `Flex` and sub-agents need `imports=["dspy"]`. Their model calls are ruled as `tools.dspy_lm`.
    """

    def __init__(self, capabilities: Iterable[Capability] = (), **options: Any) -> None:
        if isinstance(imports := options.get("imports"), (list, tuple, set)) and "dspy" in imports:
            options["imports"] = [*imports, *_PRELOAD]
        self._bridge = Bridge("dspy", capabilities, **options)
        self._bridge.close_with(self)

    def __call__(self) -> "_Interpreter":
        return _Interpreter(self)

    @property
    def execution_instructions(self) -> str:
        """DSPy puts this in the prompt, beside its own list of tools."""
        if self.runtime.capabilities:
            return self._bridge.describe([])
        packages = dict.fromkeys(name.partition(".")[0] for name in self.runtime.imports)
        imports = "".join(f" You can import {name}." for name in packages)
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
        self._spec: Mapping[str, Any] | None = None

    def start(self) -> None:
        if self._shut_down:
            raise CodeInterpreterError("This interpreter was shut down. Call the factory for another.")

    def execute(self, code: str, variables: dict[str, Any] | None = None) -> Any:
        self.start()
        bridge, inputs = self._factory._bridge, dict(variables or {})
        if _SPEC in inputs:
            if not set(_PRELOAD) <= set(bridge.runtime.imports):
                raise CodeExecutionError(_NO_DSPY)
            self._spec, code = inputs.pop(_SPEC), ""
        tools = self._gated()
        fields = [each["name"] for each in self.output_fields or [{"name": "output"}]]
        prelude = bridge.bare_names(tools) + _SUBMIT.format(fields=fields)
        if self._spec is not None:
            actions = bridge.names(tools)
            actions |= {theirs: actions[ours] for theirs, ours in _SERVICES.items()}
            prelude += _dspy_guest.setup(self._spec, actions)
            code = _REBIND.sub("", code, count=1)
        if is_flex := _FLEX_INPUTS in inputs:  # An input's name can't start with two underscores.
            code = code.replace(_FLEX_INPUTS, _FLEX_INPUTS[1:])
            inputs[_FLEX_INPUTS[1:]] = inputs.pop(_FLEX_INPUTS)
        try:
            result = bridge.run(Step(self._key, code, tools, prelude, inputs=inputs))
        except CodeRuntimeError as error:
            raise CodeInterpreterError(str(error)) from error
        # Flex reads the value as JSON, whatever its module printed.
        return result.value if is_flex and result.ok else _outcome(result, bridge.limits.observation_chars)

    def _gated(self) -> list[Tool]:
        tools = {
            name: function_tool(name, function, _OPTIONS)
            for name, function in self.tools.items()
            if not name.startswith(_INTERNAL)
        }
        if self._spec is None:
            return list(tools.values())
        for name, about in self._spec["tools"].items():
            parameters = read_parameters(self.tools[name]) if name in self.tools else _parameters(about)
            invoke = partial(_invoke, self.tools[CALL_TOOL], name)
            tools[name] = Tool(name, about["desc"], parameters, invoke, _OPTIONS)
        services = [function_tool(ours, self.tools[theirs], _OPTIONS) for theirs, ours in _SERVICES.items()]
        return [*tools.values(), *services]

    def shutdown(self) -> None:
        self._shut_down = True
        self._factory._bridge.conversations.end(self._key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


def _invoke(call_tool: Callable[..., Any], name: str, args: dict[str, Any]) -> Any:
    """DSPy decodes the arguments. Encoding them here means that the tool gets what the rules saw."""
    return call_tool(name, Wire().encode(args))


def _parameters(about: Mapping[str, Any]) -> list[Parameter]:
    found = [
        parameter(name, _TYPES.get(str(schema.get("type"))), schema.get("default", OMITTED))
        for name, schema in about["args"].items()
        if not (about["has_kwargs"] and name == "kwargs")
    ]
    return [*found, Parameter("kwargs", Parameter.VAR_KEYWORD)] if about["has_kwargs"] else found


def _outcome(result: Result, most: int) -> Any:
    if result.error is not None:
        if result.error.kind in ("crashed", "audit"):
            raise CodeInterpreterError(result.observation)
        raise (SyntaxError if result.error.kind == "syntax" else CodeExecutionError)(text_only(result))
    if result.finished:
        if result.value is None:
            raise CodeExecutionError("SUBMIT takes plain data: numbers, str, lists, dicts. Convert first.")
        return FinalOutput(result.value)
    # RLM shortens output by its own `max_output_chars`, so it gets all that was printed.
    value = last_value(result)
    parts = [result.stdout, result.stderr, "" if value is None else str(value)]
    if result.outputs:  # RLM's history holds only text.
        parts.append(f"\n{pictures.summary(result.outputs)}\n{UNSEEN}")
    return "".join([*parts, f"\n{lost}" if (lost := losses(result, most)) else ""]) or None
