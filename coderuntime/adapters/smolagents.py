"""smolagents: `CodeAgent(tools, model, executor=Executor(policy=...))`."""

import inspect
import keyword
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from inspect import Parameter
from typing import Any

from coderuntime import Capability, CapabilityError, ConfigError, InvalidCall, Result, pictures
from coderuntime.adapters._bridge import Bridge, Closing
from coderuntime.adapters._extras import needs
from coderuntime.adapters._handles import Handles
from coderuntime.adapters._smolagents_code import erased, uncatchable
from coderuntime.adapters._steps import Step
from coderuntime.adapters._texts import UNSEEN, ending, last_value, losses
from coderuntime.adapters._tools import OMITTED, Tool, check_options, parameter, read_parameters
from coderuntime.api.observation import shorten

with needs("smolagents"):
    from smolagents import ActionStep, AgentText, FinalAnswerTool, MultiStepAgent
    from smolagents.agent_types import AgentType
    from smolagents.local_python_executor import (
        DEFAULT_MAX_LEN_OUTPUT,
        CodeOutput,
        InterpreterError,
        PythonExecutor,
    )

    from coderuntime.adapters._smolagents_images import all_opened, with_images

__all__ = ["Executor"]

_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool}
# smolagents' own executor has these without an import. As builtins, they replace no variable.
_MATH = """\
exec(
    "from math import acos, asin, atan, atan2, ceil, cos, degrees, exp, floor, log, radians, sin, sqrt, tan",
    vars(__import__("builtins")),
)
"""
_FINAL = "def final_answer(answer):\n    __finish__(__pictures__(answer))\n"
_OWN_FINAL = """\
def final_answer(*args, **kwargs):
    __finish__(caps.tools.final_answer(*__pictures__(args), **__pictures__(kwargs)))
"""


class Executor(Closing, PythonExecutor):
    """Runs one agent's code in one session. Takes `Runtime`'s arguments, or `runtime=`.

    Tools and managed agents are callable by bare name, and ruled as `tools.<name>`.
    """

    _key: object
    _agent: "weakref.ref[Any] | None"
    _variables: dict[str, Any]
    _unsent: set[str]
    _handles: Handles
    _images: list[Any]

    def __init__(self, capabilities: Iterable[Capability] = (), **options: Any) -> None:
        self._bridge = Bridge("smolagents", capabilities, **options)
        self._bridge.close_with(self)
        self.state: dict[str, Any] = {"_print_outputs": ""}
        """Where `CodeAgent` looks for what a failed step printed."""
        self._tools: dict[str, Any] = {}
        self._imports = self.runtime.imports
        self._watched: weakref.WeakSet[Any] = weakref.WeakSet()
        self._forget()

    def send_variables(self, variables: dict[str, Any]) -> None:
        self._serve(sys._getframe(1).f_locals.get("self"))
        # Agents also file results under names such as "image.png", which no code could use.
        usable = {name: value for name, value in variables.items() if _is_name(name)}
        if "caps" in usable:
            raise ConfigError("The name caps is taken in the sandbox. Rename that one of additional_args.")
        for name, value in usable.items():
            if package := _package_lacking(self._imports, value):
                raise ConfigError(f'To use the variable {name}, add imports=["{package}"] to the Executor.')
        self._variables |= pictures.replaced(usable, self._handles.for_variable)
        self._unsent |= usable.keys()

    def send_tools(self, tools: Mapping[str, Any]) -> None:
        # A final_answer with code of its own is a tool like any other.
        self._tools = {name: tool for name, tool in tools.items() if not _is_plain_final_answer(name, tool)}
        gated = self._gated(_Team())
        check_options(gated, self._bridge.tool_options)
        self._bridge.describe(gated)  # A rule that names no argument of its tool fails here, not in a step.

    def __call__(self, code_action: str) -> CodeOutput:
        team, most = _Team(), self._bridge.limits.observation_chars
        tools = self._gated(team)
        prelude = _MATH + self._bridge.bare_names(tools)
        prelude += _OWN_FINAL if "final_answer" in self._tools else _FINAL
        variables = {name: self._variables[name] for name in sorted(self._unsent)}
        self.state["_print_outputs"] = ""
        if name := erased(code_action, {"final_answer", *self._bridge.names(tools).values()}):
            raise InterpreterError(
                f"Nothing ran: assigning to {name} would erase that tool. Use another name."
            )
        try:
            result = self._bridge.run(Step(self._key, uncatchable(code_action), tools, prelude, variables))
        finally:
            team.dismiss()
        lost = self._variables if result.state_lost else result.recovery.lost if result.recovery else ()
        self._unsent = self._variables.keys() & lost
        printed = shorten(result.stdout + result.stderr, DEFAULT_MAX_LEN_OUTPUT)
        logs = self.state["_print_outputs"] = printed + self._keep_images(result)
        if not result.ok:
            raise InterpreterError(ending(result, most))
        if not result.finished:
            logs += losses(result, most)
            value = last_value(result)
            with suppress(InvalidCall):  # It is only shown, so a handle that is no longer kept will do.
                value = self._handles.receive(value)
            return CodeOutput(value, logs, False)
        try:
            return CodeOutput(with_images(self._handles.receive(result.value)), logs, True)
        except (InvalidCall, ValueError) as error:
            raise InterpreterError(f"final_answer can't take this. {error}") from None

    def close(self) -> None:
        super().close()
        self._forget()

    def cleanup(self) -> None:
        """`close`, under the name that `agent.cleanup()` and `with agent:` call."""
        self.close()

    def _keep_images(self, result: Result) -> str:
        """Hold a step's pictures for the agent's memory. Gives what the model is told of them."""
        self._images = []
        if not result.outputs:
            return ""
        agent, note = self._agent and self._agent(), UNSEEN
        if agent and self._bridge.images and not getattr(agent.model, "flatten_messages_as_text", False):
            self._images, note = all_opened([each.data for each in result.outputs])
        return "".join(f"{line}\n" for line in (pictures.summary(result.outputs), note) if line)

    def _add_images(self, step: ActionStep) -> None:
        """An executor can return only text, so this is one of the agent's step callbacks."""
        images, self._images = self._images, []
        if images:
            step.observations_images = [*(step.observations_images or ()), *images]

    def _forget(self) -> None:
        self._key, self._images = object(), []
        self._agent, self._variables, self._unsent = None, {}, set()
        self._handles = Handles(partial(_stays_outside, self._imports))

    def _serve(self, caller: object) -> None:
        """The interface does not say who calls, and two agents must not meet in one session."""
        if isinstance(caller, MultiStepAgent):
            if self._agent is not None and self._agent() is not caller:
                raise ConfigError(
                    "This Executor holds another agent's variables. Give each agent its own, or call "
                    "cleanup() in between. Executor(runtime=runtime) shares one runtime among many."
                )
            self._agent = weakref.ref(caller)
            if caller not in self._watched:
                self._watched.add(caller)
                caller.step_callbacks.register(ActionStep, self._add_images)

    def _gated(self, team: "_Team") -> list[Tool]:
        # smolagents shows a tool's exceptions to the model, and its users write them for that.
        return [
            Tool(
                name,
                getattr(tool, "description", None) or "",
                _parameters(tool),
                partial(_invoke, tool, self._handles, team),
                {"errors": Exception},
                convert=self._handles.for_result,
            )
            for name, tool in self._tools.items()
        ]


class _Team:
    """The managed agents that one step has at work. None goes on after the step."""

    def __init__(self) -> None:
        self._working: dict[int, Any] = {}
        self._free = threading.Condition()
        self._dismissed = False

    def ask(self, agent: Any, args: dict[str, Any]) -> Any:
        with self._free:  # An agent has one memory, so it takes one task at a time.
            self._free.wait_for(lambda: self._dismissed or id(agent) not in self._working)
            if self._dismissed:
                raise CapabilityError(f"{agent.name} did not start, because the step ended first.")
            self._working[id(agent)] = agent
        try:
            return agent(**args)
        finally:
            with self._free:
                del self._working[id(agent)]
                self._free.notify_all()

    def dismiss(self) -> None:
        with self._free:
            self._dismissed = True
            self._free.notify_all()
            for agent in self._working.values():
                agent.interrupt()
                if isinstance(executor := getattr(agent, "python_executor", None), Executor):
                    executor._bridge.conversations.cancel(executor._key)


def _invoke(tool: Any, handles: Handles, team: _Team, args: dict[str, Any]) -> Any:
    args = handles.receive(args)
    if getattr(tool, "name", None) == "final_answer":
        args = with_images(args)
    return team.ask(tool, args) if isinstance(tool, MultiStepAgent) else tool(**args)


def _parameters(tool: Any) -> list[Parameter] | dict[str, Any]:
    """Positions and defaults come from `forward`, and types from `inputs`, which is what the model sees."""
    inputs = getattr(tool, "inputs", None)
    if inputs is None:
        return read_parameters(tool)
    written = inspect.signature(getattr(tool, "forward", tool)).parameters
    if not all(name.isidentifier() and not keyword.iskeyword(name) for name in inputs):  # As over MCP.
        required = [name for name, each in inputs.items() if not each.get("nullable")]
        return {"properties": {name: {} for name in inputs}, "required": required}
    found = []
    for name in [*(name for name in written if name in inputs), *(n for n in inputs if n not in written)]:
        nullable, hint = inputs[name].get("nullable"), _TYPES.get(str(inputs[name].get("type")))
        default = written[name].default if name in written else OMITTED if nullable else Parameter.empty
        found.append(parameter(name, Any if nullable and default is Parameter.empty else hint, default))
    return found


def _stays_outside(imports: tuple[str, ...], value: object) -> bool:
    is_media = isinstance(value, AgentType) and not isinstance(value, AgentText)
    return is_media or _package_lacking(imports, value) is not None


def _package_lacking(imports: tuple[str, ...], value: object) -> str | None:
    """Arrays and tables cross only into a sandbox that has their package. pandas brings numpy."""
    package = type(value).__module__.partition(".")[0]
    is_table = package in ("numpy", "pandas") and getattr(value, "ndim", 0) > 0
    return package if is_table and not {package, "pandas"} & set(imports) else None


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name.isidentifier() and not name.startswith("__")


def _is_plain_final_answer(name: str, tool: object) -> bool:
    return name == "final_answer" and getattr(type(tool), "forward", None) is FinalAnswerTool.forward
